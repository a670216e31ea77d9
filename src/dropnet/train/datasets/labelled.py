"""What every data set reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dropnet.arrays import Indices, Labels
from dropnet.errors import DropnetError
from dropnet.spec import DataSource, Vocabulary


@dataclass(frozen=True)
class LabelledCrops:
    vocabulary: Vocabulary
    paths: list[Path]
    labels: Labels
    identities: list[str]  # "" where the person is not known
    sources: tuple[DataSource, ...]

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Indices) -> "LabelledCrops":
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=self.labels[rows],
            identities=[self.identities[row] for row in rows],
        )

    def people(self) -> Indices:
        """A number for each crop's person. A crop without an identity is a person of its own."""
        numbers: dict[str | int, int] = {}
        keys = (identity or row for row, identity in enumerate(self.identities))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)

    def labels_for(self, attributes: Sequence[str]) -> Labels:
        """The labels in another order. An attribute that this set lacks is unknown."""
        labels = np.full((len(self), len(attributes)), np.nan, np.float32)
        for name, column in zip(self.vocabulary.attributes, self.labels.T, strict=True):
            if name in attributes:
                labels[:, attributes.index(name)] = column
        return labels


@dataclass(frozen=True)
class DataSet:
    """A set's official parts. One that has no partition is all `train`."""

    train: LabelledCrops
    validation: LabelledCrops | None = None
    test: LabelledCrops | None = None


def merge(parts: Sequence[LabelledCrops]) -> LabelledCrops:
    """Joins sets by attribute name, and their rows by file. Equal identities are one person."""
    if len(parts) == 1:
        return parts[0]
    attributes = tuple(dict.fromkeys(n for part in parts for n in part.vocabulary.attributes))
    groups = {name: group for part in parts for name, group in part.vocabulary.groups.items()}
    paths = [path for part in parts for path in part.paths]
    labels = np.concatenate([part.labels_for(attributes) for part in parts])
    identities = [identity for part in parts for identity in part.identities]
    first_rows: dict[Path, int] = {}
    for row, path in enumerate(paths):
        if (first := first_rows.setdefault(path.resolve(), row)) == row:
            continue
        if (disputed := np.abs(labels[first] - labels[row]) == 1).any():
            name = attributes[disputed.argmax()]
            raise DropnetError(f"{path} is labelled both with and without {name}. Keep one label.")
        labels[first] = np.fmax(labels[first], labels[row])
        identities[first] = identities[first] or identities[row]
    sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
    joined = LabelledCrops(Vocabulary(attributes, groups), paths, labels, identities, sources)
    return joined.take(np.fromiter(first_rows.values(), np.intp))
