"""The result record, which is the same in Python, JSON Lines and REST."""

from typing import Any, cast

import msgspec
from msgspec import Struct

from dropnet.errors import ImageError


class Reason(Struct, frozen=True):
    code: str
    message: str

    @classmethod
    def of(cls, error: ImageError) -> "Reason":
        return cls(error.code, error.message)


class Result(Struct, frozen=True, omit_defaults=True):
    """One crop's result. With an `error`, it has no tags, vector or scores."""

    source: str
    tags: list[str] | None = None
    vector: list[int] | None = None  # in the model's attribute order, like `scores`
    scores: dict[str, float] | None = None
    withheld: Reason | None = None  # why a readable image has no tags
    error: Reason | None = None
    box: list[int] | None = None  # x1, y1, x2, y2 of a crop that was cut from the upright image
    box_id: str | None = None  # what the file of boxes calls it
    confidence: float | None = None  # the detector's

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON has it."""
        return cast(dict[str, Any], msgspec.to_builtins(self))

    def summary(self) -> str:
        """Its tags, or why it has none."""
        reason = self.error or self.withheld
        return f"{reason.code}: {reason.message}" if reason else ", ".join(self.tags or "-")

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __contains__(self, key: str) -> bool:
        return key in self.to_dict()


def json_lines(results: list[Result]) -> bytes:
    return msgspec.json.Encoder().encode_lines(results)
