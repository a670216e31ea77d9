"""Lets a run that began in format 1 or 2 go on. Each step may be repeated after a kill."""

from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from dropnet.data import cache
from dropnet.distillation.teacher import SoftTargets
from dropnet.runs import run_folder
from dropnet.runs.inputs import Inputs
from dropnet.runs.migration import FORMAT_VERSION, with_defaults_of
from dropnet.runs.plan import THRESHOLD_LIMITS, plan
from dropnet.runs.run_folder import CHECKPOINT_FILE, RUN_FILE, TEACHER_FOLDER, Run
from dropnet.scoring.calibration import logit, positive_rates
from dropnet.train.checkpoint import Saved
from dropnet.train.recipe import Recipe
from dropnet.train.views import plain_views

# The first prefix that fits a key of a checkpoint renames it.
_FORMAT_1_PREFIXES = {
    "learner.guess.": "loss.distillation.projection.",
    "learner.learner.importance.": "loss.labels.criterion.importance.",
    "learner.learner.": None,  # These repeat learner.network.
    "learner.importance.": "loss.labels.criterion.importance.",
    "learner.network.": "network.",
    "learner.": "network.",
    "average.": "ema.",
    "kept.": "kept.",
    "objective.": "loss.labels.criterion.",
    "tallies.testimony": "loss.labels.log_ratios",
    "tallies.lowest_losses": "lowest_losses",
    "tallies.kept_epoch": "kept_epoch",
    "tallies.": "loss.labels.",
}
_FORMAT_2_KEYS = {
    f"loss.labels.{name}": f"loss.labels.statistics.{name}"
    for name in ("log_odds", "best_log_odds", "times_dropped", "epoch_loss", "epoch_counts")
}


def plan_like(earlier: Run, recipe: Recipe, inputs: Inputs) -> Run:
    """Plans a run as the format of `earlier` did, so that the two compare."""
    if earlier.first_format == FORMAT_VERSION:
        return plan(recipe, inputs)
    given = with_defaults_of(earlier.first_format, recipe, earlier.input_size)
    if earlier.first_format == 2:  # It took no rules for thresholds from a starting model.
        run, keys = plan(given, inputs), ("equal_error_rate", "gates", *THRESHOLD_LIMITS)
        rules = {key: getattr(given, key) for key in keys}
        return replace(run, recipe=replace(run.recipe, **rules))
    # Format 1 took only its weights from a starting model, and did not hash the images.
    backbone = earlier.recipe.backbone if given.start_from else given.backbone
    run = plan(replace(given, start_from="", backbone=backbone), inputs)
    return replace(run, recipe=replace(run.recipe, start_from=given.start_from), images_sha256="")


def migrated_checkpoint(saved: Saved) -> Saved:
    """A checkpoint has no version, so its keys tell its format."""
    saved = saved if "modules" in saved else _from_format_1(saved)
    modules = {_FORMAT_2_KEYS.get(key, key): tensor for key, tensor in saved["modules"].items()}
    return saved | {"modules": modules}


def _from_format_1(old: Saved) -> Saved:
    modules = {}
    for part in ("learner", "average", "kept", "objective", "tallies"):
        for name, tensor in old[part].items():
            key = f"{part}.{name}"
            prefix = next(prefix for prefix in _FORMAT_1_PREFIXES if key.startswith(prefix))
            if new_prefix := _FORMAT_1_PREFIXES[prefix]:
                modules[new_prefix + key.removeprefix(prefix)] = tensor
    # Format 1 did not store the best epoch, and the kept one is the nearest to it.
    modules |= {f"best.{name}": tensor for name, tensor in old["kept"].items()}
    modules["loss.labels.best_log_odds"] = modules["loss.labels.log_odds"]
    modules["best_epoch"] = modules["last_good_epoch"] = modules["kept_epoch"]
    return old | {"modules": modules, "optimiser": old["optimiser"]["state"]}


def migrate_unfinished(folder: Path, run: Run, inputs: Inputs) -> None:
    """Takes over format 1's teacher: a finished one's outputs, or a killed one's checkpoint.

    Of several, any may be another teacher's, so it is then trained again.
    """
    if run.first_format > 1:
        return
    cache.remove_cache(folder)  # It lay outside scratch/.
    outputs = [*folder.glob(f"{TEACHER_FOLDER}/*.npz")]
    killed = [file.parent for file in folder.glob(f"{TEACHER_FOLDER}/*/{CHECKPOINT_FILE}")]
    if len(outputs) == 1:
        with np.load(outputs[0]) as arrays:  # for each crop as it is
            logits, features = (torch.from_numpy(arrays[key]) for key in ("leanings", "features"))
        rows, columns = map(torch.arange, logits.shape)
        centres = logit(positive_rates(inputs.training.labels_for(run.vocabulary.attributes)))
        targets = plain_views(rows), columns, torch.from_numpy(centres).float(), logits, features
        SoftTargets(*targets).save(run_folder.targets_file(folder, "distillation"))
    elif run.recipe.teacher and len(killed) == 1 and not (killed[0] / RUN_FILE).exists():
        teacher = plan(run.recipe.teacher, inputs.labelled())
        run_folder.write_run(killed[0], replace(teacher, first_format=1, images_sha256=""))
