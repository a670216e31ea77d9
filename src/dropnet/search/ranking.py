"""Picks the matches, and puts the surest first."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dropnet.arrays import Indices, Scores
from dropnet.errors import DropnetError
from dropnet.search.block import Block

Kept = TypeVar("Kept")
Query = dict[str, bool]  # whether a match has the attribute's tag, or lacks it


def query_of(wanted: Iterable[str], unwanted: Iterable[str] = ()) -> Query:
    query = dict.fromkeys(wanted, True)
    for name in unwanted:
        if query.setdefault(name, False):
            raise DropnetError(f"{name} is asked for, and also stands after --not. Keep one.")
    return query


def conditions(query: Query) -> list[str]:
    return [name if wanted else f"not {name}" for name, wanted in query.items()]


@dataclass
class Ranking(Generic[Kept]):
    best: list[Kept]
    scores: Scores  # of `best`: the chance that the whole query holds, were its parts independent
    matches: int
    judged: int
    meeting: Counter[str]  # the records that meet each condition alone
    cut_off: bool


def rank(
    blocks: Iterable[Block],
    query: Query,
    keep: Callable[[Block, Indices], Iterable[Kept]],
    limit: int | None = None,
) -> Ranking[Kept]:
    """`keep` takes what is needed of a block's rows. Equal scores stay in the file's order."""
    found: Ranking[Kept] = Ranking([], np.empty(0), 0, 0, Counter(), False)
    kept_scores, to_beat = [found.scores], -1.0

    def sort_and_trim() -> None:
        scores = np.concatenate(kept_scores)
        order = _highest_first(scores)[:limit]
        found.best, found.scores = [found.best[index] for index in order], scores[order]
        kept_scores[:] = [found.scores]

    for block in blocks:
        is_match, scores = block.judged.copy(), np.ones(len(block.judged))
        for (name, wanted), condition in zip(query.items(), conditions(query), strict=True):
            meets = block.judged & (block.tagged[name] == wanted)
            found.meeting[condition] += int(meets.sum())
            is_match &= meets
            scores *= block.scores[name] if wanted else 1 - block.scores[name]
        found.matches += int(is_match.sum())
        found.judged += int(block.judged.sum())
        found.cut_off |= block.cut_off
        rows = np.flatnonzero(is_match & (scores > to_beat))
        if len(rows := rows[_highest_first(scores[rows])[:limit]]):
            found.best += keep(block, rows)
            kept_scores.append(scores[rows])
        if limit and len(found.best) >= 2 * limit:
            sort_and_trim()
            to_beat = found.scores[-1]
    sort_and_trim()
    return found


def _highest_first(scores: Scores) -> Indices:
    return np.argsort(-scores, kind="stable")
