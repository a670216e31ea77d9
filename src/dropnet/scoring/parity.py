"""The parity checks that a graph or an engine must pass, at several batch sizes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dropnet.arrays import Crops, Decisions, Labels, Scores
from dropnet.model.mask import Mask
from dropnet.model.spec import CROP_ATTRIBUTE, Parity
from dropnet.model.thresholds import DecisionRule
from dropnet.runners.base import score_in_batches
from dropnet.scoring.metrics import METRIC_TITLES, Confusion

BATCH_SIZES = (1, 7, 64)
MAX_SCORE_DIFFERENCE = 1e-4
MIN_AGREEMENT = 99.0
MAX_POINTS_LOST = 0.3
# For checks without labels. A rare attribute could be dead, with 99% of all decisions equal.
MAX_DIFFERENCES = {"fp16": 0.05, "int8": 0.25}

ScoreCrops = Callable[[Crops], Scores]


@dataclass(frozen=True)
class Reference:
    """Crops, and the scores that they should get."""

    name: str
    crops: Crops
    scores: Scores
    labels: Labels | None = None
    mask: Mask = field(default_factory=Mask)


def check_scores(
    runner: ScoreCrops, reference: Reference, batch_sizes: Sequence[int] = BATCH_SIZES
) -> Parity:
    """FP32's check: every score is close."""
    difference = _largest_difference(_score(runner, reference, batch_sizes), reference)
    failure = _too_far(difference, reference, MAX_SCORE_DIFFERENCE)
    crops, sizes = len(reference.crops), tuple(batch_sizes)
    return Parity(failure is None, reference.name, crops, sizes, difference, failure=failure)


def check_decisions(
    runner: ScoreCrops,
    reference: Reference,
    rules: Mapping[str, DecisionRule],
    batch_sizes: Sequence[int] = BATCH_SIZES,
    *,
    max_difference: float = 1,
    unequal_before: Mapping[str, float] | None = None,
) -> Parity:
    """The check of lower precisions: under each threshold set, nearly all decisions are equal.

    Where the crops have labels, each set must also keep the metric that it is fitted for.
    `unequal_before` is the percentage in which the reference itself differs from FP32, by set.
    """
    runs = _score(runner, reference, batch_sizes)
    difference = _largest_difference(runs, reference)
    failures = []
    agreement, points_lost = {}, {}
    for name, rule in rules.items():
        expected, decided = rule.decide(reference.scores), [rule.decide(run) for run in runs]
        shown = _shown(rule, expected)
        agreement[name] = min(100 * float((found == expected)[shown].mean()) for found in decided)
        agreement[name] -= (unequal_before or {}).get(name, 0)
        if agreement[name] < MIN_AGREEMENT:
            failures.append(
                f"under {name} thresholds {agreement[name]:.2f}% of decisions equal "
                f"{reference.name}, and {MIN_AGREEMENT:g}% must"
            )
        if reference.labels is None:
            continue
        before, *after = (
            Confusion.count(decisions, reference.labels).mean(name)
            for decisions in (expected, *decided)
        )
        if not math.isnan(lost := before - min(after)):
            points_lost[name] = lost
        if lost > MAX_POINTS_LOST:
            failures.append(
                f"{METRIC_TITLES[name]} falls by {lost:.2f} points, and the limit is "
                f"{MAX_POINTS_LOST:g}"
            )
    if too_far := _too_far(difference, reference, max_difference):
        failures.append(too_far)
    return Parity(
        passed=not failures,
        reference=reference.name,
        crops=len(reference.crops),
        batch_sizes=tuple(batch_sizes),
        max_score_difference=difference,
        agreement=agreement,
        points_lost=points_lost,
        failure="; ".join(failures) or None,
    )


def _too_far(difference: float | None, reference: Reference, limit: float) -> str | None:
    if difference is None:
        return "some scores are not numbers"
    if difference > limit:
        return (
            f"a score differs from {reference.name} by {difference:.2g}, and the limit is {limit:g}"
        )
    return None


def _shown(rule: DecisionRule, decisions: Decisions) -> Decisions:
    """Marks the decisions that users get. Of a withheld picture, that is `is_crop` alone."""
    is_crop = np.array([name == CROP_ATTRIBUTE for name in rule.thresholds])
    return np.asarray(decisions[:, is_crop].all(axis=1, keepdims=True) | is_crop)


def _score(runner: ScoreCrops, reference: Reference, batch_sizes: Sequence[int]) -> list[Scores]:
    # Repeats a small sample, so that even the largest batch is really run full.
    count = len(reference.crops)
    crops = reference.crops[np.arange(max(count, *batch_sizes)) % count]
    return [score_in_batches(runner, crops, size)[:count] for size in batch_sizes]


def _largest_difference(runs: list[Scores], reference: Reference) -> float | None:
    """Where a gate's own score falls just on the other side, it alone is compared."""
    shut = reference.mask.behind_shut_gates
    alike = [shut(run) == shut(reference.scores) for run in runs]
    difference = float((np.abs(np.stack(runs) - reference.scores) * alike).max())
    return difference if math.isfinite(difference) else None
