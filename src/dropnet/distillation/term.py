"""The student's loss. It renders the teacher's views again, mirrored, shifted and degraded anew."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dropnet.distillation.teacher import SoftTargets
from dropnet.train.augment import uniform
from dropnet.train.losses.base import Criterion, cross_entropy
from dropnet.train.network import Outputs
from dropnet.train.pictures import Pictures
from dropnet.train.terms import Draw, LossTerm
from dropnet.train.views import flipped

_TEMPERATURE = 2.0
_SHIFT = 0.04  # of a stored view, each time that it is drawn. Too little to change its labels


class DistillationTerm(LossTerm):
    def __init__(
        self, targets: SoftTargets, criterion: Criterion, pictures: Pictures, student_features: int
    ) -> None:
        super().__init__()
        self.targets, self.recipe = targets, criterion.recipe
        self.log_odds = criterion.log_odds
        self.unlabelled = self.recipe.distillation.unlabelled if pictures.unlabelled else 0
        self.projection = None
        if teacher_features := targets.features.shape[1]:
            self.projection = nn.Linear(student_features, teacher_features)
            nn.init.zeros_(self.projection.weight)

    def draw(self, rows: Tensor) -> Draw:
        count = self.recipe.distillation.batch_size or round(len(rows) * (1 + self.unlabelled))
        keys = torch.randint(len(self.targets.logits), (count,), device=rows.device)
        views = self.targets.views.take(keys)
        views.affine[:, :, 2] += _SHIFT * torch.stack([uniform(keys), uniform(keys)], dim=1)
        return Draw(flipped(views) if self.recipe.augmentation.mirror else views, keys)

    def forward(self, outputs: Outputs, own: slice, keys: Tensor) -> Tensor:
        settings, targets = self.recipe.distillation, self.targets
        logits = self.log_odds(outputs.logits[own]).index_select(1, targets.columns)
        soft_labels = (targets.logits[keys] / _TEMPERATURE).sigmoid()
        errors = cross_entropy((logits - targets.centres) / _TEMPERATURE, soft_labels.nan_to_num())
        errors = errors * ~soft_labels.isnan()
        loss = settings.scores * _TEMPERATURE**2 * errors.mean()
        if self.projection is not None:
            projected = self.projection(outputs.features[own])
            distance = functional.mse_loss(projected, targets.features[keys].float())
            loss = loss + settings.features * distance
        return loss * len(targets.columns)  # The labels' loss is a sum over attributes too.
