"""Fits calibrated scores (Platt scaling) and the three threshold sets on validation data.

A person's crops share their labels, so evidence is counted in people. A rare attribute has too
few for a fit of its own, so each fit is shrunk toward one that all attributes share. A label may
be soft: the probability that its attribute is there.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, cast

import numpy as np
from msgspec import Struct

from dropnet.arrays import Floats, Indices, Labels, Scores
from dropnet.model.mask import GATE_THRESHOLD
from dropnet.model.spec import THRESHOLD_SETS
from dropnet.model.thresholds import SCORE_DECIMALS
from dropnet.scoring.metrics import Confusion

_IDENTITY_PRECISION = 1.0  # This prior keeps the shared calibration finite on separable data.
_SHARED_PRECISION = 4.0  # A Gaussian prior with a deviation of 0.5 around the shared calibration.
_MIN_SLOPE = 0.05  # Calibration never reverses the order of scores.
_SHRINKAGE_PEOPLE = 50  # With so many, a threshold lies halfway between its own and the shared.
_GRID = np.linspace(-9, 9, 361)  # Candidate thresholds, as logits.
_SMOOTHING = 0.4  # In logits. A metric's sharp peaks are noise.


class Calibration(Struct, frozen=True):
    """Platt scaling: score = sigmoid(slope * logit + offset), for each attribute."""

    slopes: tuple[float, ...]
    offsets: tuple[float, ...]

    def scores(self, logits: Floats) -> Scores:
        return sigmoid(logits * np.array(self.slopes) + np.array(self.offsets))


def fit_calibration(logits: Floats, labels: Labels, people: Indices) -> Calibration:
    """Fits Platt scaling. logits: [N, A]. people: [N], equal for the crops of one person."""
    known = ~np.isnan(labels)
    weights = known * (len(np.unique(people)) / len(people))
    targets = np.nan_to_num(labels)
    shared = _fit_logistic(
        logits.ravel(), targets.ravel(), weights.ravel(), np.array([1.0, 0.0]), _IDENTITY_PRECISION
    )
    fits = np.array(
        [
            _fit_logistic(x, y, weight, shared, _SHARED_PRECISION)
            for x, y, weight in zip(logits.T, targets.T, weights.T, strict=True)
        ]
    )
    return Calibration(tuple(fits[:, 0].clip(min=_MIN_SLOPE).tolist()), tuple(fits[:, 1].tolist()))


def _fit_logistic(
    x: Floats, y: Floats, weights: Floats, centre: Floats, precision: float
) -> Floats:
    """Slope and offset by Newton's method, under a Gaussian prior around `centre`."""
    design = np.stack([x, np.ones_like(x)], axis=1).astype(np.float64)

    def cost(line: Floats) -> float:
        z = design @ line
        penalty = precision * np.square(line - centre).sum() / 2
        return float(weights @ (np.logaddexp(0, z) - y * z) + penalty)

    line = centre
    for _ in range(100):
        p = sigmoid(design @ line)
        gradient = design.T @ (weights * (p - y)) + precision * (line - centre)
        hessian = (design.T * (weights * p * (1 - p))) @ design + precision * np.eye(2)
        step, before = np.linalg.solve(hessian, gradient), cost(line)
        while cost(line - step) > before:
            step = step / 2
        line = line - step
        if np.abs(step).max() < 1e-6:
            break
    return line


def positive_rates(labels: Labels) -> Floats:
    """Each attribute's prior, strictly between 0 and 1."""
    return cast(Floats, (np.nansum(labels, axis=0) + 0.5) / ((~np.isnan(labels)).sum(0) + 1))


class ThresholdRules(Protocol):
    """What a recipe asks of the thresholds. A model's spec keeps it for later fits."""

    @property
    def tags_per_positive(self) -> float | None: ...
    @property
    def equal_error_rate(self) -> tuple[str, ...]: ...
    @property
    def min_thresholds(self) -> Mapping[str, float]: ...
    @property
    def max_thresholds(self) -> Mapping[str, float]: ...
    @property
    def gates(self) -> Mapping[str, Sequence[str]]: ...


def fit_thresholds_under(
    rules: ThresholdRules,
    names: Sequence[str],
    scores: Scores,
    labels: Labels,
    people: Indices,
    priors: Floats,
) -> dict[str, dict[str, float]]:
    """The thresholds of the columns `names`, by threshold set and then by attribute."""
    fitted = fit_thresholds(scores, labels, people, priors)
    if rules.tags_per_positive:
        fitted["f1"] = _capped(fitted["f1"], scores, labels, rules.tags_per_positive)
    for at, name in enumerate(names):
        if name in rules.equal_error_rate:
            fitted["f1"][at] = _equal_error_threshold(scores[:, at], labels[:, at])
        least, most = rules.min_thresholds.get(name, 0), rules.max_thresholds.get(name, 1)
        fitted["f1"][at] = min(max(fitted["f1"][at], least), most)
        for values in fitted.values() if name in rules.gates else ():
            values[at] = GATE_THRESHOLD
    return {key: dict(zip(names, values, strict=True)) for key, values in fitted.items()}


def fit_thresholds(
    scores: Scores, labels: Labels, people: Indices, priors: Floats
) -> dict[str, list[float]]:
    """Each set's best thresholds in output order, from calibrated scores."""
    confusion = _confusion_by_threshold(scores, labels)
    sides = labels.round()
    rarer_side = np.array(
        [min(len(np.unique(people[column == value])) for value in (0, 1)) for column in sides.T]
    )
    own_weight = rarer_side / (rarer_side + _SHRINKAGE_PEOPLE)
    kernel = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / _SMOOTHING) ** 2)
    fitted = {}
    for name in THRESHOLD_SETS:
        curves = np.nan_to_num(confusion.metric(name)) @ (kernel / kernel.sum(axis=0))
        line = _shared_line(
            curves, logit(priors), preferred_slope=1.0 if name == "balanced" else 0.0
        )
        own = _GRID[_best(curves, distance=np.abs(_GRID - line[:, None]))]
        thresholds = sigmoid(line + own_weight * (own - line))
        fitted[name] = np.round(thresholds, SCORE_DECIMALS).tolist()
    return fitted


def _capped(thresholds: list[float], scores: Scores, labels: Labels, most: float) -> list[float]:
    """Raises the thresholds that give over `most` predicted positives for each true one.

    For an attribute that the network can barely see, the best F1 comes from tagging most crops.
    """
    raised = []
    for threshold, column, truth in zip(thresholds, scores.T, labels.T, strict=True):
        known = ~np.isnan(truth)
        allowed = most * truth[known].sum()
        if 1 <= allowed < known.sum():
            threshold = max(threshold, float(np.quantile(column[known], 1 - allowed / known.sum())))
        raised.append(round(threshold, SCORE_DECIMALS))
    return raised


def _equal_error_threshold(scores: Scores, labels: Labels) -> float:
    """Returns the threshold at which positives and negatives are mistaken equally often."""
    order = np.argsort(scores)
    positives, negatives = (np.nan_to_num(side[order]) for side in (labels, 1 - labels))
    missed = np.cumsum(positives) / max(positives.sum(), 1e-9)
    false_alarms = 1 - np.cumsum(negatives) / max(negatives.sum(), 1e-9)
    gaps, steps = np.abs(missed - false_alarms), np.r_[scores[order], 1]
    best = np.flatnonzero(gaps == gaps.min())
    return round(float(steps[best[0]] + steps[best[-1] + 1]) / 2, SCORE_DECIMALS)


def _confusion_by_threshold(scores: Scores, labels: Labels) -> Confusion:
    """Counts [A, len(_GRID)]."""
    cuts = np.r_[0, sigmoid(_GRID)]

    bins = np.searchsorted(cuts, scores.T, side="right") - 1

    def at_least(weights: Floats) -> Floats:
        columns = zip(bins, np.nan_to_num(weights).T, strict=True)
        counts = np.array([np.bincount(b, weight, len(cuts)) for b, weight in columns], np.float64)
        return counts[:, ::-1].cumsum(axis=1)[:, ::-1]

    yes, no = at_least(labels), at_least(1 - labels)
    return Confusion(yes[:, 1:], no[:, 1:], yes[:, :1], no[:, :1])


def _shared_line(curves: Floats, prior_logits: Floats, preferred_slope: float) -> Floats:
    """The best `a * logit(prior) + b` over all attributes.

    For perfectly calibrated scores, accuracy peaks at a = 0 and balanced accuracy at a = 1.
    """
    a, b = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 1.5, 31), np.linspace(-2, 2, 41)))
    lines = np.clip(a[:, None] * prior_logits + b[:, None], _GRID[0], _GRID[-1])
    totals = sum(np.interp(line, _GRID, curve) for line, curve in zip(lines.T, curves, strict=True))
    return cast(Floats, lines[_best(np.asarray(totals), np.abs(a - preferred_slope) + np.abs(b))])


def _best(values: Floats, distance: Floats) -> Indices:
    """The highest value's index on the last axis. Among ties, the one at the least distance."""
    tied = values >= values.max(axis=-1, keepdims=True) - 1e-3
    return cast(Indices, np.where(tied, distance, np.inf).argmin(axis=-1))


def logit(p: Floats) -> Floats:
    return np.log(p / (1 - p))


def sigmoid(z: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -z))
