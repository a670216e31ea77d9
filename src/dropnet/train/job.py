"""`dropnet train`: from a recipe and data to a finished run folder."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from rich.progress import Progress

from dropnet import __version__
from dropnet.calibration import positive_rates
from dropnet.errors import DropnetError, unknown_name
from dropnet.files import exclusive
from dropnet.model_folder import ModelFolder
from dropnet.spec import Provenance
from dropnet.train import cache, fine_tuning, run_folder
from dropnet.train.checkpoint import Tallies, TrainingState
from dropnet.train.datasets import DataSet, LabelledCrops
from dropnet.train.datasets.split import training_and_validation
from dropnet.train.epoch_end import Examples
from dropnet.train.finish import finish
from dropnet.train.loop import fit, new_state
from dropnet.train.losses import make_objective
from dropnet.train.network import DropNet
from dropnet.train.processes import Team
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import Run

_CROPS_FOR_STATISTICS = 256


def choose_crops(recipe: Recipe, sets: Sequence[DataSet]) -> tuple[LabelledCrops, LabelledCrops]:
    """The training and the validation crops."""
    training, validation = training_and_validation(sets, recipe.validation_share, recipe.seed)
    if not recipe.attributes:
        return training, validation
    labelled = training.spelled_as(recipe.attributes).vocabulary.attributes
    for name in recipe.attributes:
        if name not in labelled:
            raise unknown_name("labelled attribute", name, labelled)
    return training.only(recipe.attributes), validation.only(recipe.attributes)


def train(
    recipe: Recipe,
    training: LabelledCrops,
    validation: LabelledCrops,
    folder: Path,
    team: Team,
    progress: Progress,
) -> Run:
    """Starts the run, or goes on with it if the folder holds one with this recipe and data.

    The team's other processes must be in `assist`.
    """
    run_folder.check_usable(folder)
    _check_data(training, validation, min(recipe.batch_size, len(training)) // team.size)
    run = _plan(_completed(recipe, len(training)), training, validation)
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / run_folder.LOCK_FILE, folder):
        checkpoint = folder / run_folder.CHECKPOINT_FILE
        if (folder / run_folder.RUN_FILE).exists():
            earlier = run_folder.read_run(folder)
            if earlier.outcome or checkpoint.exists():
                _check_same(folder, earlier, run)
            if earlier.outcome:
                progress.console.print(f"{folder} is already trained.")
                team.wait_for_all()
                return earlier
        network = _new_network(run, resuming=checkpoint.exists())
        run_folder.write_run(folder, run)
        seen, held_out = _examples(run, training, validation, folder, progress)
        team.wait_for_all()
        state = _starting_state(run, network, seen, held_out, checkpoint, team)
        progress.console.print(_starting_line(run, state))
        fit(state, run.recipe, seen, held_out, checkpoint, progress)
        run = finish(run, state, (training, validation), (seen, held_out), folder, progress)
        del seen, held_out  # Windows cannot delete a mapped file.
        cache.remove_cache(folder)
        checkpoint.unlink(missing_ok=True)
    return run


def assist(training: LabelledCrops, validation: LabelledCrops, folder: Path, team: Team) -> None:
    """Trains beside the leader, on the run and the decoded crops that it has written."""
    team.wait_for_all()
    run, quiet = run_folder.read_run(folder), Progress(disable=True)
    if not run.outcome:
        checkpoint = folder / run_folder.CHECKPOINT_FILE
        seen, held_out = _examples(run, training, validation, folder, quiet)
        network = _new_network(run, resuming=True)  # It gets the leader's weights.
        state = _starting_state(run, network, seen, held_out, checkpoint, team)
        fit(state, run.recipe, seen, held_out, checkpoint, quiet)


def _check_data(training: LabelledCrops, validation: LabelledCrops, batch_share: int) -> None:
    if len(training) < 2 or not validation:
        raise DropnetError("There are too few crops to train and to validate on. Label more.")
    if batch_share < 2:
        raise DropnetError("Each process needs two crops of a batch. Raise the batch_size.")
    if not ((training.labels == 1).any(axis=0) & (training.labels == 0).any(axis=0)).any():
        raise DropnetError("No attribute has both positive and negative training labels.")


def _completed(recipe: Recipe, crops: int) -> Recipe:
    if recipe.start_from:
        spec = ModelFolder.open(recipe.start_from).spec
        if recipe.input_size not in (None, spec.input_size):
            raise DropnetError("A fine-tuned model keeps its size, so leave out input_size.")
        recipe = replace(recipe, backbone=spec.provenance.backbone, input_size=spec.input_size)
    return recipe.sized_for(crops)


def _plan(recipe: Recipe, training: LabelledCrops, validation: LabelledCrops) -> Run:
    # File names only, so that a run survives a move of its data.
    digest = hashlib.sha256()
    for part in (training, validation):
        digest.update(b"\0".join(os.fsencode(path.name) for path in part.paths))
        digest.update(part.labels.tobytes())
    provenance = Provenance(
        data=training.sources,
        training_crops=len(training),
        validation_crops=len(validation),
        backbone=recipe.backbone,
        pretrained=recipe.pretrained,
        loss=recipe.loss.name,
        epochs=recipe.epochs,
        dropnet_version=__version__,
    )
    if recipe.start_from:
        provenance = fine_tuning.inherited(provenance, ModelFolder.open(recipe.start_from))
    size = recipe.input_size or cache.usual_input_size(training.paths)
    version, names, sources = run_folder.FORMAT_VERSION, training.vocabulary, training.sources
    return Run(version, recipe, names, size, provenance, digest.hexdigest(), label_sources=sources)


def _check_same(folder: Path, earlier: Run, run: Run) -> None:
    differences = [
        name
        for name in Recipe.__struct_fields__
        if getattr(earlier.recipe, name) != getattr(run.recipe, name)
    ]
    if (earlier.data_sha256, earlier.vocabulary) != (run.data_sha256, run.vocabulary):
        differences.append("data")
    if differences:
        raise DropnetError(
            f"{folder} holds a run that differs in: {', '.join(differences)}. "
            "Repeat its command to resume it, or choose another --out."
        )


def _new_network(run: Run, *, resuming: bool) -> DropNet:
    recipe = run.recipe
    torch.manual_seed(recipe.seed)
    pretrained = recipe.pretrained and not (resuming or recipe.start_from)
    network = DropNet(recipe, len(run.vocabulary.attributes), pretrained=pretrained)
    network.check_input(run.input_size)
    return network


def _examples(
    run: Run, training: LabelledCrops, validation: LabelledCrops, folder: Path, progress: Progress
) -> tuple[Examples, Examples]:
    crops = cache.cached_crops(training.paths + validation.paths, run.input_size, folder, progress)
    return (
        Examples(crops[: len(training)], training.labels, training.people()),
        Examples(crops[len(training) :], validation.labels, validation.people()),
    )


def _starting_state(
    run: Run, network: DropNet, seen: Examples, held_out: Examples, checkpoint: Path, team: Team
) -> TrainingState:
    recipe, attributes, resuming = run.recipe, run.vocabulary.attributes, checkpoint.exists()
    objective = make_objective(recipe, attributes, positive_rates(seen.labels))
    network.start_at(objective.priors.logit())
    if recipe.start_from and team.leads and not resuming:
        sample = seen.sample(_CROPS_FOR_STATISTICS).crops
        fine_tuning.load_model(network, ModelFolder.open(recipe.start_from), attributes, sample)
    network.shift_outputs(objective.starting_outputs() - objective.priors.logit())
    tallies = Tallies(torch.from_numpy(seen.labels), np.max(held_out.people).item() + 1)
    state = new_state(network, objective, tallies, recipe, team)
    if resuming:
        state.restore(checkpoint)
    return state


def _starting_line(run: Run, state: TrainingState) -> str:
    start = f"Resuming at step {state.step:,}" if state.step else f"Training {run.recipe.backbone}"
    where = "CUDA, with mixed precision" if state.team.device.type == "cuda" else "the CPU"
    processes = f", in {state.team.size} processes" if state.team.size > 1 else ""
    return f"{start} on {where}{processes}."
