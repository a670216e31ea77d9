"""A model's figures on labelled crops."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from dropnet.arrays import Labels, Scores
from dropnet.metrics import METRIC_TITLES, Confusion
from dropnet.results import Result
from dropnet.tagger import Tagger
from dropnet.thresholds import DecisionRule


class Evaluation(Struct, frozen=True):
    """Figures in percent, by threshold set and then by metric. NaN where none can be given."""

    crops: int
    means: dict[str, dict[str, float]]
    by_attribute: dict[str, dict[str, dict[str, float]]]
    positives: dict[str, int]
    left_out: list[str]  # attributes without positive or without negative labels


def evaluate(scores: Scores, labels: Labels, rules: Mapping[str, DecisionRule]) -> Evaluation:
    attributes = list(next(iter(rules.values())).thresholds)
    confusions = {
        name: Confusion.count(rule.decide(scores), labels) for name, rule in rules.items()
    }
    means = {
        name: {metric: confusion.mean(metric) for metric in METRIC_TITLES}
        for name, confusion in confusions.items()
    }
    by_attribute = {
        attribute: {
            name: {metric: float(confusion.metric(metric)[column]) for metric in METRIC_TITLES}
            for name, confusion in confusions.items()
        }
        for column, attribute in enumerate(attributes)
    }
    positives = dict(zip(attributes, (labels == 1).sum(axis=0).tolist(), strict=True))
    left_out = [name for name in attributes if np.isnan(by_attribute[name]["f1"]["f1"])]
    return Evaluation(len(scores), means, by_attribute, positives, left_out)


def score_files(
    tagger: Tagger, paths: Sequence[Path], on_result: Callable[[Result], None]
) -> Scores:
    """A row of NaN stands for a file that cannot be read."""
    scores = np.full((len(paths), len(tagger.attributes)), np.nan)
    for row, result in zip(scores, tagger.stream(paths), strict=True):
        if result.scores:
            row[:] = list(result.scores.values())
        on_result(result)
    return scores
