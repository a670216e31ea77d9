"""Published answers to attributes whose yeses are far rarer than their noes, or the reverse."""

import torch
from torch import Tensor

from dropnet.train.losses.objective import Batch, Objective, Verdict
from dropnet.train.recipe import Recipe

_GHM_BINS = 10


class _Balanced(Objective):
    def starting_outputs(self) -> Tensor:
        return torch.zeros_like(self.priors)


class CostSensitive(_Balanced):
    """Weighs a label by 1 / (2 * the share of its class)."""

    def losses(self, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        shares = torch.where(labels == 1, self.priors, 1 - self.priors)
        return super().losses(logits, labels, known) / (2 * shares)


class DownSampled(_Balanced):
    """Leaves out labels of each attribute's commoner class at random, until the two are even."""

    def forward(self, outputs: Tensor, batch: Batch) -> Verdict:
        labels = batch.labels
        kept = torch.rand_like(labels) < _class_weights(labels, self.priors, 0.5)
        return super().forward(outputs, batch._replace(labels=labels.where(kept, torch.nan)))


class Moon(Objective):
    """Rudd, Günther and Boult 2016: the squared distance from ±1, weighted toward a target."""

    targets: Tensor

    def __init__(self, recipe: Recipe, priors: Tensor, targets: Tensor) -> None:
        """targets: [A], the share of yeses to train for."""
        super().__init__(recipe, priors)
        self.register_buffer("targets", targets)

    def losses(self, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        return _class_weights(labels, self.priors, self.targets) * (logits - (2 * labels - 1)) ** 2

    def starting_outputs(self) -> Tensor:
        return 2 * self.targets - 1

    def log_odds(self, outputs: Tensor) -> Tensor:
        """Half of them, since an output of 2p - 1 rises half as fast. Calibration fits the rest."""
        return super().log_odds(outputs) - self.priors.logit() / 2


class GradientHarmonised(Objective):
    """GHM-C, of Li, Liu and Wang 2019: a label counts less, the more share its gradient norm."""

    def losses(self, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        norms = (logits.detach().sigmoid() - labels).abs().nan_to_num()
        bins = (norms * _GHM_BINS).long().clamp(max=_GHM_BINS - 1)
        counts = bins.new_zeros(_GHM_BINS, bins.shape[1]).scatter_add_(0, bins, known.long())
        weights = known.sum(0) / (counts.gather(0, bins) * _GHM_BINS).clamp(min=1)
        return weights * super().losses(logits, labels, known)


def _class_weights(labels: Tensor, source: Tensor, target: Tensor | float) -> Tensor:
    """MOON's P(i|y): 1 for the class that is too rare, and less for the other."""
    odds_ratio = (1 - source) * target / (source * (1 - target))
    return torch.where(labels == 1, odds_ratio, 1 / odds_ratio).clamp(max=1)
