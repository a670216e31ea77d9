"""Reads labelled crops: label tables, labelling tools' exports, folders by class, public sets."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dropnet.data.class_folders import grid_of_folders
from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.data.parts import joined, labels_by_part
from dropnet.data.public import celeba, maad_face, read_public_folder, upar
from dropnet.data.table import other_tools
from dropnet.data.table.attributes import NotLearned, attributes_of
from dropnet.data.table.grid import Grid, arrange, names_an_image
from dropnet.data.table.headings import TAGS
from dropnet.data.table.read import read_grid
from dropnet.errors import DropnetError
from dropnet.formats.box_files import BoxList, label_studio, read_json, xml_files
from dropnet.formats.tables import read_rows

__all__ = ["DataSet", "LabelledCrops", "part_to_test", "read_data_set"]


def read_data_set(path: Path) -> DataSet:
    """Reads a data set's folder or a file of labels. Rows without their image are left out."""
    if not path.exists():
        raise DropnetError(f"There is no file or folder {path}.")
    if path.is_dir():
        data = read_public_folder(path) or _read_own_folder(path)
    elif path.name in celeba.LABEL_FILES:
        data = celeba.read(path.parent)
    elif path.suffix == ".mat":
        raise DropnetError(f"Give the folder that holds {path.name} and the images' folder.")
    else:
        data = _read_labels(path, _parse(path))
    return replace(data, path=path)


def part_to_test(data: DataSet) -> LabelledCrops:
    """Returns the test part, or else the validation part. A set with neither counts whole."""
    if data.test is not None and not data.test:
        raise DropnetError(f"{data.name} holds none of its data set's test images.")
    return data.test or data.validation or data.train


def _read_own_folder(folder: Path) -> DataSet:
    if files := labels_by_part(folder):
        parsed = {path: _parse(path) for path in files.values()}
        # One part may by chance have a single tag in each cell.
        grids = [grid for grid in parsed.values() if isinstance(grid, Grid)]
        tags = {title for grid in grids for title in _tag_columns(grid)} if len(grids) > 1 else ()
        return joined(
            {part: _read_labels(path, parsed[path], tags) for part, path in files.items()}
        )
    if grid := grid_of_folders(folder):
        return read_grid(folder, grid, [folder])
    raise DropnetError(
        f"{folder} holds no label table, no folder for each class, and none of Market-1501, "
        "DukeMTMC-reID, PA-100K, PETA, CelebA and LFWA. For your own labels, give their file."
    )


def _parse(path: Path) -> Grid | BoxList | DataSet:
    """Reads a file, or a folder of VOC files, as far as its format goes."""
    suffix, notes = path.suffix.lower(), tuple[str, ...]()
    if suffix == ".xml" or path.is_dir():
        return xml_files.read(path)
    if suffix in (".json", ".jsonl"):
        rows = read_json(path)
        if isinstance(rows, BoxList):
            return rows
    elif maad_face.is_in(path):
        return maad_face.read(path)
    elif boxes := label_studio.read_csv_boxes(path, rows := read_rows(path, names_an_image)):
        return boxes
    elif other_tools.is_paddle_list(rows):
        rows, notes = other_tools.from_paddle_list(path, rows)
    grid = replace(arrange(path, rows), notes=notes)
    return (
        upar.read(path, grid) if upar.is_in(grid) else other_tools.without_bookkeeping(path, grid)
    )


def _read_labels(
    path: Path, parsed: Grid | BoxList | DataSet, tags: Collection[str] = ()
) -> DataSet:
    """`tags` are the headings of the columns that are known to hold tags."""
    if isinstance(parsed, DataSet):
        return replace(parsed, path=path)
    home = path if path.is_dir() else path.parent
    folders = [home, home / "images", home / path.stem]
    if isinstance(parsed, Grid):
        columns = [
            replace(c, title=TAGS + c.title) if c.title in tags else c for c in parsed.columns
        ]
        return replace(read_grid(path, replace(parsed, columns=columns), folders), path=path)
    # An export has its images beside its annotations' folder, perhaps under its subset's name.
    grid, subject = other_tools.from_box_list(parsed)
    subset = next(iter(parsed.subsets.values()), "") or path.stem.rpartition("_")[2]
    for root in (home, home.resolve().parent):
        folders += [
            root / "images" / subset,
            root / "images",
            root / "JPEGImages",
            root / subset,
            root,
        ]
    data = read_grid(path, grid, list(dict.fromkeys(folders)))
    return replace(data, path=path, subject=subject)


def _tag_columns(grid: Grid) -> set[str]:
    titles = set()
    for column in grid.columns:
        with suppress(NotLearned, DropnetError):
            if not column.heading.forced and attributes_of(column).are_tags:
                titles.add(column.title)
    return titles
