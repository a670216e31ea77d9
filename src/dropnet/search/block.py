"""What a search needs of a result file, whatever its format."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from dropnet.arrays import Decisions, Indices, Scores
from dropnet.errors import DropnetError, unknown_name
from dropnet.results import Result

BLOCK_BYTES = 2**22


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


def check_scores(block: Block, where: str, first: int) -> None:
    """`first` is the number that follows `where` for the block's first record."""
    for name, scores in block.scores.items():
        for row in np.flatnonzero(block.judged & np.isnan(scores))[:1]:
            raise DropnetError(
                f"{where} {first + row}: this record has no score for {name}. "
                "Keep each model's results in a file of their own."
            )
