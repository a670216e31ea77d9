"""What a term of the loss offers the loop, and the term that learns from labels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dropnet.arrays import Floats, Indices, InputSize, Labels
from dropnet.scoring.calibration import logit, positive_rates
from dropnet.train.label_errors import Observed, estimate_posteriors
from dropnet.train.losses.base import Criterion, Targets
from dropnet.train.network import Outputs
from dropnet.train.pictures import Pictures, oversampling_weights
from dropnet.train.views import Views, framed

_PRIOR_CROPS = 100  # A set of this size has its own priors shrunk halfway toward the overall ones.


class Draw(NamedTuple):
    views: Views
    keys: Tensor  # [N]: where the term finds each view's targets


class LossTerm(nn.Module):
    def draw(self, rows: Tensor) -> Draw:
        """Draws this term's part of a batch. `rows` are the step's labelled crops."""
        raise NotImplementedError

    def forward(self, outputs: Outputs, own: slice, keys: Tensor) -> Tensor:
        """Returns the weighted loss. `own` marks this term's views among the batch's outputs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Labelled:
    labels: Labels  # [N, A]
    people: Indices  # [N], from 0
    adjustments: Floats  # [N, A]: see `logit_adjustments`

    def observed(self, log_odds: Floats) -> Observed:
        return Observed(log_odds + self.adjustments, self.labels, self.people)


class LabelTerm(LossTerm):
    """Applies the recipe's loss to the labelled crops, and keeps statistics of each label."""

    log_ratios: Tensor  # [N, A]: each label's log-likelihood ratio. At first all are believed
    log_odds: Tensor  # [N, A]: a running mean over epochs. NaN until a crop is seen
    best_log_odds: Tensor  # the same, as it was after the epoch that validated best
    times_dropped: Tensor  # [N, A]
    epoch_loss: Tensor
    epoch_counts: Tensor  # [2, A]: dropped labels, and known labels

    def __init__(
        self, criterion: Criterion, training: Labelled, pictures: Pictures, size: InputSize
    ) -> None:
        super().__init__()
        self.criterion, self.training_set, self.pictures, self.size = (
            criterion,
            training,
            pictures,
            size,
        )
        self.recipe, device = criterion.recipe, pictures.store.device
        self.weight = self.recipe.distillation.label_weight if self.recipe.has_teacher else 1
        self.sampling_weights = pictures.labelled.weights
        if criterion.oversamples:
            self.sampling_weights = oversampling_weights(training.labels)
        self.labels = labels = torch.from_numpy(training.labels).to(device)
        self.adjustments = torch.from_numpy(training.adjustments).to(device)
        self.epoch = torch.zeros((), device=device)
        self.register_buffer("log_ratios", labels.logit())
        self.register_buffer("log_odds", torch.full_like(labels, torch.nan))
        self.register_buffer("best_log_odds", torch.full_like(labels, torch.nan))
        self.register_buffer("times_dropped", torch.zeros_like(labels, dtype=torch.int32))
        self.register_buffer("epoch_loss", torch.zeros((), dtype=torch.float64))
        self.register_buffer("epoch_counts", torch.zeros(2, labels.shape[1], dtype=torch.int64))

    def draw(self, rows: Tensor) -> Draw:
        return Draw(framed(rows, self.recipe.augmentation, self.size, self.pictures), rows)

    def forward(self, outputs: Outputs, own: slice, keys: Tensor) -> Tensor:
        labels, logits = self.labels[keys], outputs.logits[own]
        adjusted = logits + self.adjustments[keys] / self.criterion.log_odds_scale
        targets = Targets(labels, self.log_ratios[keys], self.epoch)
        loss, dropped = self.criterion(adjusted, outputs.features[own], targets)

        latest = self.criterion.log_odds(logits.detach())
        self.log_odds[keys] = torch.stack([latest, self.log_odds[keys]]).nanmean(dim=0)
        self.times_dropped[keys] += dropped
        self.epoch_loss += loss.detach()
        self.epoch_counts += torch.stack([dropped, ~labels.isnan()]).sum(dim=1)
        return torch.mul(loss, self.weight)

    def as_log_odds(self, logits: Floats) -> Floats:
        return (
            self.criterion.log_odds(torch.from_numpy(logits).to(self.labels.device)).cpu().numpy()
        )

    def correct_labels(self, validation: Observed) -> None:
        """Estimates the label noise again, for a loss that trains on corrected labels."""
        log_odds = self.log_odds.where(~self.log_odds.isnan(), self.criterion.priors.logit())
        training = self.training_set.observed(log_odds.cpu().numpy())
        found, _ = estimate_posteriors(training, validation, self.recipe.loss.identity_voting)
        self.log_ratios.copy_(torch.from_numpy(found.log_ratios))
        self.criterion.priors.copy_(torch.from_numpy(positive_rates(found.probabilities)))


def logit_adjustments(labels: Labels, sets: Indices, count: int, strength: float) -> Floats:
    """Returns [sets, A]: how far each data set's prior log odds lie from the overall ones.

    If one set was filmed in summer and another in winter, the background tells the sleeves. Adding
    these to the logits in training leaves the network only what it can see on the person.
    """
    overall, by_set = positive_rates(labels), []
    for own in (labels[sets == number] for number in range(count)):
        positives = np.nansum(own, axis=0) + _PRIOR_CROPS * overall
        by_set.append(logit(positives / ((~np.isnan(own)).sum(axis=0) + _PRIOR_CROPS)))
    return np.asarray(strength * (np.array(by_set) - logit(overall)), np.float32)
