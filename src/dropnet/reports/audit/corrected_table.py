"""The table that the review page saves: the run's labels, and what else the data holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dropnet.arrays import Decisions
from dropnet.data import DataSet, LabelledCrops, read_data_set
from dropnet.data.labelled import merge, real_paths, vocabulary_of
from dropnet.data.table import headings
from dropnet.data.table.write import table_rows
from dropnet.errors import DropnetError


@dataclass(frozen=True)
class Table:
    """Its last rows are the crops, with the run's first. Their last cells are the run's labels."""

    rows: list[list[str]]
    crops: int


def read_sets(crops: LabelledCrops, stored: Sequence[Path], given: Sequence[Path]) -> list[DataSet]:
    """Reads the run's data again, where it is still found or has moved to a `given` place."""
    # A given folder may hold a table under its old name, or be any folder above the images.
    places = [*(place / old.name for place in given for old in stored), *stored, *given]
    files, sets = set(real_paths(crops.paths)), list[DataSet]()
    for place in dict.fromkeys(path.resolve() for path in places):
        if stored and len(sets) == len(stored):
            break
        with suppress(DropnetError):
            data = read_data_set(place)
            labelled = ~np.isnan(data.train.labels_for(crops.vocabulary.attributes))
            if labelled.any() and not files.isdisjoint(real_paths(data.train.paths)):
                sets.append(data)
    return sets


def corrected_table(crops: LabelledCrops, held_out: Decisions, sets: Sequence[DataSet]) -> Table:
    """`crops` are the run's. The sets give the other crops, attributes and columns."""
    crops = _with_the_rest(crops, sets) if sets else crops
    files = real_paths(crops.paths)
    official = {
        file: name
        for data in sets
        for name, part in (("val", data.validation), ("test", data.test))
        for file in real_paths(part.paths if part else ())
    }
    splits = ["val" if held else "train" for held in held_out]
    splits += [official.get(file, "train") for file in files[len(splits) :]]
    crops, columns = _each_person_in_one_part(crops, splits), {"split": splits}
    for title, cells in (column for data in sets for column in data.unused.items()):
        known = dict(zip(real_paths(cells), cells.values(), strict=True))
        unlearned = headings.parse(title).role is headings.Role.BOOKKEEPING
        heading = title if unlearned else headings.SKIP + title
        earlier = columns.get(heading, [""] * len(files))
        columns[heading] = list(map(known.get, files, earlier))
    return Table(table_rows(crops, columns), len(crops))


def _with_the_rest(crops: LabelledCrops, sets: Sequence[DataSet]) -> LabelledCrops:
    """Adds the crops that the run lacks after its own, and the attributes before its own."""
    whole = merge(
        [part for data in sets for part in (data.train, data.validation, data.test) if part]
    )
    own = crops.vocabulary.attributes
    whole = whole.spelled_as(own)
    names = [*(name for name in whole.vocabulary.attributes if name not in own), *own]
    groups = {**crops.vocabulary.groups, **whole.vocabulary.groups}
    row_of = {file: row for row, file in enumerate(real_paths(whole.paths))}
    rows = [row_of.pop(file, len(whole)) for file in real_paths(crops.paths)]
    rest = whole.take(np.fromiter(row_of.values(), np.intp))
    labels = np.pad(whole.labels_for(names), ((0, 1), (0, 0)), constant_values=np.nan)[rows]
    labels[:, -len(own) :] = crops.labels
    return replace(
        crops,
        vocabulary=vocabulary_of(names, groups),
        paths=crops.paths + rest.paths,
        labels=np.concatenate([labels, rest.labels_for(names)]),
        identities=crops.identities + rest.identities,
    )


def _each_person_in_one_part(crops: LabelledCrops, splits: list[str]) -> LabelledCrops:
    """A table must keep to this, which some published splits do not.

    It changes `splits`: an added crop joins its person, and a test crop of a trained person loses
    its identity.
    """
    part_of: dict[str, str] = {}
    identities = list(crops.identities)
    for row, identity in enumerate(identities):
        if identity and (part := part_of.setdefault(identity.lower(), splits[row])) != splits[row]:
            if splits[row] == "test":
                identities[row] = ""
            else:
                splits[row] = part
    return replace(crops, identities=identities)
