"""What a search needs of a result file, whatever its format."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from dropnet.arrays import Decisions, Indices, Scores
from dropnet.errors import DropnetError, unknown_name
from dropnet.results import Result

BLOCK_BYTES = 2**22
NO_RECORD = (msgspec.DecodeError, ValueError, RecursionError)  # what building one may raise
_MOST_SECONDS = 1e12


class Block(NamedTuple):
    """Consecutive records. Building a whole one is slow, so that waits until it is asked for."""

    judged: Decisions  # [N], false for error and withheld records
    tagged: dict[str, Decisions]  # [N] for each attribute that was named
    scores: dict[str, Scores]  # likewise
    sources: Callable[[Indices], list[str]]
    records: Callable[[Indices], list[Result]]
    cut_off: bool = False  # The file ends in the middle of the next record.


def check_names(names: Iterable[str], attributes: Collection[str]) -> None:
    for name in names:
        if name not in attributes:
            raise unknown_name("attribute", name, attributes)


def checked(result: Result) -> Result:
    """Raises `ValueError` for a place that fits the record's types, but no picture or video."""
    if result.box is not None and len(result.box) != 4:
        raise ValueError(f"the box {result.box} is not x1, y1, x2, y2")
    track = result.track
    for seconds in (result.time or 0, *((track.start, track.end) if track else ())):
        if not abs(seconds) < _MOST_SECONDS:
            raise ValueError(f"{seconds} is no time in a video")
    return result


def check_scores(block: Block, where: str, first: int) -> None:
    """`first` is the number that follows `where` for the block's first record."""
    for name, scores in block.scores.items():
        for row in np.flatnonzero(block.judged & ~((scores >= 0) & (scores <= 1)))[:1]:
            problem = (
                f"has no score for {name}. Keep each model's results in a file of their own."
                if np.isnan(scores[row])
                else f"scores {scores[row]} for {name}, and a score is from 0 to 1."
            )
            raise DropnetError(f"{where} {first + row}: this record {problem}")
