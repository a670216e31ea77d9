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
from dropnet.arrays import Indices
from dropnet.calibration import fit_calibration, fit_thresholds, logit, positive_rates
from dropnet.errors import DropnetError
from dropnet.evaluation import evaluate
from dropnet.files import exclusive
from dropnet.metrics import METRIC_TITLES, percent_text
from dropnet.spec import Provenance
from dropnet.thresholds import rules_by_set
from dropnet.train import cache, run_folder
from dropnet.train.checkpoint import TrainingState, write_weights
from dropnet.train.datasets import LabelledCrops, read_data_set
from dropnet.train.datasets.split import training_and_validation
from dropnet.train.loop import Examples, fit, new_state, predict_logits
from dropnet.train.network import DropNet
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import Outcome, Run, Samples

_TRAINING_SAMPLES = 1024
_VALIDATION_SAMPLES = 4096


def train(recipe: Recipe, data: Sequence[Path], folder: Path, progress: Progress) -> Run:
    """Starts the run, or goes on with it if the folder holds one with this recipe and data."""
    run_folder.check_usable(folder)
    sets = [read_data_set(path) for path in data]
    training, validation = training_and_validation(sets, recipe.validation_share, recipe.seed)
    _check_data(training, validation, progress)
    recipe = recipe.sized_for(len(training))
    run = _plan(recipe, training, validation)
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / run_folder.LOCK_FILE, folder):
        checkpoint = folder / run_folder.CHECKPOINT_FILE
        if (folder / run_folder.RUN_FILE).exists():
            earlier = run_folder.read_run(folder)
            if earlier.outcome or checkpoint.exists():
                _check_same(folder, earlier, run)
            if earlier.outcome:
                progress.console.print(f"{folder} is already trained.")
                return earlier
        state = _starting_state(recipe, training, checkpoint, progress)
        state.network.check_input(run.input_size)
        run_folder.write_run(folder, run)
        crops = cache.cached_crops(
            training.paths + validation.paths, run.input_size, folder, progress
        )
        seen = Examples(crops[: len(training)], training.labels)
        held_out = Examples(crops[len(training) :], validation.labels)
        fit(state, recipe, seen, held_out, checkpoint, progress)

        write_weights(folder, state.network)
        run_folder.write_samples(folder, _samples(seen, held_out))
        run = replace(run, outcome=_outcome(state, training, validation, held_out, progress))
        run_folder.write_run(folder, run)
        del crops, seen, held_out  # Windows cannot delete a mapped file.
        cache.remove_cache(folder)
        checkpoint.unlink(missing_ok=True)
    return run


def _check_data(training: LabelledCrops, validation: LabelledCrops, progress: Progress) -> None:
    cache.check_images_exist(training.paths + validation.paths)
    if len(training) < 2:
        raise DropnetError("There are fewer than two training crops. Label more.")
    attributes = training.vocabulary.attributes
    progress.console.print(
        f"{len(attributes)} attributes, {len(training):,} training crops, "
        f"{len(validation):,} validation crops."
    )
    for part, crops, effect in (
        ("training", training, "cannot be learned"),
        ("validation", validation, "get shared thresholds and are left out of the means"),
    ):
        two_sided = (crops.labels == 1).any(axis=0) & (crops.labels == 0).any(axis=0)
        if lacking := [name for name, ok in zip(attributes, two_sided, strict=True) if not ok]:
            progress.console.print(
                f"These lack positive or negative {part} labels, so they {effect}: "
                + ", ".join(lacking)
            )
        if part == "training" and not two_sided.any():
            raise DropnetError("No attribute has both positive and negative training labels.")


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
    size = recipe.input_size or cache.usual_input_size(training.paths)
    version = run_folder.FORMAT_VERSION
    return Run(version, recipe, training.vocabulary, size, provenance, digest.hexdigest())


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


def _starting_state(
    recipe: Recipe, training: LabelledCrops, checkpoint: Path, progress: Progress
) -> TrainingState:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    resuming = checkpoint.exists()
    torch.manual_seed(recipe.seed)
    attributes = len(training.vocabulary.attributes)
    network = DropNet(recipe, attributes, pretrained=recipe.pretrained and not resuming)
    network.start_at(torch.from_numpy(logit(positive_rates(training.labels))))
    state = new_state(network, recipe, device)
    if resuming:
        state.restore(checkpoint)
    where = "CUDA, with mixed precision" if device.type == "cuda" else "the CPU"
    start = f"Resuming at step {state.step:,}" if resuming else f"Training {recipe.backbone}"
    progress.console.print(f"{start} on {where}.")
    return state


def _samples(training: Examples, validation: Examples) -> Samples:
    def pick(examples: Examples, count: int) -> Indices:
        return np.random.default_rng(0).permutation(len(examples.crops))[:count]

    rows = pick(validation, _VALIDATION_SAMPLES)
    seen = training.crops[pick(training, _TRAINING_SAMPLES)]
    return Samples(seen, validation.crops[rows], validation.labels[rows])


def _outcome(
    state: TrainingState,
    training: LabelledCrops,
    validation: LabelledCrops,
    held_out: Examples,
    progress: Progress,
) -> Outcome:
    logits, people = predict_logits(state.network, held_out.crops), validation.people()
    calibration = fit_calibration(logits, validation.labels, people)
    priors = positive_rates(training.labels)
    scores = calibration.scores(logits)
    fitted = fit_thresholds(scores, validation.labels, people, priors)
    names = training.vocabulary.attributes
    thresholds = {key: dict(zip(names, values, strict=True)) for key, values in fitted.items()}
    means = evaluate(scores, validation.labels, rules_by_set(training.vocabulary, thresholds)).means
    figures = (f"{title} {percent_text(means[key][key])}" for key, title in METRIC_TITLES.items())
    progress.console.print(f"On the validation crops: {', '.join(figures)}.")
    return Outcome(tuple(state.history), calibration, thresholds)
