"""Balanced accuracy, accuracy and F1, in percent. Unknown labels count nowhere."""

from dataclasses import dataclass

import numpy as np

from dropnet.arrays import Decisions, Floats, Labels

# Each metric has the name of the threshold set that is fitted for it.
METRIC_TITLES = {"balanced": "Balanced accuracy", "accuracy": "Accuracy", "f1": "F1"}


@dataclass(frozen=True)
class Confusion:
    """Counts of one shape, with the attribute as the first axis."""

    true_positives: Floats
    false_positives: Floats
    positives: Floats
    negatives: Floats

    @classmethod
    def count(cls, decisions: Decisions, labels: Labels) -> "Confusion":
        yes, no = labels == 1, labels == 0
        masks = (decisions & yes, decisions & no, yes, no)
        return cls(*(mask.sum(axis=0, dtype=np.float64) for mask in masks))

    def metric(self, name: str) -> Floats:
        """NaN for an attribute that lacks positives or negatives, which cannot be judged."""
        hits, true_negatives = self.true_positives, self.negatives - self.false_positives
        with np.errstate(invalid="ignore", divide="ignore"):
            share = {
                "balanced": (hits / self.positives + true_negatives / self.negatives) / 2,
                "accuracy": (hits + true_negatives) / (self.positives + self.negatives),
                "f1": 2 * hits / (hits + self.false_positives + self.positives),
            }[name]
        return np.where((self.positives > 0) & (self.negatives > 0), 100 * share, np.nan)

    def mean(self, name: str) -> float:
        """Over the attributes that can be judged. NaN if there is none."""
        values = self.metric(name)
        judged = values[~np.isnan(values)]
        return float(judged.mean()) if judged.size else float("nan")


def percent_text(value: float, decimals: int = 2) -> str:
    return "-" if np.isnan(value) else f"{value:.{decimals}f}"
