"""What the training loop needs of a loss. Labels are [N, A]: 1, 0, or NaN for unknown."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dropnet.train.drop_loss import DropLoss
from dropnet.train.network import DropNet
from dropnet.train.recipe import Recipe


class Batch(NamedTuple):
    labels: Tensor
    testimony: Tensor  # [N, A]: what the labels add to the log odds. Infinite for a sure one
    epoch: int


class Verdict(NamedTuple):
    loss: Tensor
    dropped: Tensor  # bool [N, A]: the labels that the loss took to be wrong


class Objective(nn.Module):
    """Plain cross-entropy. The other losses override what differs."""

    priors: Tensor

    def __init__(self, recipe: Recipe, priors: Tensor) -> None:
        """priors: [A], the share of yeses among each attribute's training labels."""
        super().__init__()
        self.settings, self.ramp_epochs = recipe.loss, recipe.ramp_epochs
        self.register_buffer("priors", priors.clone())

    def forward(self, outputs: Tensor, batch: Batch) -> Verdict:
        known = ~batch.labels.isnan()
        losses = self.losses(outputs, batch.labels.nan_to_num(), known)
        return Verdict(summed_means(losses, known), torch.zeros_like(known))

    def losses(self, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        """One for each label. The unknown ones are 0 here, and their losses are not counted."""
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def starting_outputs(self) -> Tensor:
        """The best answer that does not look at the crop."""
        return self.priors.logit()

    def log_odds(self, outputs: Tensor) -> Tensor:
        """[N, A], without any lean that the loss has put into the outputs on purpose."""
        return outputs - self.starting_outputs() + self.priors.logit()

    def learner(self, network: DropNet) -> nn.Module:
        """What turns pixels into this loss's outputs."""
        return network

    def use_priors(self, priors: Tensor) -> None:
        """After each epoch, offers the priors without the estimated noise."""


class Drop(Objective):
    """The paper's loss, as it stands."""

    def forward(self, outputs: Tensor, batch: Batch) -> Verdict:
        criterion = self.drop_loss()
        return Verdict(criterion(outputs, batch.labels, batch.epoch), criterion.dropped)

    def drop_loss(self) -> DropLoss:
        settings = self.settings
        return DropLoss(settings.lam, settings.beta, self.ramp_epochs, settings.drop_rate)


def summed_means(losses: Tensor, counted: Tensor) -> Tensor:
    """Each attribute's mean over its counted labels, summed over attributes."""
    return (torch.where(counted, losses, 0).sum(0) / counted.sum(0).clamp(min=1)).sum()
