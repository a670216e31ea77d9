"""The default loss: the drop loss, on corrected labels and with balanced classes."""

import torch
from torch import Tensor
from torch.nn import functional

from dropnet.train.losses.objective import Batch, Drop, Verdict, summed_means


class Robust(Drop):
    """Trains toward the chance that an attribute is there, given the crop and the labels.

    The gradient is that of the labels' likelihood under the estimated noise. With no noise and no
    balancing, this is the drop loss.
    """

    def forward(self, outputs: Tensor, batch: Batch) -> Verdict:
        known = ~batch.labels.isnan()
        truth = (self.log_odds(outputs.detach()) + batch.testimony).sigmoid()
        corrected = truth.round().where(known, torch.nan)
        dropped = self.drop_loss().drop_mask(outputs, corrected, batch.epoch)
        weights = self._yes_weights()
        losses = functional.binary_cross_entropy_with_logits(
            outputs, truth.where(known, 0), pos_weight=weights, reduction="none"
        )
        mean_weights = self.priors * weights + 1 - self.priors
        loss = summed_means(losses / mean_weights, known & ~dropped)
        return Verdict(loss, known & (dropped | (corrected != batch.labels)))

    def starting_outputs(self) -> Tensor:
        return self.priors.logit() + self._yes_weights().log()

    def use_priors(self, priors: Tensor) -> None:
        self.priors.copy_(priors)

    def _yes_weights(self) -> Tensor:
        return (-self.settings.balance * self.priors.logit()).exp()
