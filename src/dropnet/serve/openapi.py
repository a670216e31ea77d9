"""The OpenAPI document. Its schemas come from the types that the service reads and writes."""

from typing import Any

import msgspec

from dropnet import __version__
from dropnet.model.spec import THRESHOLD_SETS
from dropnet.scenes.detectors import LEAST_CONFIDENCE
from dropnet.serve.schemas import (
    STATUS,
    ClientCall,
    ErrorBody,
    Images,
    Model,
    Models,
    Prediction,
    Preview,
)
from dropnet.serve.settings import Limits

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_FILE = {"type": "string", "format": "binary"}
_TEXTS = {"type": "array", "items": {"type": "string"}}
_SWITCH = {"type": "boolean", "default": False}
_CONFIDENCE = {"type": "number", "minimum": LEAST_CONFIDENCE, "maximum": 1}
_ANY_PATH = (431, 503)
_CLOSED_PATH = (*_ANY_PATH, 401, 403)


def openapi_document(names: list[str], limits: Limits, needs_key: bool) -> Json:
    """Describes a service of the models with these names."""
    model = {"name": "name", "in": "path", "required": True, "schema": _one_of(names)}
    image_count = {"minItems": 1, "maxItems": limits.max_images}
    form = {
        "type": "object",
        "description": "The fields may have any names, and each must be a file.",
        "properties": {"images": {"type": "array", "items": _FILE, **image_count}},
    }
    _, schemas = msgspec.json.schema_components(
        [ClientCall, Images, Model, Models, Prediction, Preview, ErrorBody], ref_template=_REFERENCE
    )
    for name in ("Images", "ClientCall"):
        schemas[name]["properties"]["images"].update(image_count)
    schemas["ClientCall"]["properties"].update(model=_one_of(names), thresholds=_threshold_set())
    for field in schemas["Result"]["properties"].values():  # These are left out, and never null.
        if "anyOf" in field:
            del field["default"]
            field.update(next(kind for kind in field.pop("anyOf") if kind != {"type": "null"}))

    predictions = _responses(_json(Prediction), *STATUS.values())
    paths = {
        "/v1/models/{name}/predict": {
            "post": {
                "summary": "Tag images",
                "description": (
                    f"A request may hold {limits.max_bytes:,} bytes, {limits.max_images:,} images, "
                    f"{limits.max_boxes:,} boxes and {limits.max_pixels:,} pixels. An image that "
                    "cannot be read gets a 4xx if it is alone, and an error record otherwise."
                ),
                "parameters": [
                    model,
                    _option("thresholds", "The threshold set.", _threshold_set()),
                    _option("threshold", "NAME=VALUE, such as hat=0.7.", _TEXTS),
                    _option("all_tags", "Also tag subjective and unusable attributes.", _SWITCH),
                    _option("attributes", "Report only these attributes.", _TEXTS),
                    _option("detect", "Find the people or faces, and tag each.", _SWITCH),
                    _option("min_confidence", "The detector's least confidence.", _CONFIDENCE),
                    _option("box", "x1,y1,x2,y2 in a lone image.", _TEXTS),
                    _option("box_id", "An id for each box, which its record returns.", _TEXTS),
                ],
                "requestBody": {
                    "required": True,
                    "content": {
                        "application/octet-stream": {"schema": _FILE},
                        "multipart/form-data": {"schema": form},
                        **_json(Images),
                    },
                },
                "responses": predictions,
            }
        },
        "/v1/models": _get("List the models", _json(Models), *_CLOSED_PATH),
        "/v1/models/{name}": {
            "parameters": [model],
            **_get("Describe a model", _json(Model), *_CLOSED_PATH, 404),
        },
        "/v1/preview": {
            "post": {
                "summary": "Make a small JPEG of an image, as the page does for HEIC and TIFF",
                "requestBody": {
                    "required": True,
                    "content": {"application/octet-stream": {"schema": _FILE}},
                },
                "responses": _responses(_json(Preview), *STATUS.values()),
            }
        },
        "/predict": {
            "post": {
                "summary": "Tag images, as BentoML's Python client asks",
                "requestBody": {"required": True, "content": _json(ClientCall)},
                "responses": predictions,
            }
        },
        "/metrics": _get("Prometheus metrics", _text(), *_CLOSED_PATH),
        "/livez": _get("Whether the models still run", _text(), *_ANY_PATH, security=[]),
        "/readyz": _get("Whether every model has run", _text(), *_ANY_PATH, security=[]),
    }
    key = {"api_key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "dropnet", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": key if needs_key else {}},
        "security": [{"api_key": []}] if needs_key else [],
    }


def _option(name: str, description: str, schema: Json) -> Json:
    return {"name": name, "in": "query", "description": description, "schema": schema}


def _one_of(names: list[str]) -> Json:
    return {"type": "string", "enum": names}


def _threshold_set() -> Json:
    return {**_one_of(list(THRESHOLD_SETS)), "default": "f1"}


def _json(kind: type) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}}


def _text() -> Json:
    return {"text/plain": {"schema": {"type": "string"}}}


def _get(summary: str, content: Json, *statuses: int, **more: Any) -> Json:
    return {"get": {"summary": summary, "responses": _responses(content, *statuses), **more}}


def _responses(content: Json, *statuses: int) -> Json:
    responses: Json = {"200": {"description": "Done.", "content": content}}
    for status in sorted(set(statuses)):
        codes = ", ".join(code for code in STATUS if STATUS[code] == status)
        responses[str(status)] = {"description": codes, "content": _json(ErrorBody)}
    seconds = {"required": True, "schema": {"type": "integer"}}
    responses["503"]["headers"] = {"Retry-After": seconds}
    return responses
