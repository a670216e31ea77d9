"""Reads labels from the names of folders: `train/hat/`, `train/no_hat/`, `val/hat/` and so on."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dropnet.data.names import plain_name
from dropnet.data.table.attributes import NEGATIONS, category_name, tags_in
from dropnet.data.table.columns import NO, YES, Column, cell_value
from dropnet.data.table.grid import Grid
from dropnet.data.table.headings import LEARN
from dropnet.data.table.identities import PARTS
from dropnet.errors import DropnetError
from dropnet.files import sha256
from dropnet.images.walk import ImageWalk

_MOST_CLASSES = 300
_FEWEST_PEOPLE = 10  # Fewer groups of names are rather cameras or batches.
_NUMBERED_VIEW = re.compile(r"(\D*\d{1,7}|\D+(?=.\d+$))[-_ ].")  # 0017_c1s1 or Ada_King_02
_NEGATED = re.compile(f"(?:{'|'.join(NEGATIONS)})_(.+)")


class _Filed(NamedTuple):
    name: Path  # from the root
    part: str
    kind: str  # its folder's name


def grid_of_folders(root: Path) -> Grid | None:
    """Makes a table of the images under `root`. Returns None unless they lie in several classes."""
    images = [Path(path).relative_to(root) for path in ImageWalk([root])]
    filed = list(_filed(images))
    kinds = sorted({image.kind for image in filed})
    if len(kinds) < 2 or 2 * len(filed) < len(images):
        return None
    if len(kinds) > _MOST_CLASSES:
        raise DropnetError(
            f"{root} has no label table, and its {len(kinds):,} folders are too many for classes: "
            f"the limit is {_MOST_CLASSES}."
        )
    copies = _copies(root, filed)
    numbers = list(range(1, len(copies) + 1))
    columns = {"split": [found[0].part for found in copies]} | _labels(root, kinds, copies)
    notes = [f"The names of its folders are the labels: {', '.join(kinds[:10])}."]
    if loose := len(images) - len(filed):
        notes.append(f"Images in no class's folder, left out: {loose:,}.")
    return Grid(
        "image",
        {number: str(found[0].name) for number, found in zip(numbers, copies, strict=True)},
        [Column(root, title, numbers, cells, "image") for title, cells in columns.items()],
        notes=tuple(notes),
        unclear_people=_unclear_people(root, [found[0] for found in copies]),
    )


def _filed(images: list[Path]) -> Iterator[_Filed]:
    """The part's folder may lie above the class's or below it."""
    for name in images:
        folders = [plain_name(folder) for folder in name.parts[:-1]]
        part = next((folder for folder in folders[:2] if folder in PARTS), "")
        kind, inner, *_ = [*(folder for folder in folders if folder != part), "", ""]
        if inner in YES | NO:  # hat/yes and hat/no
            kind = kind if inner in YES else f"no_{kind}"
        if cell_value(kind):  # not `unlabelled`
            yield _Filed(name, part, kind)


def _unclear_people(root: Path, filed: list[_Filed]) -> str:
    """Objects to splitting images whose subfolders, or the starts of whose names, may be people."""
    if any(PARTS[image.part] != "training" for image in filed):
        return ""
    groups: dict[str, list[Path]] = {}
    for name, part, kind in filed:
        numbered = _NUMBERED_VIEW.match(name.stem)
        if plain_name(name.parent.name) not in {part, kind, *YES, *NO}:
            groups.setdefault(name.parent.name, []).append(name)
        elif numbered:
            groups.setdefault(numbered[1], []).append(name)
    alike = [names for names in groups.values() if len(names) > 1]
    if len(alike) < _FEWEST_PEOPLE or 2 * sum(map(len, alike)) <= len(filed):
        return ""
    return (
        f"In {root}, images such as {alike[0][0]} and {alike[0][1]} may show one person, who "
        "must not be in both training and validation. Write a table with a person_id column, "
        "or put some people's images into val/ or test/, in folders by class."
    )


def _copies(root: Path, filed: list[_Filed]) -> list[list[_Filed]]:
    """Groups the copies of each image, since one with two labels lies in two folders."""
    keys = [(image.name.name, (root / image.name).stat().st_size) for image in filed]
    counts = Counter(keys)
    copies: dict[tuple[object, ...], list[_Filed]] = {}
    for image, key in zip(filed, keys, strict=True):
        content = sha256((root / image.name).read_bytes()) if counts[key] > 1 else ""
        found = copies.setdefault((key, content), [])
        if found and found[0].part != image.part:
            raise DropnetError(
                f"{root / image.name} is a copy of {root / found[0].name}. Keep it in one part."
            )
        found.append(image)
    return list(copies.values())


def _labels(root: Path, kinds: list[str], copies: list[list[_Filed]]) -> dict[str, list[str]]:
    """Returns a column of 1, 0 and blanks for each attribute, by its heading."""
    held = [{image.kind for image in found} for found in copies]
    if pairs := _opposites(root, kinds):
        for found, own in zip(copies, held, strict=True):
            if any(yes & own and no & own for yes, no in pairs.values()):
                raise DropnetError(f"{root / found[0].name} also lies in its opposite's folder.")
        return {
            LEARN + name: ["1" if own & yes else "0" if own & no else "" for own in held]
            for name, (yes, no) in pairs.items()
        }
    # Roboflow names a folder for all of its images' classes.
    column = Column(root, "folder", list(range(1, len(kinds) + 1)), kinds, "class")
    tags = {}
    with suppress(DropnetError):  # Where that is in doubt, each folder is one class.
        tags = dict(tags_in(column) or {})
    named = [{category_name(t) for kind in own for t in tags.get(kind, [kind])} for own in held]
    prefix = "" if any(len(own - {""}) > 1 for own in named) else "class="
    return {
        f"{prefix}{LEARN}{name}": [str(int(name in own)) for own in named]
        for name in sorted(set().union(*named) - {""})
    }


def _opposites(root: Path, kinds: list[str]) -> dict[str, tuple[set[str], set[str]]]:
    """Returns each attribute's positive and negative folders, if all folders come in such pairs."""
    pairs: dict[str, tuple[set[str], set[str]]] = {}
    for kind in kinds:
        negated = _NEGATED.fullmatch(kind)
        name = negated[1] if negated else kind.removeprefix("with_")
        if kind in YES | NO:
            name = plain_name(root.resolve().name)
        yes, no = pairs.setdefault(name, (set(), set()))
        (no if negated or kind in NO else yes).add(kind)
    return pairs if all(yes and no for yes, no in pairs.values()) else {}
