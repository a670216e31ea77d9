"""Refits scores and thresholds, and measures the result on crops that the fit did not see."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dropnet.arrays import Decisions, Floats, Indices, Labels, Scores
from dropnet.export.recalibrate.targets import fit_to_targets
from dropnet.model.spec import THRESHOLD_SETS, ModelSpec, Target
from dropnet.model.thresholds import DecisionRule, rounded, rules_by_set
from dropnet.scoring.calibration import (
    Calibration,
    fit_calibration,
    fit_thresholds_under,
    positive_rates,
)
from dropnet.scoring.linear_probe import fold_numbers
from dropnet.scoring.metrics import has_both_classes

_MAX_WITHHELD = 0.01


@dataclass(frozen=True)
class LabelledLogits:
    logits: Floats  # [N, A], of the model as it is
    labels: Labels
    people: Indices

    def take(self, rows: Decisions) -> "LabelledLogits":
        return LabelledLogits(self.logits[rows], self.labels[rows], self.people[rows])


@dataclass(frozen=True)
class Refit:
    calibration: Calibration  # on top of the model's own
    rules: dict[str, DecisionRule]
    missed: dict[str, str]  # why an attribute's target is not reached

    def decide(self, logits: Floats) -> dict[str, Decisions]:
        scores = self.calibration.scores(logits)
        return {name: rule.decide(scores) for name, rule in self.rules.items()}


def unchanged(spec: ModelSpec) -> Refit:
    count = len(spec.attributes)
    return Refit(
        Calibration((1.0,) * count, (0.0,) * count), rules_by_set(spec, spec.thresholds), {}
    )


def refittable(spec: ModelSpec, labels: Labels) -> list[str]:
    """The attributes that have both positive and negative labels."""
    both = has_both_classes(labels) & (np.array(spec.attributes) != spec.crop_attribute)
    return [name for name, fits in zip(spec.attributes, both, strict=True) if fits]


def refit(spec: ModelSpec, data: LabelledLogits, targets: Mapping[str, Target]) -> Refit:
    """An attribute that lacks positive or negative labels keeps its scores and thresholds."""
    if not (names := refittable(spec, data.labels)):
        return unchanged(spec)
    columns = [spec.attributes.index(name) for name in names]
    logits, labels = data.logits[:, columns], data.labels[:, columns]
    lines = fit_calibration(logits, labels, data.people)
    slopes, offsets = np.ones(len(spec.attributes)), np.zeros(len(spec.attributes))
    slopes[columns], offsets[columns] = lines.slopes, lines.offsets
    calibration = Calibration(tuple(slopes.tolist()), tuple(offsets.tolist()))

    fitted = fit_thresholds_under(
        spec, names, lines.scores(logits), labels, data.people, positive_rates(labels)
    )
    thresholds = {key: spec.thresholds[key] | fitted[key] for key in THRESHOLD_SETS}
    scores = calibration.scores(data.logits)
    if spec.crop_attribute:  # These are all crops, so the threshold may fall but never rises.
        own = rounded(scores[:, spec.attributes.index(spec.crop_attribute)])
        highest = float(np.quantile(own, _MAX_WITHHELD, method="higher"))
        for values in thresholds.values():
            values[spec.crop_attribute] = min(values[spec.crop_attribute], highest)
    rules = rules_by_set(spec, thresholds)
    aimed = {name: target for name, target in targets.items() if name in names}
    rules["f1"], missed = fit_to_targets(rules["f1"], aimed, scores, data.labels, data.people)
    return Refit(calibration, rules, missed)


def crop_floor(scores: Scores) -> float:
    """A tenth of the top score that nearly all of these crops reach. Others may be less clear."""
    return float(rounded(np.quantile(scores.max(axis=1), 0.002) / 10))


def cross_validated(
    spec: ModelSpec, data: LabelledLogits, targets: Mapping[str, Target], units: Indices
) -> dict[str, Decisions]:
    """Each crop's decisions by threshold set, from a fit without the crops of its unit."""
    folds = fold_numbers(units)
    decisions = {name: np.zeros(data.labels.shape, bool) for name in THRESHOLD_SETS}
    for held_out in (folds == fold for fold in np.unique(folds)):
        fit = refit(spec, data.take(~held_out), targets)
        for name, decided in fit.decide(data.logits[held_out]).items():
            decisions[name][held_out] = decided
    return decisions
