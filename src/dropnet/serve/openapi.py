"""The OpenAPI document. Its schemas come from the types that the service reads and writes."""

from typing import Any

import msgspec

from dropnet import __version__
from dropnet.serve.documents import ClientCall, Images, Model, Models, Prediction, Refused
from dropnet.serve.refusal import STATUS
from dropnet.serve.served_models import ServedModels
from dropnet.spec import THRESHOLD_SETS

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_FILE = {"type": "string", "format": "binary"}
_ANY_PATH = (431, 503)
_CLOSED_PATH = (*_ANY_PATH, 401, 403)


def openapi_document(models: ServedModels, needs_key: bool) -> Json:
    limits, names = models.limits, list(models.taggers)
    model = {"name": "name", "in": "path", "required": True, "schema": _one_of(names)}
    image_count = {"minItems": 1, "maxItems": limits.max_images}
    form = {
        "type": "object",
        "description": "The fields may have any names, and each must be a file.",
        "properties": {"images": {"type": "array", "items": _FILE, **image_count}},
    }
    _, schemas = msgspec.json.schema_components(
        [ClientCall, Images, Model, Models, Prediction, Refused], ref_template=_REFERENCE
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
                    {"name": "thresholds", "in": "query", "schema": _threshold_set()},
                    {
                        "name": "threshold",
                        "in": "query",
                        "description": "NAME=VALUE, such as hat=0.7. It may be repeated.",
                        "schema": {"type": "array", "items": {"type": "string"}},
                    },
                    {
                        "name": "box",
                        "in": "query",
                        "description": "x1,y1,x2,y2 in a lone image. It may be repeated.",
                        "schema": {"type": "array", "items": {"type": "string"}},
                    },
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
        responses[str(status)] = {"description": codes, "content": _json(Refused)}
    seconds = {"required": True, "schema": {"type": "integer"}}
    responses["503"]["headers"] = {"Retry-After": seconds}
    return responses
