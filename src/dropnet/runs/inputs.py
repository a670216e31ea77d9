"""The files that a run trains and validates on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dropnet.data import DataSet, LabelledCrops
from dropnet.data.fingerprints import Fingerprints, fingerprints
from dropnet.data.split import training_and_validation
from dropnet.errors import DropnetError, unknown_name
from dropnet.images.walk import ImageWalk
from dropnet.model.spec import CROP_ATTRIBUTE, Subject
from dropnet.model_folder import ModelFolder
from dropnet.runs.run_folder import read_fingerprints
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.train.recipe import Recipe

MAX_NEGATIVES_OF_A_FOLDER = 8_000

Folders = tuple[tuple[Path, ...], ...]  # the pictures of each folder


@dataclass(frozen=True)
class Inputs:
    training: LabelledCrops
    validation: LabelledCrops
    fingerprints: Fingerprints  # of the training crops, and then of the validation crops
    unlabelled: Folders = ()  # crops for the teacher to label
    negatives: Folders = ()  # pictures that are no crop
    subject: Subject | None = None  # if the sets' readers agree on one

    def labelled(self) -> "Inputs":
        """Returns what a recipe's teacher trains on."""
        return Inputs(self.training, self.validation, self.fingerprints)

    def without_negatives(self) -> "Inputs":
        return replace(self, negatives=())


def choose_inputs(
    recipe: Recipe,
    sets: Sequence[DataSet],
    unlabelled: Sequence[Path] = (),
    negatives: Sequence[Path] = (),
) -> Inputs:
    """Splits the labelled sets, and finds the pictures in the other folders."""
    parts = training_and_validation(sets, recipe.validation_share, recipe.seed)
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
    subject = subjects.pop() if len(subjects) == 1 else None
    hashes = fingerprints(training.paths + validation.paths)
    inputs = Inputs(training, validation, hashes, subject=subject)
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


def learned_before(recipe: Recipe) -> Fingerprints:
    """Returns those of the crops that trained the recipe's starting model or its teacher."""
    seen = learned_before(recipe.teacher) if recipe.teacher else np.zeros(0, np.uint32)
    if recipe.start_from:
        seen = np.union1d(seen, SeenCrops.of(ModelFolder.open(recipe.start_from)).all())
    if recipe.teacher_run:
        seen = np.union1d(seen, read_fingerprints(Path(recipe.teacher_run)))
    return seen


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
