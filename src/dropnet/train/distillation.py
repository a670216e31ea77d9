"""Distillation (Hinton et al., 2015): a student learns a teacher's logits and features.

The teacher labels a fixed number of views once. The student renders them again in every epoch,
each time mirrored, shifted and degraded anew.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional

from dropnet.arrays import InputSize
from dropnet.files import atomic_write
from dropnet.train.augment import chosen, uniform
from dropnet.train.checkpoint import loaded, read_network
from dropnet.train.losses.base import cross_entropy
from dropnet.train.network import Outputs, mixed_precision
from dropnet.train.pictures import Pictures
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import Run
from dropnet.train.terms import Draw, LabelTerm, LossTerm
from dropnet.train.views import Views, edited, flipped, framed, render

_TEMPERATURE = 2.0
_MIN_VIEWS = 4096
_LABELLING_BATCH = 256
_STATISTICS_VIEWS = 50_000
_SHIFT = 0.04  # of a stored view, each time that it is drawn. Too little to change its labels


@dataclass(frozen=True)
class Teacher:
    size: InputSize
    attributes: Sequence[str]
    predict: Callable[[Tensor], Outputs]  # From pixels to calibrated log odds, and features.

    @classmethod
    def from_run(cls, folder: Path, run: Run, device: torch.device) -> "Teacher":
        assert run.outcome
        network, calibration = read_network(folder, run).to(device), run.outcome.calibration
        slopes = torch.tensor(calibration.slopes, device=device)
        offsets = torch.tensor(calibration.offsets, device=device)

        def predict(pixels: Tensor) -> Outputs:
            with mixed_precision(device, run.recipe.bfloat16):
                logits, features = network(pixels)
            return Outputs(logits * slopes + offsets, features)

        return cls(run.input_size, run.vocabulary.attributes, predict)


class SoftTargets(NamedTuple):
    views: Views
    columns: Tensor  # [K]: the student's outputs that the teacher teaches
    centres: Tensor  # [K]: the log odds of the teacher's mean probabilities
    logits: Tensor  # [V, K], less the centres, so that rare attributes count like common ones
    features: Tensor  # [V, F], standardised

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            torch.save(self._asdict() | {"views": list(self.views)}, file)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "SoftTargets":
        with loaded(path, "Delete it, and the teacher labels its views again.") as saved:
            views = Views(*(values.to(device) for values in saved.pop("views")))
            return cls(views, **{name: values.to(device) for name, values in saved.items()})


@torch.no_grad()
def label_views(
    teacher: Teacher, outputs: Sequence[str], recipe: Recipe, pictures: Pictures, progress: Progress
) -> SoftTargets:
    """Draws views, and has the teacher label them for those of the `outputs` that it knows."""
    torch.manual_seed(recipe.seed)
    settings, device = recipe.distillation, pictures.store.device
    count = settings.views or max(len(pictures.labelled) + len(pictures.unlabelled), _MIN_VIEWS)
    rows = pictures.labelled.draw(2 * count)
    if pictures.unlabelled:
        unlabelled = chosen(rows, settings.unlabelled / (1 + settings.unlabelled))
        rows = torch.where(unlabelled, pictures.unlabelled.draw(2 * count), rows)
    views = framed(rows[:count], recipe.augmentation, teacher.size, pictures)
    views = edited(views, rows[count:], settings)

    columns = [at for at, name in enumerate(outputs) if name in teacher.attributes]
    theirs = torch.tensor([teacher.attributes.index(outputs[at]) for at in columns], device=device)
    # Allocated whole: small tensors between each batch's large ones would fragment the heap.
    logits, features = torch.empty(count, len(columns), device=device), torch.empty(0)
    task = progress.add_task("Labelling", total=count)
    for start in range(0, count, _LABELLING_BATCH):
        some = slice(start, start + _LABELLING_BATCH)
        taught = teacher.predict(render(pictures.store, views.take(some), teacher.size))
        if start == 0:
            features = logits.new_empty((count, taught.features.shape[1]), dtype=torch.half)
        logits[some], features[some] = taught.logits[:, theirs], taught.features
        progress.advance(task, len(taught.logits))
    progress.remove_task(task)

    centres, sample = logits.sigmoid().mean(0).logit(2e-3), features[:_STATISTICS_VIEWS].float()
    mean = sample.mean(0)
    features.sub_(mean).div_((sample - mean).square().mean(0).sqrt().clamp(min=1e-3))
    return SoftTargets(views, torch.tensor(columns), centres, logits - centres, features)


class DistillationTerm(LossTerm):
    def __init__(self, targets: SoftTargets, labels: LabelTerm, student_features: int) -> None:
        super().__init__()
        self.targets, self.recipe = targets, labels.recipe
        self.log_odds = labels.criterion.log_odds
        self.unlabelled = self.recipe.distillation.unlabelled if labels.pictures.unlabelled else 0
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
        errors = cross_entropy((logits - targets.centres) / _TEMPERATURE, soft_labels)
        loss = settings.logit_weight * _TEMPERATURE**2 * errors.mean()
        if self.projection is not None:
            projected = self.projection(outputs.features[own])
            distance = functional.mse_loss(projected, targets.features[keys].float())
            loss = loss + settings.feature_weight * distance
        return loss * len(targets.columns)  # The labels' loss is a sum over attributes too.
