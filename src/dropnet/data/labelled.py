"""What every data set reader returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from dropnet.arrays import Decisions, Indices, Labels
from dropnet.data.names import plain_name
from dropnet.errors import DropnetError
from dropnet.model.spec import DataSource, Subject, Vocabulary

_CATCH_ALLS = ("other", "others", "misc")


@dataclass(frozen=True)
class LabelledCrops:
    vocabulary: Vocabulary
    paths: list[Path]
    labels: Labels
    identities: list[str]  # "" where the person is not known
    sources: tuple[DataSource, ...]
    closed_groups: frozenset[str] = frozenset()  # All negative there rules out other members too.
    origins: Indices | None = None  # each crop's data set, from 0, once several are joined
    recording: str = ""  # the video in which the identities count, if they are a tracker's ids

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Indices) -> "LabelledCrops":
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=self.labels[rows],
            identities=[self.identities[row] for row in rows],
            origins=None if self.origins is None else self.origins[rows],
        )

    def unique_identities(self) -> list[str]:
        """Returns identities that can be compared with another set's: a track names its video."""
        if not self.recording:
            return self.identities
        return [track_name(track, self.recording) for track in self.identities]

    def people(self) -> Indices:
        """Numbers each crop's person. A crop without an identity is a person of its own."""
        numbers: dict[str | int, int] = {}
        keys = (identity.lower() or row for row, identity in enumerate(self.identities))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)

    def spelled_as(self, attributes: Iterable[str]) -> "LabelledCrops":
        """Takes over these spellings, where a name differs only in case, spaces or dashes."""
        own = self.vocabulary.attributes
        known = set(attributes)
        spellings = {plain_name(name): name for name in sorted(known - set(own))}
        new = {
            name: name if name in known else spellings.pop(plain_name(name), name) for name in own
        }
        groups = {key: map(new.__getitem__, names) for key, names in self.vocabulary.groups.items()}
        return replace(self, vocabulary=vocabulary_of(list(new.values()), groups))

    def labels_for(self, attributes: Sequence[str]) -> Labels:
        """Returns the labels in another order. An attribute that this set lacks is unknown."""
        labels = np.full((len(self), len(attributes)), np.nan, np.float32)
        own = self.spelled_as(attributes).vocabulary.attributes
        for name, column in zip(own, self.labels.T, strict=True):
            if name in attributes:
                labels[:, attributes.index(name)] = column
        return labels

    def labels_in(self, wider: Vocabulary) -> Labels:
        """As `labels_for`, with the negatives that follow for group members that this set lacks."""
        own = self.spelled_as(wider.attributes)
        labels = own.labels_for(wider.attributes)
        for group, members in wider.groups.items():
            if lacking := [name for name in members if name not in own.vocabulary.attributes]:
                columns = [wider.attributes.index(name) for name in lacking]
                rows = np.flatnonzero(own._rules_out_others(group, members))
                labels[rows[:, None], columns] = 0
        return labels

    def _rules_out_others(self, group: str, members: Sequence[str]) -> Decisions:
        """For each crop, whether it is known to be none of the members that this set lacks."""
        names, own_members = self.vocabulary.attributes, self.vocabulary.groups.get(group, ())
        related = np.isin(names, [*members, *own_members])
        # This set's `other` may be just what another set has a name for.
        specific = [plain_name(name).rpartition("_")[2] not in _CATCH_ALLS for name in names]
        ruled_out = (self.labels[:, related & specific] == 1).any(axis=1)
        # A column of categories that only ever says `none` is negatives under the group's name.
        whole = [plain_name(name) == group and name not in members for name in names]
        ruled_out |= (self.labels[:, whole] == 0).any(axis=1)
        if group in self.closed_groups:
            ruled_out |= (self.labels[:, related] == 0).all(axis=1)
        return np.asarray(ruled_out)

    def only(self, attributes: Sequence[str]) -> "LabelledCrops":
        """Keeps these attributes, in this order, and the crops with a known label among them."""
        vocabulary = vocabulary_of(attributes, self.spelled_as(attributes).vocabulary.groups)
        kept = replace(self, vocabulary=vocabulary, labels=self.labels_for(attributes))
        return kept.take(np.flatnonzero(~np.isnan(kept.labels).all(axis=1)))


@dataclass(frozen=True)
class DataSet:
    """A set's official parts. One that has no partition is all `train`."""

    train: LabelledCrops
    validation: LabelledCrops | None = None
    test: LabelledCrops | None = None
    missing: tuple[Path, ...] = ()  # labelled images that are not there, and were left out
    notes: tuple[str, ...] = ()  # what else the reader left out, and why
    path: Path | None = None  # as the user gave it
    subject: Subject | None = None  # what the crops show, where the reader knows it
    published_split: bool = False  # Its makers chose the parts, and its users cannot mend them.
    unused: Mapping[str, Mapping[Path, str]] = field(
        default_factory=dict
    )  # cells, by column and crop
    unclear_people: str = ""  # why it is in doubt which crops show one person, and what to do

    def check_people(self) -> None:
        """Whatever splits the crops by person must know who is who."""
        if self.unclear_people:
            raise DropnetError(self.unclear_people)

    @property
    def name(self) -> str:
        return str(self.path or self.train.sources[0].name)


def track_name(track: str, recording: str) -> str:
    return track and f"track {track} in {recording}"


def real_paths(paths: Iterable[Path]) -> list[str]:
    """Returns one name for each file, whatever links or relative paths lead to it."""
    real_folder = cache(os.path.realpath)

    def real(path: Path) -> str:
        folder, name = os.path.split(path)
        is_link = os.path.islink(path)  # noqa: PTH114 (It allows any name.)
        return os.path.realpath(path) if is_link else f"{real_folder(folder)}{os.sep}{name}"

    return list(map(real, paths))


def vocabulary_of(attributes: Sequence[str], groups: Mapping[str, Iterable[str]]) -> Vocabulary:
    """Trims the groups to these attributes. An attribute stays in the first group to name it."""
    owners: dict[str, str] = {}
    for group, members in groups.items():
        for name in members:
            owners.setdefault(name, group)
    trimmed = {key: tuple(n for n in attributes if owners.get(n) == key) for key in groups}
    return Vocabulary(tuple(attributes), {key: names for key, names in trimmed.items() if names})


def merge(parts: Sequence[LabelledCrops]) -> LabelledCrops:
    """Joins sets by attribute name, and their rows by file. Equal identities are one person."""
    if len(parts) == 1:
        return parts[0]
    attributes: list[str] = []
    groups: dict[str, list[str]] = {}
    for part in parts:
        vocabulary = part.spelled_as(attributes).vocabulary
        attributes += [name for name in vocabulary.attributes if name not in attributes]
        for group, members in vocabulary.groups.items():
            groups.setdefault(group, []).extend(members)
    attributes = [name for name in attributes if not _only_says_none(name, groups, parts)]
    vocabulary = vocabulary_of(attributes, groups)
    paths = [path for part in parts for path in part.paths]
    labels = np.concatenate([part.labels_in(vocabulary) for part in parts])
    recording = parts[0].recording if len({part.recording for part in parts}) == 1 else ""
    named = (part.identities if recording else part.unique_identities() for part in parts)
    identities = [identity for part in named for identity in part]
    first_rows: dict[str, int] = {}
    for row, (path, real) in enumerate(zip(paths, real_paths(paths), strict=True)):
        if (first := first_rows.setdefault(real, row)) == row:
            continue
        if (disputed := np.abs(labels[first] - labels[row]) == 1).any():
            name = attributes[disputed.argmax()]
            raise DropnetError(f"{path} is labelled both with and without {name}. Keep one label.")
        labels[first] = np.fmax(labels[first], labels[row])
        identities[first] = identities[first] or identities[row]
    sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
    closed = frozenset(groups).difference(
        *(part.vocabulary.groups.keys() - part.closed_groups for part in parts)
    )
    joined = LabelledCrops(vocabulary, paths, labels, identities, sources, closed, None, recording)
    return joined.take(np.fromiter(first_rows.values(), np.intp))


def _only_says_none(
    name: str, groups: Mapping[str, list[str]], parts: Sequence[LabelledCrops]
) -> bool:
    """Whether this is a group's column, from a table in which no category occurs."""
    members = groups.get(plain_name(name))
    if not members or name in members:
        return False
    return not any((part.labels_for([name]) == 1).any() for part in parts)
