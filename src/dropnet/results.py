"""Results: as a batch of columns, and as the record that Python, JSON Lines and REST share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, groupby
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from dropnet.arrays import Decisions, Embeddings, Pixels, Scores
from dropnet.errors import ImageError

# For a field that is None only with an error. As typeshed does for such rare cases, this lets a
# caller write `result.scores["hat"]` without a check, and still has the value's type checked.
if TYPE_CHECKING:
    _MaybeNone: TypeAlias = Any
else:
    _MaybeNone = None


class Reason(Struct, frozen=True):
    """Why a record is an error, or is withheld. Programs read `code`, and people `message`."""

    code: str
    message: str

    @classmethod
    def of(cls, error: ImageError) -> "Reason":
        return cls(error.code, error.message)


class Crossing(Struct, frozen=True):
    """A person's step over a named line."""

    line: str
    time: float
    direction: str  # in the picture: "left" or "right" over a steep line, otherwise "up" or "down"


class Track(Struct, frozen=True, omit_defaults=True):
    """One person's way through a video."""

    id: int  # from 1 in each video
    start: float  # seconds
    end: float
    frames: int  # in which the person was found
    state: str | None = None  # in live input: "settled" or "ended"
    crossings: list[Crossing] | None = None  # in the order of time, if there are any


class BoxWithCrop(list[int]):
    """A record's box that holds its pixels for `crop_of`, since its frame is in no file."""

    def __init__(self, box: list[int], crop: Pixels | None) -> None:
        super().__init__(box)
        self.crop = crop


class Place(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Where in its source a record's crop is, and whose it is. A whole image has none of this."""

    box: list[int] | None = None  # x1, y1, x2, y2 of a crop that was cut from the upright image
    rotate: int | None = None  # the clockwise degrees that made the picture upright, if it was not
    recording: str | None = None  # a still's camera or video, if its path alone does not tell it
    box_id: str | None = None  # what the file of boxes calls it
    confidence: float | None = None  # the detector's
    frame: int | None = None  # in a video: the frame that `box` is in, from 1
    time: float | None = None  # that frame's, in seconds
    track: Track | None = None  # With it, `scores` are pooled, and `box` is the best crop.
    model: str | None = None  # only where one job runs several models
    person: int | None = None  # shared by the records of a person and of their face


WHOLE_IMAGE = Place()


class Result(Place, frozen=True):
    """One crop's or track's result. With an `error`, it has no tags, vector or scores."""

    source: str
    tags: list[str] | _MaybeNone = None
    vector: list[int] | None = None  # in the order of `scores`; None if withheld
    scores: dict[str, float] | _MaybeNone = None
    withheld: Reason | None = None  # why a readable image has no tags
    error: Reason | None = None
    unknown: list[str] | None = None  # the attributes that the crop cannot show, if there are any

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON has it."""
        return cast(dict[str, Any], msgspec.to_builtins(self))

    def summary(self) -> str:
        """Its tags, or why it has none."""
        reason = self.error or self.withheld
        return f"{reason.code}: {reason.message}" if reason else ", ".join(self.tags or "-")


@dataclass(frozen=True)
class Batch:
    """One model's records, as columns. A matrix has a column for each of `attributes`."""

    attributes: tuple[str, ...]
    sources: list[str]
    places: list[Place]
    tags: list[list[str] | None]
    withheld: list[Reason | None]
    errors: list[Reason | None]
    scored: Decisions  # [N]: the records that have scores
    decided: Decisions  # [N]: those among them that are not withheld
    scores: Scores  # rounded as records show them, and 0 in the other rows
    decisions: Decisions
    unknown: Decisions
    embeddings: Embeddings | None = None  # They count in the decided rows.

    def __len__(self) -> int:
        return len(self.sources)

    def of_rotated(self, degrees: int | None) -> "Batch":
        """The same records, which then say that their picture was turned."""
        if not degrees:
            return self
        places = [msgspec.structs.replace(place, rotate=degrees) for place in self.places]
        return replace(self, places=places)

    def unknown_names(self) -> list[list[str] | None]:
        names: list[list[str] | None] = [None] * len(self)
        for row in np.flatnonzero(self.unknown.any(axis=1)).tolist():
            names[row] = list(compress(self.attributes, self.unknown[row].tolist()))
        return names

    def rows(
        self, vectors: Iterable[Any], scores: Iterable[Any]
    ) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The positional and the keyword arguments of each record, with the caller's numbers."""
        fields = zip(
            self.sources,
            self.tags,
            _where(self.decided, vectors),
            _where(self.scored, scores),
            self.withheld,
            self.errors,
            self.unknown_names(),
            strict=True,
        )
        places = ({} if place is WHOLE_IMAGE else asdict(place) for place in self.places)
        return zip(fields, places, strict=True)

    def results(self) -> list[Result]:
        by_name = (dict(zip(self.attributes, row, strict=True)) for row in self.scores.tolist())
        rows = self.rows(self.decisions.view(np.uint8).tolist(), by_name)
        return [Result(*fields, **place) for fields, place in rows]


def _where(wanted: Decisions, values: Iterable[Any]) -> Iterable[Any]:
    pairs = zip(wanted.tolist(), values, strict=True)
    return values if wanted.all() else (value if is_wanted else None for is_wanted, value in pairs)


def joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Joins neighbours that have the same attributes, since each batch costs a writer time."""
    for attributes, run in groupby(filter(None, batches), lambda batch: batch.attributes):
        columns = zip(*(list(vars(batch).values())[1:] for batch in run), strict=True)
        yield Batch(attributes, *map(_joined_column, columns))


def _joined_column(parts: Sequence[Any]) -> Any:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return list(chain(*parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def results_of(batches: Iterable[Batch]) -> list[Result]:
    return [result for batch in batches for result in batch.results()]


def json_lines(results: Sequence[Place]) -> bytes:
    return msgspec.json.Encoder().encode_lines(results)
