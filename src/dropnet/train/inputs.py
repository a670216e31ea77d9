"""The files that a run trains and validates on, and their decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Crops, Indices, InputSize
from dropnet.data import DataSet, LabelledCrops, cache
from dropnet.data.split import training_and_validation
from dropnet.errors import DropnetError, unknown_name
from dropnet.images.walk import ImageWalk
from dropnet.model.spec import CROP_ATTRIBUTE, Subject
from dropnet.train.distributed import ProcessGroup
from dropnet.train.negatives import synthetic_negatives
from dropnet.train.pictures import CropStore, Pictures, Sampler, sampling_weights
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import SCRATCH_FOLDER, Run
from dropnet.train.terms import Labelled, logit_adjustments
from dropnet.train.validation import Validation

MAX_NEGATIVES_OF_A_FOLDER = 8_000
_NEGATIVES_PER_HELD_OUT = 10

Folders = tuple[tuple[Path, ...], ...]  # the pictures of each folder


@dataclass(frozen=True)
class Inputs:
    training: LabelledCrops
    validation: LabelledCrops
    unlabelled: Folders = ()  # crops for the teacher to label
    negatives: Folders = ()  # pictures that are no crop
    subject: Subject | None = None  # if the sets' readers agree on one


def choose_inputs(
    recipe: Recipe,
    sets: Sequence[DataSet],
    unlabelled: Sequence[Path] = (),
    negatives: Sequence[Path] = (),
) -> Inputs:
    """Splits the labelled sets, and finds the pictures in the other folders."""
    parts = training_and_validation(sets, recipe.validation_fraction, recipe.seed)
    training, validation = (_with_origins(part, sets) for part in parts)
    labelled = training.spelled_as(recipe.attributes).vocabulary.attributes
    if CROP_ATTRIBUTE in (recipe.attributes or labelled):
        raise DropnetError(f"The name {CROP_ATTRIBUTE} is taken: --others trains that output.")
    for name in recipe.attributes:
        if name not in labelled:
            raise unknown_name("labelled attribute", name, labelled)
    if recipe.attributes:
        training, validation = training.only(recipe.attributes), validation.only(recipe.attributes)
    subjects = {data.subject for data in sets if data.subject}
    inputs = Inputs(training, validation, subject=subjects.pop() if len(subjects) == 1 else None)
    if not unlabelled and not negatives:
        return inputs

    # A labelled file is never unlabelled too, or the student would train on its validation crops.
    crops = {path.resolve() for path in training.paths + validation.paths}
    more_crops = tuple(_new_among(_images(folder), crops) for folder in unlabelled)
    others = [_evenly(_images(folder), MAX_NEGATIVES_OF_A_FOLDER) for folder in negatives]
    if crop := next((path for path in flat(others) if path.resolve() in crops), None):
        raise DropnetError(
            f"{crop} is given as a crop, and also under --others. Keep the pictures that are "
            "no crop in a folder of their own."
        )
    distinct = tuple(_new_among(paths, crops) for paths in others)
    return replace(inputs, unlabelled=more_crops, negatives=distinct)


def decode(
    run: Run, inputs: Inputs, size: InputSize, folder: Path, group: ProcessGroup, progress: Progress
) -> tuple[Pictures, Labelled, Validation]:
    """Decodes the training pictures at `size`, and the validation ones at the network's size."""
    recipe, training, scratch = run.recipe, inputs.training, folder / SCRATCH_FOLDER
    all_negatives = inputs.negatives if CROP_ATTRIBUTE in run.vocabulary.attributes else ()
    held_out = flat(all_negatives)[1::_NEGATIVES_PER_HELD_OUT]
    apart = set(held_out)
    negatives = [[path for path in paths if path not in apart] for paths in all_negatives]

    def cached(paths: list[Path], at_size: InputSize, name: str) -> Crops:
        (scratch / name).mkdir(parents=True, exist_ok=True)
        return cache.cached_crops(
            paths, at_size, scratch / name, progress, trim=recipe.trim_padding
        )

    with group.main_first():
        paths = [*training.paths, *flat(inputs.unlabelled), *flat(negatives)]
        if negatives:
            drawn = synthetic_negatives(
                flat(negatives), training.paths, size, scratch / "synthetic"
            )
            negatives.append(list(drawn))
            paths += negatives[-1]
        crops = cached(paths, size, "training")
        unseen = cached(inputs.validation.paths + held_out, run.input_size, "validation")

    samplers = [
        Sampler(0, sampling_weights(recipe, training.people(), _sets(training)), group.device)
    ]
    for folders in (inputs.unlabelled, negatives):
        sets = np.repeat(np.arange(len(folders)), np.array([*map(len, folders)], np.intp))
        weights = sampling_weights(recipe, np.arange(len(sets)), sets)
        samplers.append(Sampler(sum(map(len, samplers)), weights, group.device))

    parts = training, inputs.validation
    labels = [part.labels_for(run.vocabulary.attributes) for part in parts]
    set_count = 1 + max(_sets(part).max() for part in parts)
    by_set = logit_adjustments(labels[0], _sets(training), set_count, recipe.loss.logit_adjustment)
    seen, validating = (
        Labelled(own, part.people(), by_set[_sets(part)])
        for part, own in zip(parts, labels, strict=True)
    )
    count = len(inputs.validation)
    validation = Validation(unseen[:count], validating, unseen[count:])
    return Pictures(CropStore(crops, group.device), *samplers), seen, validation


def flat(folders: Sequence[Sequence[Path]]) -> list[Path]:
    return [path for paths in folders for path in paths]


def _with_origins(crops: LabelledCrops, sets: Sequence[DataSet]) -> LabelledCrops:
    numbers = {
        path: number
        for number, data in enumerate(sets)
        for part in filter(None, (data.train, data.validation))
        for path in part.paths
    }
    return replace(crops, origins=np.array([numbers[path] for path in crops.paths], np.intp))


def _sets(crops: LabelledCrops) -> Indices:
    return np.zeros(len(crops), np.intp) if crops.origins is None else crops.origins


def _images(folder: Path) -> list[Path]:
    if not (paths := [Path(name) for name in ImageWalk([folder])]):
        raise DropnetError(f"{folder} holds no image.")
    return paths


def _new_among(paths: Sequence[Path], known: set[Path]) -> tuple[Path, ...]:
    """Returns the files that are not yet known, and adds them to `known`."""
    new = {real: path for path in paths if (real := path.resolve()) not in known}
    known.update(new)
    return tuple(new.values())


def _evenly(paths: list[Path], most: int) -> list[Path]:
    count = min(len(paths), most)
    return [paths[step * len(paths) // count] for step in range(count)]
