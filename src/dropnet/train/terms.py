"""What a term of the loss offers the loop, and the term that learns from labels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dropnet.arrays import Floats, Labels
from dropnet.train.history import Epoch
from dropnet.train.losses.base import Criterion, Loss, Targets
from dropnet.train.network import Outputs
from dropnet.train.pictures import Pictures, oversampling_weights
from dropnet.train.views import Views, framed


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


class LabelTerm(LossTerm):
    """Applies the recipe's loss to the labelled crops."""

    log_ratios: Tensor  # [N, A]: each label's log-likelihood ratio. At first all are believed

    def __init__(
        self, criterion: Criterion, pictures: Pictures, labels: Labels, adjustments: Floats
    ) -> None:
        """adjustments: [N, A], in log odds. The loss sees them added to the network's."""
        super().__init__()
        self.criterion, self.pictures, device = criterion, pictures, pictures.store.device
        self.sampling_weights = (
            oversampling_weights(labels) if criterion.oversamples else pictures.labelled.weights
        )
        self.labels = torch.from_numpy(labels).to(device)
        self.adjustments = torch.from_numpy(adjustments).to(device)
        self.epoch = torch.zeros((), device=device)
        self.register_buffer("log_ratios", self.labels.logit())
        self.statistics = LabelStatistics(*labels.shape)

    def draw(self, rows: Tensor) -> Draw:
        settings = self.criterion.recipe.augmentation
        return Draw(framed(rows, settings, self.pictures.size, self.pictures), rows)

    def forward(self, outputs: Outputs, own: slice, keys: Tensor) -> Tensor:
        criterion, labels, logits = self.criterion, self.labels[keys], outputs.logits[own]
        adjusted = logits + self.adjustments[keys] / criterion.log_odds_scale
        targets = Targets(labels, self.log_ratios[keys], self.epoch)
        loss: Loss = criterion(adjusted, outputs.features[own], targets)
        self.statistics.record(keys, labels, criterion.log_odds(logits.detach()), loss)
        return loss.value * criterion.recipe.label_weight


class LabelStatistics(nn.Module):
    """What the network made of each training label, and the sums of the current epoch."""

    log_odds: Tensor  # [N, A]: a running mean over epochs. NaN until a crop is seen
    best_log_odds: Tensor  # the same, as it was after the epoch that validated best
    times_dropped: Tensor  # [N, A]
    epoch_loss: Tensor
    epoch_counts: Tensor  # [2, A]: dropped labels, and known labels

    def __init__(self, crops: int, attributes: int) -> None:
        super().__init__()
        for name in ("log_odds", "best_log_odds"):
            self.register_buffer(name, torch.full((crops, attributes), torch.nan))
        self.register_buffer("times_dropped", torch.zeros(crops, attributes, dtype=torch.int32))
        self.register_buffer("epoch_loss", torch.zeros((), dtype=torch.float64))
        self.register_buffer("epoch_counts", torch.zeros(2, attributes, dtype=torch.int64))

    def record(self, rows: Tensor, labels: Tensor, log_odds: Tensor, loss: Loss) -> None:
        self.log_odds[rows] = torch.stack([log_odds, self.log_odds[rows]]).nanmean(dim=0)
        self.times_dropped[rows] += loss.dropped
        self.epoch_loss += loss.value.detach()
        self.epoch_counts += torch.stack([loss.dropped, ~labels.isnan()]).sum(dim=1)

    def end_epoch(self, steps: int, validation_loss: float) -> Epoch:
        """Returns the epoch's means, and starts the sums again."""
        dropped, known = self.epoch_counts.cpu().numpy()
        overall, by_attribute = dropped.sum() / max(known.sum(), 1), dropped / known.clip(min=1)
        losses = self.epoch_loss.item() / steps, validation_loss
        self.epoch_loss.zero_()
        self.epoch_counts.zero_()
        return Epoch(*losses, float(overall), tuple(by_attribute.round(6).tolist()))
