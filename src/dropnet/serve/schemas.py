"""The JSON that the REST interface reads and writes, with every error that it can answer."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from dropnet.arrays import InputSize
from dropnet.model.spec import Mark
from dropnet.results import Reason, Result

MAX_NAME_LENGTH = 255
Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]

STATUS = {
    "invalid_body": 400,
    "invalid_boxes": 400,
    "invalid_http": 400,
    "invalid_option": 400,
    "no_images": 400,
    "invalid_api_key": 401,
    "not_local": 403,
    "not_found": 404,
    "unknown_model": 404,
    "method_not_allowed": 405,
    "too_slow": 408,
    "body_too_large": 413,
    "image_too_large": 413,
    "too_many_boxes": 413,
    "too_many_images": 413,
    "too_many_pixels": 413,
    "missing_extra": 415,
    "unsupported_media_type": 415,
    "invalid_base64": 422,
    "unreadable_image": 422,
    "head_too_large": 431,
    "internal_error": 500,
    "busy": 503,
    "model_failing": 503,
    "out_of_memory": 503,
}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
_MAX_MESSAGE_LENGTH = 1000  # Some messages quote the request.


class Images(Struct, forbid_unknown_fields=True, kw_only=True):
    """Image files in base64. `boxes` and `box_ids` hold one list for each image."""

    images: list[str]
    boxes: list[list[tuple[float, float, float, float]]] | None = None
    box_ids: list[list[Name | int]] | None = None


class ClientCall(Images, forbid_unknown_fields=True):
    """The arguments of `predict` in BentoML's Python client."""

    model: Name
    thresholds: Name = "f1"
    overrides: dict[Name, float] | None = None
    all_tags: bool = False
    attributes: list[Name] | None = None
    detect: bool = False
    min_confidence: float | None = None


class Prediction(Struct):
    """One record for each image or box, in the order of the request."""

    model: str
    model_version: str
    model_hash: str
    results: list[Result]


class Preview(Struct):
    """The upright image's size in pixels, and a small JPEG of it in base64."""

    width: int
    height: int
    jpeg: bytes


class Model(Struct):
    """A served model. `attributes` is the order of each record's `vector` and `scores`."""

    name: str
    model_version: str
    model_hash: str
    subject: str | None
    attributes: tuple[str, ...]
    tag_attributes: tuple[str, ...]
    crop_attribute: str | None
    groups: dict[str, tuple[str, ...]]
    marks: dict[str, tuple[Mark, ...]]
    thresholds: dict[str, dict[str, float]]
    input_size: InputSize
    detects: bool
    device: str
    precision: str
    terms: str


class Models(Struct):
    models: list[Model]


class ErrorBody(Struct):
    error: Reason


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class ApiError(Exception):
    """Ends a request with the error response for `code`, which is a key of `STATUS`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = STATUS[code]
        self.body = ErrorBody(Reason(code, message[:_MAX_MESSAGE_LENGTH]))
        self.headers = _ERROR_HEADERS.get(self.status, {})

    def response(self) -> JsonResponse:
        return JsonResponse(self.body, self.status, self.headers)


def busy(full_of: str) -> ApiError:
    return ApiError("busy", f"The service holds as many {full_of} as it can. Try again shortly.")


def internal_error() -> ApiError:
    return ApiError("internal_error", "The service or its model failed. The log has the cause.")
