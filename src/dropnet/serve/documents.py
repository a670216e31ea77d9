"""The JSON that the REST interface reads and writes."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from dropnet.results import Reason, Result
from dropnet.spec import InputSize, Mark

Name = Annotated[str, Meta(max_length=255)]


class Images(Struct, forbid_unknown_fields=True, kw_only=True):
    """Encoded image files, each in base64. `boxes` has each image's list of [x1, y1, x2, y2]."""

    images: list[str]
    boxes: list[list[tuple[float, float, float, float]]] | None = None


class ClientCall(Images, forbid_unknown_fields=True):
    """The arguments of `predict` in BentoML's Python client."""

    model: Name
    thresholds: Name = "f1"
    overrides: dict[Name, float] | None = None


class Prediction(Struct):
    """One record for each image or box, in the order of the request."""

    model: str
    results: list[Result]


class Model(Struct):
    """A served model. `attributes` is the order of each record's `vector` and `scores`."""

    name: str
    attributes: tuple[str, ...]
    groups: dict[str, tuple[str, ...]]
    marks: dict[str, tuple[Mark, ...]]
    thresholds: dict[str, dict[str, float]]
    input_size: InputSize
    device: str
    precision: str
    terms: str


class Models(Struct):
    models: list[Model]


class Refused(Struct):
    error: Reason


class DocumentResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)
