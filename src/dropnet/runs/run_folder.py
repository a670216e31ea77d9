"""A run folder: what training leaves, and export reads."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np
from msgspec import Struct

from dropnet.arrays import Crops, Decisions, Floats, Indices, InputSize, Labels, Scores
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
SCORED_LABELS_FILE = "evidence.npz"
FINGERPRINTS_FILE = "fingerprints.npy"  # of the labelled training crops
TEACHER_FOLDER = "teacher"
SCRATCH_FOLDER = "scratch"  # What can be made again. It is deleted when the run ends.
LOCK_FILE = ".lock"
_TEXTS = ("paths", "identities")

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
    images_sha256: str = ""  # of the content of all images
    # The starting model's attributes that the data does not label, with their marks.
    inherited: dict[str, tuple[Mark, ...]] = {}
    exchanged_rows: tuple[int, ...] = ()  # between training and validation: see `rows_to_exchange`
    data_paths: tuple[str, ...] = ()  # where the audit finds what training left unused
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


@dataclass(frozen=True)
class ScoredLabels:
    """What a run learned about its labels, for the audit and the report.

    There is a row for each labelled crop, and a column for each attribute.
    """

    paths: list[Path]  # absolute
    identities: list[str]  # "" where the person is not known
    held_out: Decisions  # [N], true for a validation crop
    labels: Labels  # [N, A], as they were given
    scores: Scores  # [N, A], the probability of the attribute, from the crop alone
    doubts: Floats  # [N, A], the probability that the label is wrong. NaN if it is unknown
    times_dropped: Indices  # [N, A], how often the loss dropped or corrected the label


def read_run(folder: Path) -> Run:
    if not (folder / RUN_FILE).is_file():
        raise DropnetError(
            f"{folder} is not a run folder: it has no {RUN_FILE}. Give the --out of dropnet train."
        )
    with _unless_damaged(folder / RUN_FILE) as path:
        stored = read_document(path, dict[str, Any], FORMAT_VERSION)
        return msgspec.convert(migrated_run(stored), Run)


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
    with _unless_damaged(folder / SAMPLES_FILE) as path, np.load(path) as arrays:
        return Samples(**arrays)


def write_samples(folder: Path, samples: Samples) -> None:
    with atomic_write(folder / SAMPLES_FILE) as file:
        np.savez(file, **vars(samples))


def read_scored_labels(folder: Path, run: Run) -> ScoredLabels:
    """Returns the columns of `run.labelled`."""
    if not (folder / SCORED_LABELS_FILE).is_file():
        raise DropnetError(f"{folder} has no {SCORED_LABELS_FILE}. Train again, into a new folder.")
    columns = [run.vocabulary.attributes.index(name) for name in run.labelled]
    with _unless_damaged(folder / SCORED_LABELS_FILE) as path, np.load(path) as stored:
        arrays = {name: a[:, columns] if a.ndim == 2 else a for name, a in stored.items()}
        paths, identities = (os.fsdecode(arrays.pop(n).tobytes()).split("\0") for n in _TEXTS)
        return ScoredLabels([*map(Path, paths)], identities, **arrays)


def write_scored_labels(folder: Path, scored: ScoredLabels) -> None:
    arrays = dict(vars(scored))
    for name in _TEXTS:  # Joined, since an array of strings pads each to the longest.
        arrays[name] = np.frombuffer(b"\0".join(map(os.fsencode, arrays[name])), np.uint8)
    with atomic_write(folder / SCORED_LABELS_FILE) as file:
        np.savez(file, **arrays)


def read_fingerprints(folder: Path) -> Fingerprints:
    """Returns those of the crops that trained the run. It may list none."""
    with _unless_damaged(folder / FINGERPRINTS_FILE) as path:
        return np.load(path) if path.exists() else np.zeros(0, np.uint32)


def write_fingerprints(folder: Path, seen: Fingerprints) -> None:
    content = io.BytesIO()
    np.save(content, seen)
    write_atomically(folder / FINGERPRINTS_FILE, content.getvalue())


@contextmanager
def _unless_damaged(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise DropnetError(f"{path} is damaged: {error}. Restore it from a copy.") from error
