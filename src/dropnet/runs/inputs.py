"""The files that a run trains and validates on, and their decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Crops, Floats, Indices, InputSize
from dropnet.data import DataSet, LabelledCrops, cache
from dropnet.data.fingerprints import Fingerprints, fingerprints
from dropnet.data.split import concatenated, training_and_validation, with_origins
from dropnet.data.unlabelled import (
    Folders,
    find_pictures,
    flat,
    synthetic_negatives,
    without_negatives,
)
from dropnet.errors import DropnetError, unknown_name
from dropnet.label_noise.correction import Labelled
from dropnet.model.spec import CROP_ATTRIBUTE, Subject
from dropnet.model_folder import ModelFolder
from dropnet.runs.run_folder import RUN_FILE, SCRATCH_FOLDER, Run, read_fingerprints, read_run
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.scoring.set_priors import logit_adjustments
from dropnet.train.distributed import ProcessGroup
from dropnet.train.pictures import CropStore, Pictures, Sampler
from dropnet.train.recipe import Recipe

_NEGATIVES_PER_HELD_OUT = 10


@dataclass(frozen=True)
class Inputs:
    training: LabelledCrops
    validation: LabelledCrops
    fingerprints: Fingerprints  # of the training crops, and then of the validation crops
    unlabelled: Folders = ()  # crops for the teacher to label
    negatives: Folders = ()  # pictures that are no crop
    subject: Subject | None = None  # if the sets' readers agree on one
    places: tuple[Path, ...] = ()  # of the sets

    def labelled(self) -> "Inputs":
        """Returns what a recipe's teacher trains on."""
        return replace(self, unlabelled=(), negatives=(), subject=None)

    def exchanging(self, rows: Sequence[int]) -> "Inputs":
        """Moves these rows, counted as in `fingerprints`, between training and validation."""
        crops = concatenated(self.training, self.validation)
        held_out = np.arange(len(crops)) >= len(self.training)
        held_out[list(rows)] ^= True
        sides = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        training, validation = map(crops.take, sides)
        hashes = self.fingerprints[np.concatenate(sides)]
        return replace(self, training=training, validation=validation, fingerprints=hashes)


def choose_inputs(
    recipe: Recipe,
    sets: Sequence[DataSet],
    unlabelled: Sequence[Path] = (),
    negatives: Sequence[Path] = (),
) -> Inputs:
    """Splits the labelled sets, and finds the pictures in the other folders."""
    sets, in_tables = zip(*map(without_negatives, sets), strict=True)
    parts = training_and_validation(sets, recipe.validation_share, recipe.seed)
    training, validation = (with_origins(part, sets) for part in parts)
    labelled = training.spelled_as(recipe.attributes).vocabulary.attributes
    if CROP_ATTRIBUTE in recipe.attributes:
        raise DropnetError(f"The name {CROP_ATTRIBUTE} is reserved. Leave it out of `attributes`.")
    for name in recipe.attributes:
        if name not in labelled:
            raise unknown_name("labelled attribute", name, labelled)
    if recipe.attributes:
        training, validation = training.only(recipe.attributes), validation.only(recipe.attributes)
    subjects = {data.subject for data in sets if data.subject}
    subject = subjects.pop() if len(subjects) == 1 else None
    paths = training.paths + validation.paths
    more_crops, others = find_pictures(unlabelled, negatives, paths)
    others += tuple(tuple(own) for own in in_tables if own)
    places = tuple(data.path for data in sets if data.path)
    return Inputs(training, validation, fingerprints(paths), more_crops, others, subject, places)


def teaching_model(recipe: Recipe) -> ModelFolder | None:
    """Opens `teacher_run` if it names a model, and no run folder."""
    is_model = recipe.teacher_run and not Path(recipe.teacher_run, RUN_FILE).exists()
    return ModelFolder.open(recipe.teacher_run) if is_model else None


def learned_before(recipe: Recipe) -> Fingerprints:
    """Returns those of the crops that trained the recipe's starting model or its teacher."""
    seen = learned_before(recipe.teacher) if recipe.teacher else np.zeros(0, np.uint32)
    if recipe.start_from:
        seen = np.union1d(seen, SeenCrops.of(ModelFolder.open(recipe.start_from)).all())
    if model := teaching_model(recipe):
        seen = np.union1d(seen, SeenCrops.of(model).all())
    elif recipe.teacher_run:
        seen = np.union1d(seen, read_fingerprints(Path(recipe.teacher_run)))
    return seen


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
        if run.learns_is_crop:
            drawn = synthetic_negatives(
                flat(negatives), training.paths, size, scratch / "synthetic"
            )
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
    by_set = logit_adjustments(labels[0], _sets(training), set_count, recipe.loss.set_priors)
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


def _largest_size(recipe: Recipe) -> InputSize:
    """Views are rendered from the larger of two sizes, so that a teacher sees all detail."""
    model, run = teaching_model(recipe), recipe.teacher_run
    teacher = model.spec if model else read_run(Path(run)) if run else recipe.teacher
    sizes = [each.input_size for each in (recipe, teacher) if each and each.input_size]
    return max(sizes, key=lambda size: size.height * size.width)


def _sets(crops: LabelledCrops) -> Indices:
    return np.zeros(len(crops), np.intp) if crops.origins is None else crops.origins
