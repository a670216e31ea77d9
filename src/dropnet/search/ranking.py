"""Picks the matches, and puts the highest scores first."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Generic, TypeVar

import numpy as np

from dropnet.arrays import Embeddings, Floats, Indices, Scores
from dropnet.errors import DropnetError
from dropnet.search.block import Block
from dropnet.search.query import Query, clock

Kept = TypeVar("Kept")
_Named = tuple[str, str | None]  # a source, and the times in it
_NEAREST, _WITH_TIMES = 3, 20


@dataclass
class Ranking(Generic[Kept]):
    """The best matches, and counts over the whole file."""

    best: list[Kept] = field(default_factory=list)
    scores: Scores = field(default_factory=lambda: np.empty(0))  # of `best`
    matches: int = 0
    scored: int = 0  # the records that are neither errors nor withheld
    comparable: int = 0  # those among them that can tell the query's attributes
    meeting: Counter[str] = field(default_factory=Counter)  # by each condition alone
    below_min_score: int = 0  # the records that lack only a higher score
    timeless: int = 0  # those that meet the conditions, but have no time to compare
    unreliable: frozenset[str] | None = None  # None if the file does not say
    cut_off: bool = False
    nearest: list[tuple[float, _Named]] = field(default_factory=list)  # while nothing matches


def rank(
    blocks: Iterable[Block],
    query: Query,
    keep: Callable[[Block, Indices], Iterable[Kept]],
    limit: int | None = None,
) -> Ranking[Kept]:
    """`keep` takes what is needed of a block's rows. Equal scores stay in the file's order."""
    found: Ranking[Kept] = Ranking()
    kept_scores, to_beat = [found.scores], -np.inf

    def sort_and_trim() -> None:
        scores = np.concatenate(kept_scores)
        order = _highest_first(scores)[:limit]
        found.best, found.scores = [found.best[index] for index in order], scores[order]
        kept_scores[:] = [found.scores]

    for block in blocks:
        rows, scores = matches_of(block, query, found)
        better = np.flatnonzero(scores > to_beat)
        if len(better := better[_highest_first(scores[better])[:limit]]):
            found.best += keep(block, rows[better])
            kept_scores.append(scores[better])
        if limit and len(found.best) >= 2 * limit:
            sort_and_trim()
            to_beat = found.scores[-1]
    sort_and_trim()
    return found


def matches_of(block: Block, query: Query, found: Ranking[Kept]) -> tuple[Indices, Scores]:
    """Gives the block's matching rows with their scores, and adds its counts to `found`."""
    is_match, scores = block.scored.copy(), np.ones(len(block.scored))
    for condition in query.conditions:
        meets, probability = condition.evaluate(block)
        found.meeting[str(condition)] += int(meets.sum())
        is_match &= meets
        scores *= probability
    rows = np.flatnonzero(is_match)
    found.scored += int(block.scored.sum())
    found.comparable += int((block.scored & ~np.isnan(scores)).sum())
    found.cut_off |= block.cut_off
    if block.unreliable is not None:
        found.unreliable = block.unreliable.union(found.unreliable or ())

    if query.has_times and len(rows):
        starts, ends = block.spans(rows).T
        found.timeless += int(np.isnan(starts).sum())
        rows = rows[query.overlaps(starts, ends)]
    if query.example and len(rows):
        scores[rows] = cosine_similarity(block.embeddings(rows), query.example.embedding)
    if query.min_score is not None:
        # Rounded, so that 1 - 0.9 reaches 0.1.
        is_low = scores[rows].round(9) < query.min_score
        found.below_min_score += int(is_low.sum())
        rows = rows[~is_low]
    found.matches += len(rows)
    if query.conditions and not (found.matches or query.example):
        _note_nearest(block, query, scores, found.nearest)
    return rows, scores[rows]


def _note_nearest(
    block: Block, query: Query, scores: Scores, nearest: list[tuple[float, _Named]]
) -> None:
    """Keeps the records that most probably meet the conditions, within the query's times."""
    rows = np.flatnonzero(scores > (nearest[-1][0] if len(nearest) == _NEAREST else 0))
    rows = rows[block.scored[rows]]
    if query.has_times and len(rows):
        rows = rows[query.overlaps(*block.spans(rows).T)]
    rows = rows[_highest_first(scores[rows])[:_NEAREST]]
    nearest += zip(scores[rows].tolist(), sources_and_times(block, rows), strict=True)
    nearest[:] = sorted(nearest, key=lambda pair: -pair[0])[:_NEAREST]


def sources_and_times(block: Block, rows: Indices) -> Iterable[_Named]:
    """Only the first rows get their times. Those are the best, and no others are shown."""
    spans = block.spans(rows[:_WITH_TIMES]).tolist()
    times = (" to ".join(dict.fromkeys(clock(at) for at in span if at >= 0)) for span in spans)
    return zip_longest(block.sources(rows), times)


def cosine_similarity(embeddings: Embeddings, example: Embeddings) -> Floats:
    """Compares each row of [N, D] with the example's [D]."""
    if embeddings.shape[1:] != example.shape or not np.isfinite(embeddings).all():
        raise DropnetError("The file's embeddings are damaged. Tag the images again.")
    lengths = np.linalg.norm(embeddings, axis=1) * np.linalg.norm(example)
    similarity: Floats = embeddings @ example / np.maximum(lengths, 1e-12)
    return similarity


def _highest_first(scores: Scores) -> Indices:
    return np.argsort(-scores, kind="stable")
