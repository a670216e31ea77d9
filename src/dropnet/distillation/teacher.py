"""A teacher labels a fixed number of views, once."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from dropnet.arrays import InputSize
from dropnet.files import atomic_write
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner
from dropnet.scoring.calibration import Calibration
from dropnet.train.augment import chosen, uniform
from dropnet.train.checkpoint import loaded
from dropnet.train.network import DropNet, Outputs, mixed_precision
from dropnet.train.pictures import Pictures
from dropnet.train.recipe import Distillation, Recipe
from dropnet.train.views import Views, framed, render

LEAST_SCORE = 1e-6
_MIN_VIEWS = 4096
_LABELLING_BATCH = 256
_STATISTICS_VIEWS = 50_000
_UPPER_BODY, _LOWER_BODY = (-0.68, 0.0), (0.0, 0.85)


@dataclass(frozen=True)
class Teacher:
    size: InputSize
    attributes: Sequence[str]
    predict: Callable[[Tensor], Outputs]  # From pixels to calibrated log odds, and features.

    @classmethod
    def of_network(
        cls, network: DropNet, recipe: Recipe, attributes: Sequence[str], calibration: Calibration
    ) -> "Teacher":
        assert recipe.input_size
        slopes, offsets = network.mean.new_tensor([calibration.slopes, calibration.offsets])

        def predict(pixels: Tensor) -> Outputs:
            with mixed_precision(pixels.device, recipe.bfloat16):
                logits, features = network(pixels)
            return Outputs(logits * slopes + offsets, features)

        return cls(recipe.input_size, attributes, predict)

    @classmethod
    def of_model(cls, model: ModelFolder, attributes: Sequence[str]) -> "Teacher":
        """The model teaches these attributes through its graph, which may have more heads."""
        runner = open_runner(model, "cpu", "auto" if model.spec.is_large else "fp32")
        columns = [model.spec.attributes.index(name) for name in attributes]
        may_be_unknown = torch.from_numpy(np.isin(columns, model.spec.mask().columns))

        def predict(pixels: Tensor) -> Outputs:
            crops = pixels.round().byte().permute(0, 2, 3, 1).contiguous().cpu()
            batches = [batch.numpy() for batch in torch.split(crops, runner.batch_size)]
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                scores = torch.from_numpy(np.vstack([*threads.map(runner, batches)])[:, columns])
            scores[may_be_unknown & (scores == 0)] = torch.nan
            return Outputs(scores.to(pixels.device).logit(LEAST_SCORE), pixels[:, :0, 0, 0])

        return cls(model.spec.input_size, attributes, predict)


class SoftTargets(NamedTuple):
    views: Views
    columns: Tensor  # [K]: the student's outputs that the teacher teaches
    centres: Tensor  # [K]: the log odds of the teacher's mean probabilities
    logits: Tensor  # [V, K], less the centres, so that rare attributes count too. NaN: unknown
    features: Tensor  # [V, F], standardised

    @classmethod
    def of(
        cls, views: Views, columns: Sequence[int], logits: Tensor, features: Tensor
    ) -> "SoftTargets":
        """From a teacher's outputs. The features are standardised in place."""
        centres = logits.sigmoid().nanmean(0).nan_to_num(0.5).logit(2e-3)
        sample = features[:_STATISTICS_VIEWS].float()
        mean = sample.mean(0)
        features.sub_(mean).div_((sample - mean).square().mean(0).sqrt().clamp(min=1e-3))
        return cls(views, torch.tensor(columns), centres, logits - centres, features)

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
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

    columns, theirs = taught_columns(teacher.attributes, outputs, settings)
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
    return SoftTargets.of(views, columns, logits, features)


def taught_columns(
    attributes: Sequence[str], outputs: Sequence[str], settings: Distillation
) -> tuple[list[int], list[int]]:
    """Which of the student's `outputs` are taught, and their places in the teacher's outputs."""
    columns = [at for at, name in enumerate(outputs) if name in {*attributes} - {*settings.without}]
    return columns, [attributes.index(outputs[at]) for at in columns]


def edited(views: Views, partners: Tensor, settings: Distillation) -> Views:
    """Adds edits that may change the labels: mixup, CutMix, new colours, and truncation."""
    rows, kind = views.rows, uniform(views.rows, 0, 1)
    mixup, cutmix = kind < settings.mixup, kind > 1 - settings.cutmix
    x, y, reach = uniform(rows), uniform(rows, -0.6, 1), uniform(rows, 0.2, 0.55)
    patch = torch.stack([x - reach, x + reach, y - reach, y + reach], dim=1)
    far = torch.full_like(x, 9)
    below = torch.stack([-far, far, torch.where(mixup, -far, uniform(rows, -0.7, 0.3)), far], dim=1)

    kept = torch.where(chosen(rows, settings.truncate), uniform(rows, 0.5, 0.8), 1)
    affine = views.affine.clone()  # A truncated view shows the top of the picture alone.
    affine[:, 1] *= kept[:, None]
    affine[:, 1, 2] += kept - 1

    upper = chosen(rows, 0.5)
    edges = [torch.where(upper, *ends) for ends in zip(_UPPER_BODY, _LOWER_BODY, strict=True)]
    recoloured = chosen(rows, settings.recolour)
    return views._replace(
        affine=affine,
        partners=torch.where(mixup | cutmix, partners, views.partners),
        region=torch.where((cutmix & chosen(rows, 0.5))[:, None], patch, below),
        opacity=torch.where(mixup, uniform(rows, 0.05, 0.45), cutmix.float()),
        surround=views.surround * ~(mixup | cutmix),
        band=torch.stack(edges, dim=1),
        hue=math.pi * uniform(rows) * recoloured,
        saturation=uniform(rows, 0.85, 1.15 + 0.5 * recoloured) * ~chosen(rows, settings.greyscale),
    )
