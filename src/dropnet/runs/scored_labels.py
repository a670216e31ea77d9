"""What a run learned about each of its labels. The audit and the run report read it."""

import os
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from dropnet.arrays import Decisions, Floats, Indices, Labels, Scores
from dropnet.errors import DropnetError
from dropnet.files import atomic_write
from dropnet.runs.run_folder import Run

SCORED_LABELS_FILE = "evidence.npz"


@dataclass(frozen=True)
class ScoredLabels:
    """A row for each labelled crop, and a column for each attribute."""

    paths: list[Path]  # absolute
    identities: list[str]  # "" where the person is not known
    held_out: Decisions  # [N], true for a validation crop
    labels: Labels  # [N, A], as they were given
    scores: Scores  # [N, A], the probability of the attribute, from the crop alone
    doubts: Floats  # [N, A], the probability that the label is wrong. NaN if it is unknown
    times_dropped: Indices  # [N, A], how often the loss dropped or corrected the label

    @property
    def suspects(self) -> Decisions:
        """The labels that are more likely wrong than right."""
        return self.doubts > 0.5

    @property
    def disputed(self) -> Decisions:
        """The suspects, and the other labels that the network contradicts: all worth a look."""
        contradicted: Decisions = np.abs(self.scores - self.labels) > 0.5
        return self.suspects | contradicted


def write_scored_labels(folder: Path, scored: ScoredLabels) -> None:
    # Joined, since an array of strings pads each to the longest.
    texts = {
        name: np.frombuffer(b"\0".join(map(os.fsencode, getattr(scored, name))), np.uint8)
        for name in ("paths", "identities")
    }
    with atomic_write(folder / SCORED_LABELS_FILE) as file:
        np.savez(file, **{**vars(scored), **texts})


def read_scored_labels(folder: Path, run: Run) -> ScoredLabels:
    """Returns the columns of `run.labelled`."""
    path = folder / SCORED_LABELS_FILE
    if not path.is_file():
        raise DropnetError(f"{folder} has no {SCORED_LABELS_FILE}. Train again, into a new folder.")
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
        paths, identities = (
            os.fsdecode(arrays.pop(name).tobytes()).split("\0") for name in ("paths", "identities")
        )
        columns = [run.vocabulary.attributes.index(name) for name in run.labelled]
        arrays = {name: a[:, columns] if a.ndim == 2 else a for name, a in arrays.items()}
        return ScoredLabels([Path(name) for name in paths], identities, **arrays)
    except (BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise DropnetError(f"{path} is damaged: {error}.") from error
