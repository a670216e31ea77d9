"""UPAR: one set of 40 attributes for the crops of Market-1501, PA-100K and PETA."""

# Unlike Path's methods, os.path.isfile takes a name that is too long for a file.
# ruff: noqa: PTH113

import re
from os.path import isfile
from pathlib import Path

import numpy as np

from dropnet.arrays import Labels
from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.data.names import plain_name
from dropnet.data.public import pa100k, peta
from dropnet.data.public.files import Translation, coverage_note
from dropnet.data.public.reid import MARKET
from dropnet.data.table.columns import Column
from dropnet.data.table.grid import Grid
from dropnet.formats.image_search import likeliest_folder
from dropnet.model.spec import DataSource

SOURCE = DataSource("UPAR", "Specker, Cormier and Beyerer 2023", "CC BY-NC-SA 3.0 DE")
_BY_FOLDER = {"Market1501": MARKET.source, "PA100k": pa100k.SOURCE, "PETA": peta.SOURCE}
_TITLE = re.compile(r"(Age|Gender|Hair|UpperBody|LowerBody|Accessory)-[A-Z]")
_VALUES = {"1": 1, "0": 0, "-1": np.nan, "": np.nan}
_OURS = {
    "Gender-Female": "female",
    "Hair-Length-Long": "long_hair",
    "UpperBody-Length-Short": "short_sleeves",
    "LowerBody-Length-Short": "short_lower",
    "LowerBody-Type-Trousers&Shorts": "pants",
    "Accessory-Hat": "hat",
    "Accessory-Backpack": "backpack",
}
_DEEPEST = 4  # The tables lie up to so many folders below the one that holds the images' sets.


def is_in(grid: Grid) -> bool:
    # NumPy starts anyone's header with a #, so the titles or the folders must be UPAR's too.
    known = _own_columns(grid)
    exact = all(title == column.title for title, column in known.items())
    folders = any(name.startswith(tuple(_BY_FOLDER)) for name in grid.images.values())
    return plain_name(grid.image_title) == "#_image" and bool(known) and (exact or folders)


def _own_columns(grid: Grid) -> dict[str, Column]:
    """Returns UPAR's columns, by their titles as UPAR spells them."""
    titles = (plain_name(column.title).title().replace("_", "-") for column in grid.columns)
    spelled = (title.replace("body-", "Body-") for title in titles)
    return {t: column for t, column in zip(spelled, grid.columns, strict=True) if _TITLE.match(t)}


def read(path: Path, grid: Grid) -> DataSet:
    names = [name.replace("\\", "/") for name in grid.images.values()]
    above = [path.parent, *path.resolve().parents[1 : _DEEPEST + 1]]
    one_of_each_set = {name.partition("/")[0]: name for name in names}
    root = likeliest_folder([*one_of_each_set.values(), *names[:: len(names) // 150 + 1]], above)
    rows = [row for row, name in enumerate(names) if isfile(root / name)]
    notes = coverage_note(path, len(rows), len(names), root / names[0])
    columns = _own_columns(grid)
    if others := [column.title for column in grid.columns if column not in columns.values()]:
        notes += (f"These columns are not UPAR's, and are not learned: {', '.join(others)}",)
    ours = Translation(list(columns), np.stack([*map(_labels, columns.values())], axis=1)[rows])
    ours.rename(_OURS)
    ours.colours("upper", "UpperBody-Color-", "Other")
    ours.colours("lower", "LowerBody-Color-", "Other")
    # In snake case these would pass for ours, but its adults include most of our teenagers.
    ages = {f"Age-{age}": f"upar_age_{age.lower()}" for age in ("Young", "Adult", "Old")}
    ours.group("upar_age", ages)
    vocabulary, labels = ours.result()
    paths = [root / names[row] for row in rows]
    used = {names[row].partition("/")[0] for row in rows}
    sources = (SOURCE, *(source for name, source in _BY_FOLDER.items() if name in used))
    people = [MARKET.identity(image.name) for image in paths]
    crops = LabelledCrops(vocabulary, paths, labels, people, sources)
    return DataSet(crops, notes=notes, subject="person", published_split=True)


def _labels(column: Column) -> Labels:
    if strange := column.counts.keys() - _VALUES.keys():
        raise column.error(strange, "is not a label. UPAR has 1 and 0.")
    return np.array([_VALUES[value] for value in column.values], np.float32)
