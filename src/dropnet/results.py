"""The result record, which is the same in Python, JSON Lines and REST."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import msgspec
from msgspec import Struct

from dropnet.arrays import Decisions, Scores
from dropnet.errors import ImageError

# For a field that is None only with an error. As typeshed does for such rare cases, this lets a
# caller write `result.scores["hat"]` without a check, and still has the value's type checked.
if TYPE_CHECKING:
    _MaybeNone: TypeAlias = Any
else:
    _MaybeNone = None

# Turns a batch's decisions and rounded scores into each record's `vector` and `scores`.
Numbers: TypeAlias = Callable[[Decisions, Scores], Iterable[tuple[Any, Any]]]


class Reason(Struct, frozen=True):
    """Why a record is an error, or is withheld. Programs read `code`, and people `message`."""

    code: str
    message: str

    @classmethod
    def of(cls, error: ImageError) -> "Reason":
        return cls(error.code, error.message)


class Track(Struct, frozen=True, omit_defaults=True):
    """One person's way through a video."""

    id: int  # from 1 in each video
    start: float  # seconds
    end: float
    frames: int  # in which the person was found
    state: str | None = None  # in live input: "settled" or "ended"


class Result(Struct, frozen=True, omit_defaults=True):
    """One crop's or track's result. With an `error`, it has no tags, vector or scores."""

    source: str
    tags: list[str] | _MaybeNone = None
    vector: list[int] | None = None  # in the order of `scores`; None if withheld
    scores: dict[str, float] | _MaybeNone = None
    withheld: Reason | None = None  # why a readable image has no tags
    error: Reason | None = None
    box: list[int] | None = None  # x1, y1, x2, y2 of a crop that was cut from the upright image
    box_id: str | None = None  # what the file of boxes calls it
    confidence: float | None = None  # the detector's
    frame: int | None = None  # in a video: the frame that `box` is in, from 1
    time: float | None = None  # that frame's, in seconds
    track: Track | None = None  # With it, `scores` are pooled, and `box` is the best crop.
    model: str | None = None  # only where one job runs several models
    person: int | None = None  # shared by the records of a person and of their face

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON has it."""
        return cast(dict[str, Any], msgspec.to_builtins(self))

    def summary(self) -> str:
        """Its tags, or why it has none."""
        reason = self.error or self.withheld
        return f"{reason.code}: {reason.message}" if reason else ", ".join(self.tags or "-")


def json_lines(results: list[Result]) -> bytes:
    return msgspec.json.Encoder().encode_lines(results)
