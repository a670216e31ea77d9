"""Label-noise rates, as means of each label's probability of being an error."""

from dataclasses import dataclass

import numpy as np

from dropnet.arrays import Decisions, Floats, Labels
from dropnet.runs.scored_labels import ScoredLabels
from dropnet.scoring.metrics import percent_text

NOISE_TITLES = ("Labels", "Noise %", "Wrong positives %", "Wrong negatives %", "Suspects")


@dataclass(frozen=True)
class Noise:
    """Estimated rates of label errors in percent, and NaN where there is no such label."""

    labels: int
    wrong: float
    wrong_positives: float  # among the positive labels
    wrong_negatives: float
    suspects: int

    def cells(self) -> list[str]:
        """Returns a text for each of `NOISE_TITLES`."""
        rates = (self.wrong, self.wrong_positives, self.wrong_negatives)
        return [f"{self.labels:,}", *(percent_text(x, 1) for x in rates), f"{self.suspects:,}"]


def noise_by_attribute(scored: ScoredLabels) -> list[Noise]:
    return list(map(_noise, scored.labels.T, scored.doubts.T, scored.suspects.T))


def overall_noise(scored: ScoredLabels) -> Noise:
    return _noise(scored.labels, scored.doubts, scored.suspects)


def _noise(labels: Labels, doubts: Floats, suspects: Decisions) -> Noise:
    known = ~np.isnan(labels)
    return Noise(
        labels=int(known.sum()),
        wrong=_mean_percent(doubts[known]),
        wrong_positives=_mean_percent(doubts[labels == 1]),
        wrong_negatives=_mean_percent(doubts[labels == 0]),
        suspects=int(suspects.sum()),
    )


def _mean_percent(doubts: Floats) -> float:
    return 100 * float(doubts.mean()) if doubts.size else float("nan")
