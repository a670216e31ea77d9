"""Puts an unfinished run's network and loss terms together."""

import math
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from rich.progress import Progress
from torch import Tensor
from torch.nn import functional

from dropnet.distillation.teacher import SoftTargets, Teacher, label_views
from dropnet.distillation.term import DistillationTerm
from dropnet.label_noise.correction import NoiseCorrection
from dropnet.model_folder import ModelFolder
from dropnet.runs.inputs import Decoded
from dropnet.runs.resume_migration import migrated_checkpoint
from dropnet.runs.run_folder import CHECKPOINT_FILE, Run, targets_file
from dropnet.runs.weights import load_model
from dropnet.scoring.calibration import positive_rates
from dropnet.train.checkpoint import restore_checkpoint
from dropnet.train.distributed import ProcessGroup
from dropnet.train.losses import make_criterion
from dropnet.train.losses.base import Criterion
from dropnet.train.network import DropNet, Outputs
from dropnet.train.pictures import Pictures
from dropnet.train.state import TrainingState
from dropnet.train.terms import Draw, LabelTerm, LossTerm
from dropnet.train.views import framed

_STATISTICS_CROPS = 256
_CROPS_PER_NEGATIVE = 10  # in a batch


def new_network(run: Run, folder: Path) -> DropNet:
    """Builds the network, and refuses one that the run cannot use."""
    recipe, resuming = run.recipe, (folder / CHECKPOINT_FILE).exists()
    if recipe.start_from and not resuming:
        ModelFolder.open(recipe.start_from).weights()  # Refuses a model that has none.
    torch.manual_seed(recipe.seed)
    pretrained = recipe.pretrained and not (resuming or recipe.start_from)
    network = DropNet(recipe, len(run.vocabulary.attributes), pretrained=pretrained)
    network.check_input(run.input_size)
    network.freeze_until(recipe.frozen_until)
    if recipe.has_teacher:
        network.feature_count("A student")
    if run.inherited:
        network.feature_count("Without --drop-attributes, fine-tuning")
        network.frozen_statistics = recipe.backbone_share < 1
    return network


def assemble(
    run: Run,
    network: DropNet,
    teacher: Teacher | None,
    data: Decoded,
    folder: Path,
    group: ProcessGroup,
    progress: Progress,
) -> tuple[TrainingState, NoiseCorrection]:
    """Returns what the loop takes, at the run's start or at its checkpoint."""
    recipe, attributes, pictures = run.recipe, run.vocabulary.attributes, data.pictures
    checkpoint = folder / CHECKPOINT_FILE
    torch.manual_seed(recipe.seed)
    priors = positive_rates(data.training.labels)
    criterion = make_criterion(recipe, attributes, priors, network.feature_count)
    labels = LabelTerm(criterion, pictures, data.training.labels, data.training.adjustments)
    if not checkpoint.exists():
        _initialise(run, network, labels)

    teachers = {"distillation": teacher} if recipe.has_teacher else {}
    if run.inherited:
        start = ModelFolder.open(recipe.start_from)
        teachers["retention"] = Teacher.of_model(start, list(run.inherited))
    terms: dict[str, LossTerm] = {}
    for name, source in teachers.items():
        file = targets_file(folder, name)
        with group.main_first():
            if source and not file.exists():
                label_views(source, attributes, recipe, pictures, progress).save(file)
        targets = SoftTargets.load(file, group.device)
        torch.manual_seed(recipe.seed)
        features = network.feature_count("A student")
        terms[name] = DistillationTerm(targets, criterion, pictures, features)
    if pictures.negatives:
        terms["negatives"] = NegativesTerm(criterion, pictures)

    people = int(data.validation.people.max()) + 1
    state = TrainingState(recipe, network, labels, terms, people, group)
    if checkpoint.exists():
        restore_checkpoint(state, checkpoint, migrated_checkpoint)
    return state, NoiseCorrection(labels, data.training, data.validation, data.validation_crops)


def _initialise(run: Run, network: DropNet, labels: LabelTerm) -> None:
    recipe, pictures = run.recipe, labels.pictures
    network.start_classifier_at(labels.criterion.prior_outputs())
    if recipe.start_from:
        model = ModelFolder.open(recipe.start_from)
        load_model(network, model, run.vocabulary.attributes, labels.criterion)
    rows = np.random.default_rng(0).permutation(len(pictures.labelled))[:_STATISTICS_CROPS]
    pixels = torch.cat(list(pictures.unchanged(rows)))
    network.to(pixels.device)
    if recipe.pretrained or recipe.start_from:
        network.adopt_statistics(pixels)
    network.fit_standardisation(pixels)


class NegativesTerm(LossTerm):
    """Outlier exposure for `is_crop`, the last output. The other terms' views are its positives."""

    def __init__(self, criterion: Criterion, pictures: Pictures) -> None:
        super().__init__()
        self.pictures, self.log_odds, recipe = pictures, criterion.log_odds, criterion.recipe
        self.distilled = recipe.distillation.batch_size if recipe.has_teacher else 0
        # Few negatives go further when they are framed more freely than crops.
        self.framing = replace(recipe.augmentation, zoom=0.25, reframe=0.4)

    def draw(self, rows: Tensor) -> Draw:
        count = math.ceil((len(rows) + self.distilled) / _CROPS_PER_NEGATIVE)
        drawn = self.pictures.negatives.draw(count)
        return Draw(framed(drawn, self.framing, self.pictures.size, self.pictures), drawn)

    def forward(self, outputs: Outputs, own: slice, keys: Tensor) -> Tensor:
        is_crop = self.log_odds(outputs.logits)[:, -1]
        crops = torch.cat([is_crop[: own.start], is_crop[own.stop :]])
        return functional.softplus(-crops).mean() + functional.softplus(is_crop[own]).mean()
