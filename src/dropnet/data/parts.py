"""Finds a folder's label files, one for each of training, validation and test, and joins them."""

import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from dropnet.data.labelled import DataSet, real_paths
from dropnet.data.names import snake_case
from dropnet.data.table.identities import PARTS
from dropnet.errors import DropnetError
from dropnet.formats.tables import WORKBOOKS
from dropnet.images import SUFFIXES

_TABLES = (".csv", ".tsv", *WORKBOOKS)
_IMAGE_NAME = re.compile(f"(?i){'|'.join(map(re.escape, SUFFIXES))}".encode())


def labels_by_part(folder: Path) -> dict[str, Path]:
    """Returns the label file of each part, or its folder of VOC files. Empty if there is none."""
    inside = sorted(folder.iterdir())
    annotations = [sub for sub in inside if sub.name.lower() == "annotations"]
    found = _label_files(folder, [*inside, *(p for sub in annotations for p in sub.rglob("*"))])
    if not found:
        parts = (sub for sub in inside if sub.name.lower() in PARTS and sub.is_dir())
        found = [path for sub in parts for path in _label_files(folder, list(sub.iterdir()))]
    if len(found) == 1:
        return {"training": found[0]}
    tables = {_part(path, folder): path for path in found}
    if "" in tables or len(tables) < len(found):
        names = ", ".join(str(path.relative_to(folder)) for path in found[:10])
        raise DropnetError(f"{folder} holds several tables ({names}). Give the one to read.")
    return tables


def _label_files(folder: Path, paths: list[Path]) -> list[Path]:
    """Returns the tables among `paths`, or else the XML, or else the JSON that names images."""

    def having(*suffixes: str) -> list[Path]:
        found = sorted(path for path in paths if path.suffix.lower() in suffixes)
        # Excel keeps a ~$ file beside an open workbook.
        return [path for path in found if not path.name.startswith((".", "~$"))]

    if tables := having(*_TABLES) + [path for path in having(".txt") if _is_list(path, folder)]:
        return sorted(tables)
    if len(xml := having(".xml")) > len(set(PARTS.values())) or any(map(_is_voc, xml)):
        return sorted({path.parent for path in xml})
    return xml or [
        path for path in having(".json", ".jsonl") if _IMAGE_NAME.search(path.read_bytes())
    ]


def _is_list(path: Path, folder: Path) -> bool:
    return bool(_part(Path(path.name) if path.parent.name.lower() in PARTS else path, folder))


def _is_voc(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb"<annotation\b", file.read(1000)) is not None


def _part(path: Path, folder: Path) -> str:
    name = path.relative_to(folder) if path.is_relative_to(folder) else path
    words = snake_case(str(name)).split("_")
    return next((PARTS[word] for word in reversed(words) if word and word in PARTS), "")


def joined(tables: dict[str, DataSet]) -> DataSet:
    """Makes one set of those that `labels_by_part` found. They may share no image or person."""
    sets = list(tables.values())
    if len(sets) == 1:
        return sets[0]
    if any(data.validation or data.test for data in sets):
        raise DropnetError("These tables have a split of their own. Give each with its own --data.")
    notes = [note for data in sets for note in data.notes]
    for first, second in combinations(sets, 2):
        _check_no_shared_file(first, second)
        notes += _check_no_shared_person(first, second)
    parts = {part: data.train for part, data in tables.items()}
    titles = dict.fromkeys(title for data in sets for title in data.unused)
    unused = {t: {k: v for data in sets for k, v in data.unused.get(t, {}).items()} for t in titles}
    return replace(
        sets[0],
        unused=unused,
        train=parts.get("training") or sets[0].train.take(np.arange(0)),
        validation=parts.get("validation"),
        test=parts.get("test"),
        missing=tuple(path for data in sets for path in data.missing),
        notes=tuple(dict.fromkeys(notes)),
    )


def _check_no_shared_file(first: DataSet, second: DataSet) -> None:
    if shared := set(real_paths(first.train.paths)).intersection(real_paths(second.train.paths)):
        raise DropnetError(
            f"{first.name} and {second.name} share images: {len(shared):,}, such as {min(shared)}. "
            "Keep each image in one table."
        )


def _check_no_shared_person(first: DataSet, second: DataSet) -> list[str]:
    """Refuses shared people. Returns a note instead for a published split, which must stay."""
    people = {identity.lower() for identity in first.train.unique_identities()} - {""}
    shared = {who.lower(): who for who in second.train.unique_identities() if who.lower() in people}
    if not shared:
        return []
    fact = (
        f"{first.name} and {second.name} share people: {len(shared):,}, such as "
        f"{next(iter(shared.values()))!r}."
    )
    if first.published_split and second.published_split:
        return [fact]
    raise DropnetError(
        f"{fact} Keep each person in one table. If the tables are of different videos, name each "
        "row's in a column 'video'."
    )
