"""Decodes a run's pictures, and works out how often each is drawn."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Crops, Floats, Indices, InputSize, Labels
from dropnet.data import LabelledCrops, cache
from dropnet.label_noise.correction import Labelled
from dropnet.runs.inputs import Inputs, flat
from dropnet.runs.negatives import synthetic_negatives
from dropnet.runs.run_folder import SCRATCH_FOLDER, Run, read_run
from dropnet.scoring.calibration import logit, positive_rates
from dropnet.train.distributed import ProcessGroup
from dropnet.train.pictures import CropStore, Pictures, Sampler
from dropnet.train.recipe import Recipe

_NEGATIVES_PER_HELD_OUT = 10
_PRIOR_CROPS = 100  # A set of this size has its own priors shrunk halfway toward the overall ones.


@dataclass(frozen=True)
class Decoded:
    pictures: Pictures
    training: Labelled
    validation: Labelled
    validation_crops: Crops
    validation_negatives: Crops  # for the parity checks of `is_crop`


def decode(
    run: Run, inputs: Inputs, folder: Path, group: ProcessGroup, progress: Progress
) -> Decoded:
    recipe, training, scratch = run.recipe, inputs.training, folder / SCRATCH_FOLDER
    all_negatives = inputs.negatives if run.learns_is_crop else ()
    held_out = flat(all_negatives)[1::_NEGATIVES_PER_HELD_OUT]
    apart = set(held_out)
    negatives = [[path for path in paths if path not in apart] for paths in all_negatives]

    def cached(paths: list[Path], size: InputSize, name: str) -> Crops:
        (scratch / name).mkdir(parents=True, exist_ok=True)
        return cache.cached_crops(paths, size, scratch / name, progress, trim=recipe.trim_padding)

    size = _largest_size(recipe)
    with group.main_first():
        if photos := flat(negatives):
            drawn = synthetic_negatives(photos, training.paths, size, scratch / "synthetic")
            negatives.append(list(drawn))
        paths = [*training.paths, *flat(inputs.unlabelled), *flat(negatives)]
        store = CropStore(cached(paths, size, "training"), group.device)
        unseen = cached(inputs.validation.paths + held_out, run.input_size, "validation")

    weights = sampling_weights(recipe, training.people(), _sets(training))
    samplers = [Sampler(0, weights, group.device)]
    for folders in (inputs.unlabelled, negatives):
        sets = np.repeat(np.arange(len(folders)), np.array([*map(len, folders)], np.intp))
        weights = sampling_weights(recipe, np.arange(len(sets)), sets)
        samplers.append(Sampler(sum(map(len, samplers)), weights, group.device))

    parts = training, inputs.validation
    labels = [part.labels_for(run.vocabulary.attributes) for part in parts]
    set_count = 1 + max(_sets(part).max() for part in parts)
    by_set = _logit_adjustments(labels[0], _sets(training), set_count, recipe.loss.set_priors)
    seen, validating = (
        Labelled(own, part.people(), by_set[_sets(part)])
        for part, own in zip(parts, labels, strict=True)
    )
    pictures, count = Pictures(store, run.input_size, *samplers), len(inputs.validation)
    return Decoded(pictures, seen, validating, unseen[:count], unseen[count:])


def sampling_weights(recipe: Recipe, people: Indices, sets: Indices) -> Floats:
    """Weighs crops so that neither a person with many crops nor a large set fills the batches."""
    weights = np.bincount(people)[people] ** -float(recipe.by_person)
    balanced: Floats = weights * np.bincount(sets, weights)[sets] ** -float(recipe.by_set)
    return balanced


def _logit_adjustments(labels: Labels, sets: Indices, count: int, strength: float) -> Floats:
    """Returns [sets, A]: how far each data set's prior log odds lie from the overall ones.

    If one set was filmed in summer and another in winter, the background tells the sleeves. Adding
    these to the logits in training leaves the network only what it can see on the person.
    """
    overall, by_set = positive_rates(labels), []
    for own in (labels[sets == number] for number in range(count)):
        positives = np.nansum(own, axis=0) + _PRIOR_CROPS * overall
        by_set.append(logit(positives / ((~np.isnan(own)).sum(axis=0) + _PRIOR_CROPS)))
    return np.asarray(strength * (np.array(by_set) - logit(overall)), np.float32)


def _largest_size(recipe: Recipe) -> InputSize:
    """Views are rendered from the larger of two sizes, so that a teacher sees all detail."""
    teacher = read_run(Path(recipe.teacher_run)).recipe if recipe.teacher_run else recipe.teacher
    sizes = [each.input_size for each in (recipe, teacher) if each and each.input_size]
    return max(sizes, key=lambda size: size.height * size.width)


def _sets(crops: LabelledCrops) -> Indices:
    return np.zeros(len(crops), np.intp) if crops.origins is None else crops.origins
