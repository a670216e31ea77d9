"""What the audit and the report make of each label's probability of being an error."""

from dataclasses import dataclass

import numpy as np

from dropnet.arrays import Decisions, Floats
from dropnet.runs.run_folder import ScoredLabels
from dropnet.scoring.metrics import percent_text

NOISE_TITLES = ("Labels", "Noise %", "Wrong positives %", "Wrong negatives %", "Suspects")
_SUREST_FRACTION = 0.25
_MAX_SHORTFALL = 1.2  # Runs on flipped labels that fell further short were a third too low or more.
_MARGIN, _MARGIN_LABELS = 0.005, 2  # The larger of the two is put down to chance.


@dataclass(frozen=True)
class Noise:
    """Estimated rates of label errors in percent, and NaN where there is no estimate."""

    labels: int
    wrong: float
    wrong_positives: float  # among the positive labels
    wrong_negatives: float
    suspects: int

    def cells(self) -> list[str]:
        """Returns a text for each of `NOISE_TITLES`."""
        rates = (self.wrong, self.wrong_positives, self.wrong_negatives)
        return [f"{self.labels:,}", *(percent_text(x, 1) for x in rates), f"{self.suspects:,}"]


def suspects(scored: ScoredLabels) -> Decisions:
    """Marks the labels that are more likely wrong than right."""
    return scored.doubts > 0.5


def disputed(scored: ScoredLabels) -> Decisions:
    """Marks the suspects, and the other labels that the network contradicts: all worth a look."""
    return suspects(scored) | _contradicted(scored)


def too_early(scored: ScoredLabels) -> bool:
    """Whether the network has learned too little to tell wrong labels from hard crops.

    Where it is surest, only wrong labels should contradict it. If clearly more labels do so than
    the estimate allows, the noise may be anywhere between the two.
    """
    known = ~np.isnan(scored.labels)
    order = np.argsort(-np.abs(scored.scores[known] - 0.5))
    surest = _contradicted(scored)[known][order[: int(np.ceil(_SUREST_FRACTION * len(order)))]]
    margin = max(_MARGIN, _MARGIN_LABELS / len(surest))
    return bool(surest.mean() > _MAX_SHORTFALL * scored.doubts[known].mean() + margin)


def noise_estimates(scored: ScoredLabels) -> list[Noise]:
    """Returns one for each attribute, and a last one for all together."""
    doubts = np.full_like(scored.doubts, np.nan) if too_early(scored) else scored.doubts
    columns = [*zip(scored.labels.T, doubts.T, suspects(scored).T, strict=True)]
    return [
        Noise(
            labels=int((~np.isnan(labels)).sum()),
            wrong=_mean_percent(own[~np.isnan(labels)]),
            wrong_positives=_mean_percent(own[labels == 1]),
            wrong_negatives=_mean_percent(own[labels == 0]),
            suspects=int(likely.sum()),
        )
        for labels, own, likely in [*columns, (scored.labels, doubts, suspects(scored))]
    ]


def noise_summary(scored: ScoredLabels) -> str:
    if too_early(scored):
        return (
            "It is too early to tell how many labels are wrong: the network cannot yet tell them "
            "from hard crops. Train for more epochs, or on more crops."
        )
    return (
        f"An estimated {np.nanmean(scored.doubts):.1%} of all labels are wrong. That is a lower "
        "bound, since mistakes that the network has learned look right."
    )


def _contradicted(scored: ScoredLabels) -> Decisions:
    return np.asarray(np.abs(scored.scores - scored.labels) > 0.5)


def _mean_percent(doubts: Floats) -> float:
    return 100 * float(doubts.mean()) if doubts.size else float("nan")
