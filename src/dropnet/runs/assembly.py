"""Puts an unfinished run's network and loss terms together."""

from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

from dropnet.distillation.teacher import SoftTargets, Teacher, label_views
from dropnet.distillation.term import DistillationTerm
from dropnet.label_noise.correction import NoiseCorrection
from dropnet.model_folder import ModelFolder
from dropnet.runs.decoding import Decoded
from dropnet.runs.negatives import NegativesTerm
from dropnet.runs.run_folder import CHECKPOINT_FILE, Run, targets_file
from dropnet.runs.weights import load_model
from dropnet.scoring.calibration import positive_rates
from dropnet.train.checkpoint import restore_checkpoint
from dropnet.train.distributed import ProcessGroup
from dropnet.train.losses import make_criterion
from dropnet.train.network import DropNet
from dropnet.train.state import TrainingState
from dropnet.train.terms import LabelTerm, LossTerm

_STATISTICS_CROPS = 256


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
        restore_checkpoint(state, checkpoint)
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
