"""The default loss: the drop loss, with noise-corrected soft labels and class weights."""

import torch
from torch import Tensor

from dropnet.train.losses.base import Loss, Targets, cross_entropy, summed_means
from dropnet.train.losses.drop import Drop


class Robust(Drop):
    """Trains toward the posterior of each attribute, given the crop and its label.

    The gradient is that of the labels' likelihood under the estimated flip rates, as in forward
    correction (Patrini et al., 2017). Without noise and class weights, this is the drop loss.
    """

    corrects_labels = True

    def forward(self, logits: Tensor, features: Tensor, targets: Targets) -> Loss:
        known = ~targets.labels.isnan()
        posterior = (self.log_odds(logits.detach()) + targets.log_ratios).sigmoid()
        corrected = posterior.round().where(known, torch.nan)
        dropped = self.drop_loss.drop_mask(logits, corrected, targets.epoch)
        pos_weight = self._pos_weight()
        mean_weight = self.priors * pos_weight + 1 - self.priors
        losses = cross_entropy(logits, posterior.where(known, 0), pos_weight) / mean_weight
        changed = known & (dropped | (corrected != targets.labels))
        return Loss(summed_means(losses, known & ~dropped), changed)

    def prior_outputs(self) -> Tensor:
        return self.priors.logit() + self._pos_weight().log()

    def _pos_weight(self) -> Tensor:
        return (-self.recipe.loss.balance * self.priors.logit()).exp()
