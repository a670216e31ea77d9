"""What a search needs of a result file, whatever its format."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from dropnet.arrays import Decisions, Embeddings, Floats, Indices, Scores
from dropnet.errors import DropnetError, unknown_name
from dropnet.results import Result
from dropnet.tagging.layout import ModelInfo

NO_RECORD = (msgspec.DecodeError, ValueError, RecursionError)  # what building one may raise
_MOST_SECONDS = 1e12
_OPPOSITES = {"male": "female", "female": "male"}  # The nearest spelling would mislead.


def _no_embeddings(rows: Indices) -> Embeddings:
    raise DropnetError("Only a Parquet file from dropnet tag --embeddings holds embeddings.")


class Block(NamedTuple):
    """Consecutive records as columns. What is slow to build is a function of the wanted rows."""

    scored: Decisions  # [N], false for error and withheld records
    failed: Decisions  # [N], true for error records
    tagged: dict[str, Decisions]  # [N] for each attribute that was named
    scores: dict[str, Scores]  # likewise; NaN where it is unknown, or the model lacks it
    sources: Callable[[Indices], list[str]]
    records: Callable[[Indices], list[Result]]
    spans: Callable[[Indices], Floats]  # [rows, 2]: first and last second, NaN outside a video
    unreliable: frozenset[str] | None  # the marked attributes; None if the file does not say
    embeddings: Callable[[Indices], Embeddings] = _no_embeddings
    cut_off: bool = False  # The file ends in the middle of the next record.


def check_names(names: Iterable[str], attributes: Collection[str]) -> None:
    """Refuses a name that the file lacks, and suggests what was meant."""
    for name in names:
        if name in attributes:
            continue
        problem = f"There is no attribute named {name!r}."
        if (opposite := _OPPOSITES.get(name.lower())) in attributes:
            raise DropnetError(f"{problem} Its opposite is {opposite}, so try --not {opposite}.")
        if longer := [known for known in attributes if name.lower() in known.split("_")]:
            raise DropnetError(f"{problem} Did you mean {' or '.join(longer)}?")
        raise unknown_name("attribute", name, attributes)


def checked(result: Result) -> Result:
    """Raises `ValueError` for a record whose fields have the right types but make no sense."""
    if result.box is not None and len(result.box) != 4:
        raise ValueError(f"the box {result.box} is not x1, y1, x2, y2")
    if result.rotate not in (None, 90, 180, 270):
        raise ValueError(f"{result.rotate} is no rotation")
    if result.vector is not None and len(result.vector) != len(result.scores or ()):
        raise ValueError("its vector and its scores differ in length")
    times = [result.time or 0]
    if track := result.track:
        times += [track.start, track.end, *(crossing.time for crossing in track.crossings or ())]
    for seconds in times:
        if not abs(seconds) < _MOST_SECONDS:
            raise ValueError(f"{seconds} is no time in a video")
    return result


def check_scores(block: Block, where: str, first: int) -> None:
    """Refuses a score that is no probability. `first` is the number of the block's first record."""
    for name, scores in block.scores.items():
        for row in np.flatnonzero(block.scored & ((scores < 0) | (scores > 1)))[:1]:
            raise DropnetError(
                f"{where} {first + row}: this record scores {scores[row]} for {name}, and a score "
                "is from 0 to 1."
            )


def decisions_of(result: Result) -> dict[str, bool | None]:
    """Yes or no for each attribute, and None where it is unknown."""
    vector = result.vector or [name in result.tags for name in result.scores]
    decisions = dict(zip(result.scores, map(bool, vector), strict=True))
    return decisions | dict.fromkeys(result.unknown or ())


def span_of(result: Result) -> tuple[float | None, float | None]:
    """The first and last second of a track, or the time of a single frame."""
    if not (track := result.track):
        return result.time, result.time
    times = [track.start, track.end, *(crossing.time for crossing in track.crossings or ())]
    return min(times), max(times)  # A line may lie outside the zone, to which the ends belong.


def unreliable_in(models: Collection[ModelInfo]) -> frozenset[str] | None:
    return frozenset(name for model in models for name in model.unreliable()) if models else None
