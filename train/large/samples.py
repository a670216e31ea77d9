"""Chooses the pictures that fit the head. The tower is slow, so it sees only some."""

import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropnet.arrays import Indices, Labels
from dropnet.data import read_data_set
from dropnet.images.walk import ImageWalk
from dropnet.model.spec import DataSource, Vocabulary

# For each label table or folder, how many pictures train and how many validate.
TABLES = {
    "market1501": (1200, 900),
    "peta-train": (1800, 900),
    "pa100k": (900, 200),
    "ccp": (1400, 250),
    "photos": (1000, 200),
    "cut": (1300, 250),
    "helmets": (1400, 200),
}
FOLDERS = {
    "people": (1200, 250),
    "scenes": (900, 150),
    "false-boxes": (700, 80),
    "flickr": (500, 60),
    "pets": (300, 40),
    "things": (300, 40),
    "animals": (300, 0),
}


class Sample(NamedTuple):
    paths: list[Path]
    labels: Labels  # The last column is `is_crop`.
    people: Indices
    sets: Indices


def sample(prepared: Path, vocabulary: Vocabulary, *, validation: bool) -> Sample:
    parts = []
    for name, counts in TABLES.items():
        data = read_data_set(prepared / f"{name}.csv")
        crops = data.validation if validation else data.train
        labels = crops.labels_in(vocabulary)
        labels[:, -1] = 1
        parts.append(_spread(crops.paths, labels, crops.people(), counts[validation]))
    for name, counts in FOLDERS.items():
        place = "val" if validation else "unlabelled" if name == "people" else "negatives"
        paths = [*map(Path, ImageWalk([prepared / place / name]))] if counts[validation] else []
        labels = np.full((len(paths), len(vocabulary.attributes)), np.nan, np.float32)
        labels[:, -1] = name == "people"
        parts.append(_spread(paths, labels, np.arange(len(paths)), counts[validation]))
    paths, labels, people = zip(*parts, strict=True)
    sets = np.repeat(np.arange(len(parts)), [*map(len, paths)])
    _, people = np.unique(np.concatenate(people) * len(parts) + sets, return_inverse=True)
    return Sample([path for own in paths for path in own], np.concatenate(labels), people, sets)


def sources(prepared: Path) -> list[DataSource]:
    return [s for name in TABLES for s in read_data_set(prepared / f"{name}.csv").train.sources]


def groups(prepared: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in TABLES:
        for key, members in read_data_set(prepared / f"{name}.csv").train.vocabulary.groups.items():
            found.setdefault(key, []).extend(members)
    return found


def _spread(
    paths: list[Path], labels: Labels, people: Indices, count: int
) -> tuple[list[Path], Labels, Indices]:
    """Takes one crop of each person, then a second one, and so on."""
    order = np.argsort([zlib.crc32(path.name.encode()) for path in paths], kind="stable")
    taken, turns = Counter(), []
    for person in people[order]:
        turns.append(taken[person])
        taken[person] += 1
    rows = order[np.argsort(turns, kind="stable")[:count]]
    return [paths[row] for row in rows], labels[rows], people[rows]
