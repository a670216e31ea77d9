"""What every loss on labels offers. Labels are [N, A]: 1, 0, or NaN for unknown."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dropnet.arrays import Floats
from dropnet.train.recipe import Recipe


class Targets(NamedTuple):
    labels: Tensor
    log_ratios: Tensor  # [N, A]: each label's log-likelihood ratio. Infinite for a sure label
    epoch: Tensor


class Loss(NamedTuple):
    value: Tensor
    dropped: Tensor  # bool [N, A]: the labels that the loss took to be wrong


class Criterion(nn.Module):
    """Plain cross-entropy. The other losses override what differs."""

    priors: Tensor
    corrects_labels: ClassVar[bool] = False  # If so, label noise is estimated between epochs.
    oversamples: ClassVar[bool] = False
    log_odds_scale: ClassVar[float] = 1

    def __init__(self, recipe: Recipe, priors: Tensor) -> None:
        """priors: [A], the fraction of positives among each attribute's training labels."""
        super().__init__()
        self.recipe = recipe
        self.register_buffer("priors", priors.clone())

    def forward(self, logits: Tensor, features: Tensor, targets: Targets) -> Loss:
        known = ~targets.labels.isnan()
        losses = self.losses(logits, targets.labels.nan_to_num(), known)
        return Loss(summed_means(losses, known), torch.zeros_like(known))

    def losses(self, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        """Returns each label's loss. Unknown labels are 0 here, and their losses do not count."""
        return cross_entropy(logits, labels)

    def prior_outputs(self) -> Tensor:
        """Returns the outputs that minimise this loss without a look at the crop."""
        return self.priors.logit()

    def log_odds(self, outputs: Tensor) -> Tensor:
        """Removes the offset that this loss's class weights put into the network's outputs."""
        return self.log_odds_scale * (outputs - self.prior_outputs()) + self.priors.logit()

    def log_odds_array(self, outputs: Floats) -> Floats:
        return self.log_odds(torch.from_numpy(outputs).to(self.priors.device)).cpu().numpy()


def cross_entropy(logits: Tensor, targets: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        logits, targets, pos_weight=pos_weight, reduction="none"
    )


def summed_means(losses: Tensor, counted: Tensor) -> Tensor:
    """Takes each attribute's mean over its counted labels, and sums over attributes."""
    return (torch.where(counted, losses, 0).sum(0) / counted.sum(0).clamp(min=1)).sum()
