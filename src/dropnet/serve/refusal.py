"""Every reason for which a request gets no results."""

from dropnet.results import Reason
from dropnet.serve.documents import DocumentResponse, Refused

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
    "unsupported_media_type": 415,
    "invalid_base64": 422,
    "unreadable_image": 422,
    "head_too_large": 431,
    "internal_error": 500,
    "busy": 503,
    "model_failing": 503,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
_LONGEST_MESSAGE = 1000  # Some quote the request.


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = STATUS[code]
        self.message = message[:_LONGEST_MESSAGE]

    def response(self) -> DocumentResponse:
        body = Refused(Reason(self.code, self.message))
        return DocumentResponse(body, self.status, _HEADERS.get(self.status))


def busy(full_of: str) -> Refusal:
    return Refusal("busy", f"The service holds as many {full_of} as it can. Try again shortly.")
