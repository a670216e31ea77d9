"""A run folder: what training leaves, and export reads."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np
from msgspec import Struct

from dropnet.arrays import Crops, Indices, InputSize, Labels
from dropnet.data.fingerprints import Fingerprints
from dropnet.errors import DropnetError
from dropnet.files import PARTIAL_SUFFIX, atomic_write, write_atomically
from dropnet.model.spec import (
    CROP_ATTRIBUTE,
    DataSource,
    Mark,
    Provenance,
    Vocabulary,
    document_bytes,
    read_document,
)
from dropnet.runs.migration import FORMAT_VERSION, migrated_run
from dropnet.scoring.calibration import Calibration
from dropnet.train.history import Epoch
from dropnet.train.recipe import Recipe

RUN_FILE = "run.json"
CHECKPOINT_FILE = "checkpoint.pt"
WEIGHTS_FILE = "weights.safetensors"
SAMPLES_FILE = "samples.npz"
FINGERPRINTS_FILE = "fingerprints.npy"  # of the labelled training crops
TEACHER_FOLDER = "teacher"
SCRATCH_FOLDER = "scratch"  # What can be made again. It is deleted when the run ends.
LOCK_FILE = ".lock"

Thresholds = dict[str, dict[str, float]]  # by threshold set, and then by attribute


class Outcome(Struct, frozen=True):
    history: tuple[Epoch, ...]
    calibration: Calibration
    thresholds: Thresholds
    kept_epoch: int | None = None  # whose weights the run holds, from 1. None: the last
    overfitted_after: int | None = None  # The epoch after which validation got clearly worse.


class Run(Struct, frozen=True):
    format_version: int
    recipe: Recipe
    vocabulary: Vocabulary
    input_size: InputSize
    provenance: Provenance
    data_sha256: str
    outcome: Outcome | None = None  # None until training has ended
    label_sources: tuple[DataSource, ...] = ()  # The provenance's data also has a starting model's.
    others_sha256: str = ""  # of the names of the negative pictures, if it had any
    images_sha256: str = ""  # of the content of all images
    # The starting model's attributes that the data does not label, with their marks.
    inherited: dict[str, tuple[Mark, ...]] = {}
    first_format: int = FORMAT_VERSION  # The run keeps the defaults of the format that it began in.

    @property
    def labelled(self) -> tuple[str, ...]:
        """The attributes that the data labels."""
        others = {*self.inherited, CROP_ATTRIBUTE}
        return tuple(name for name in self.vocabulary.attributes if name not in others)

    @property
    def learns_is_crop(self) -> bool:
        return CROP_ATTRIBUTE in self.vocabulary.attributes and CROP_ATTRIBUTE not in self.inherited


@dataclass(frozen=True)
class Samples:
    """Real crops that travel with the run, so that export needs no data set."""

    training_crops: Crops
    validation_crops: Crops
    validation_labels: Labels
    validation_people: Indices | None = None  # None: each crop is a person of its own


def read_run(folder: Path) -> Run:
    if not (folder / RUN_FILE).is_file():
        raise DropnetError(
            f"{folder} is not a run folder: it has no {RUN_FILE}. Give the --out of dropnet train."
        )
    stored = read_document(folder / RUN_FILE, dict[str, Any], FORMAT_VERSION)
    try:
        return msgspec.convert(migrated_run(stored), Run)
    except msgspec.ValidationError as error:
        raise DropnetError(
            f"{folder / RUN_FILE} is damaged: {error}. Restore it from a copy."
        ) from error


def read_finished_run(folder: Path) -> Run:
    run = read_run(folder)
    if not run.outcome:
        raise DropnetError(f"{folder} is not trained yet. Repeat its train command to go on.")
    return run


def write_run(folder: Path, run: Run) -> None:
    write_atomically(folder / RUN_FILE, document_bytes(run))


def targets_file(folder: Path, term: str) -> Path:
    """Returns where a teacher's outputs for this term of the loss are kept."""
    return folder / SCRATCH_FOLDER / f"{term}.pt"


def check_usable(folder: Path) -> None:
    """Training writes only into a new folder, an empty one, or a run folder."""
    if not folder.exists() or (folder / RUN_FILE).is_file():
        return
    leftovers = {LOCK_FILE, TEACHER_FOLDER, RUN_FILE + PARTIAL_SUFFIX}
    if not folder.is_dir() or any(path.name not in leftovers for path in folder.iterdir()):
        raise DropnetError(f"{folder} exists and is not a run folder. Choose another --out.")


def read_samples(folder: Path) -> Samples:
    try:
        with np.load(folder / SAMPLES_FILE) as arrays:
            return Samples(**arrays)
    except (BadZipFile, EOFError, TypeError, ValueError) as error:
        raise DropnetError(f"{folder / SAMPLES_FILE} is damaged: {error}.") from error


def write_samples(folder: Path, samples: Samples) -> None:
    with atomic_write(folder / SAMPLES_FILE) as file:
        np.savez(file, **vars(samples))


def read_fingerprints(folder: Path) -> Fingerprints:
    """Returns those of the crops that trained the run. It may list none."""
    if not (path := folder / FINGERPRINTS_FILE).exists():
        return np.zeros(0, np.uint32)
    try:
        stored: Fingerprints = np.load(path)
    except (EOFError, ValueError) as error:
        raise DropnetError(f"{path} is damaged: {error}.") from error
    return stored


def write_fingerprints(folder: Path, seen: Fingerprints) -> None:
    content = io.BytesIO()
    np.save(content, seen)
    write_atomically(folder / FINGERPRINTS_FILE, content.getvalue())
