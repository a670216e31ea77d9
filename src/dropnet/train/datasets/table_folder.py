"""A folder with one label table, or with one for each of training, validation and test."""

from pathlib import Path

import numpy as np

from dropnet.errors import DropnetError
from dropnet.train.datasets.labelled import DataSet
from dropnet.train.datasets.names import snake_case
from dropnet.train.datasets.sheet import WORKBOOKS
from dropnet.train.datasets.table import PARTS

_TABLES = (".csv", ".tsv", *WORKBOOKS)
_PLACES = ("*", "annotations/**/*")


def tables_by_part(folder: Path) -> dict[str, Path]:
    """Empty if the folder holds no table."""
    found = [
        path
        for place in _PLACES
        for path in sorted(folder.glob(place))
        if not path.name.startswith((".", "~$"))  # Excel keeps a ~$ file beside an open workbook.
        and (path.suffix.lower() in _TABLES or (path.suffix == ".txt" and _part(path, folder)))
    ]
    if len(found) == 1:
        return {"training": found[0]}
    tables = {_part(path, folder): path for path in found}
    if "" in tables or len(tables) < len(found):
        names = ", ".join(str(path.relative_to(folder)) for path in found[:10])
        raise DropnetError(f"{folder} holds several tables ({names}). Give the one to read.")
    return tables


def joined(tables: dict[str, DataSet]) -> DataSet:
    """One set, from the tables that `tables_by_part` found."""
    sets = list(tables.values())
    if len(sets) == 1:
        return sets[0]
    if any(data.validation or data.test for data in sets):
        raise DropnetError("These tables have a split of their own. Give each with its own --data.")
    parts = {part: data.train for part, data in tables.items()}
    return DataSet(
        parts.get("training") or sets[0].train.take(np.arange(0)),
        parts.get("validation"),
        parts.get("test"),
        missing=tuple(path for data in sets for path in data.missing),
        notes=tuple(dict.fromkeys(note for data in sets for note in data.notes)),
    )


def _part(path: Path, folder: Path) -> str:
    words = snake_case(str(path.relative_to(folder))).split("_")
    return next((PARTS[word] for word in reversed(words) if word in PARTS), "")
