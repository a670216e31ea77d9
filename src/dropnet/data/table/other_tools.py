"""Brings the labels that other tools export to the form of a plain label table."""

import re
from dataclasses import replace
from itertools import dropwhile, takewhile
from pathlib import Path

from dropnet.data.table.columns import YES, Column, is_label
from dropnet.data.table.grid import Grid, names_an_image
from dropnet.data.table.headings import LEARN, SKIP
from dropnet.errors import DropnetError
from dropnet.files import read_text
from dropnet.formats.box_files import BoxList, ListedBox, label_studio
from dropnet.formats.box_files.listed import Attributes, is_image_name, names_subject
from dropnet.formats.tables import Row
from dropnet.model.spec import Subject

_PADDLE_NAMES = "label_list.txt"
_PADDLE_LABELS = re.compile(r"-?[01] ?[,;] ?-?[01]|([^,;]*[,;]){2}.*", re.DOTALL)
_ROBOFLOW_TABLE = "_classes.csv"
_SUBJECTS: tuple[Subject, ...] = ("person", "face")


def is_paddle_list(rows: list[Row]) -> bool:
    """Whether the rows are PaddleClas' `path<TAB>0,1,…`, with no header."""
    cells = next((list(filter(None, r.cells)) for r in rows if names_an_image(r.cells)), [])
    if any(len(list(filter(None, row.cells))) > 1 for row in takewhile(_is_title, rows)):
        return False
    return len(cells) == 2 and is_image_name(cells[0]) and bool(_PADDLE_LABELS.fullmatch(cells[1]))


def from_paddle_list(path: Path, rows: list[Row]) -> tuple[list[Row], tuple[str, ...]]:
    """Returns the rows with a header and one label in each cell, and what to tell the user."""
    listed = (row for row in dropwhile(_is_title, rows) if "".join(row.cells).strip(","))
    body = [Row(row.number, [row.cells[0], *_paddle_labels(path, row)]) for row in listed]
    # A comma at the end of every row closes it, and is no unknown label.
    count = max(index for row in body for index, cell in enumerate(row.cells) if cell)
    names_file = path.with_name(_PADDLE_NAMES)
    notes: tuple[str, ...] = ()
    if names_file.is_file():
        lines = filter(None, map(str.strip, read_text(names_file).splitlines()))
        names = [re.sub(r"^\d+\s+", "", line) for line in lines]
        if not count <= len(names) < max(len(row.cells) for row in body):
            raise DropnetError(
                f"{names_file} has {len(names)} names, but {path} has {count} labels in a row."
            )
    else:
        names = [f"attribute_{number}" for number in range(count)]
        notes = (f"To name its attributes, list them in {names_file}, one on each line.",)
    return [Row(0, ["image", *(LEARN + name for name in names)]), *body], notes


def _is_title(row: Row) -> bool:
    return not names_an_image(row.cells)


def _paddle_labels(path: Path, row: Row) -> list[str]:
    labels = re.split(" *[,;] *", ",".join(row.cells[1:]))
    # The headings that they get would have a stray value learned as a category.
    if strays := sorted(label for label in set(labels) - {"0", "1"} if not is_label(label)):
        raise DropnetError(f"{path}, row {row.number}: {strays[0]!r} is not a label. Use 1 or 0.")
    return labels


def without_bookkeeping(path: Path, grid: Grid) -> Grid:
    """Removes what Label Studio and Roboflow add to the labels, and heeds what it says."""
    if label_studio.wrote([column.title for column in grid.columns]):
        for column in grid.columns:
            if label_studio.own_field(column.title) == label_studio.CANCELLED:
                grid = grid.where([value not in YES for value in column.values])
        columns = [column for column in grid.columns if not label_studio.own_field(column.title)]
        grid = replace(grid, columns=columns, votes=True)
    for column in grid.columns:
        if column.title.lower() in ("unlabeled", "unlabelled") and column.is_yes_or_no:
            unlabelled = [value in YES for value in column.values]
            columns = [_blanked(other, unlabelled) for other in grid.columns if other is not column]
            grid = replace(grid, columns=columns)
            break
    if path.name == _ROBOFLOW_TABLE:  # Each heading is a class, even `camera`.
        columns = [_as_class(column) for column in grid.columns]
        grid = replace(grid, columns=columns)
    return grid


def _blanked(column: Column, rows: list[bool]) -> Column:
    if not column.is_yes_or_no:
        return column
    cells = ["" if blank else cell for cell, blank in zip(column.cells, rows, strict=True)]
    return replace(column, cells=cells)


def _as_class(column: Column) -> Column:
    is_free = column.is_yes_or_no and not column.heading.forced and SKIP not in column.title
    return replace(column, title=LEARN + column.title) if is_free else column


def from_box_list(listing: BoxList) -> tuple[Grid, Subject | None]:
    """Makes a row of each labelled box, or else of each labelled image. Names the subject too."""
    path = listing.path
    rows = [(place.name, box) for place, boxes in listing.boxes.items() for box in boxes]
    described = {listing.class_of(box) for _, box in rows if box.attributes}
    if listing.image_labels and not described:
        return _grid(listing, list(listing.image_labels.items()), "image"), None
    if not rows:
        raise DropnetError(f"{path} holds no labelled boxes or images.")
    classes = described or {listing.class_of(box) for _, box in rows}
    subject = next((s for s in _SUBJECTS if any(names_subject(name, s) for name in classes)), None)
    if subject and not described:
        raise DropnetError(
            f"The boxes in {path} have no attributes, so there is nothing to learn. Give each "
            f"{subject} some in your labelling tool. To tag the boxes, use dropnet tag --boxes."
        )
    kept = {name for name in classes if not subject or names_subject(name, subject)}
    chosen = [(name, box) for name, box in rows if listing.class_of(box) in kept]

    def cells(box: ListedBox) -> Attributes:
        # Classes such as `worker` and `visitor` are labels themselves.
        kind = [("class", listing.class_of(box))] if len(kept) > 1 and not subject else []
        return (*kind, *([("track_id", box.track_id)] if box.track_id else []), *box.attributes)

    grid = _grid(listing, [(name, cells(box)) for name, box in chosen], "box")
    others = sorted({listing.class_of(box) for _, box in rows} - kept)
    notes = (f"Boxes of other classes are left out: {', '.join(others)}.",) if others else ()
    return replace(grid, boxes=[box for _, box in chosen], notes=notes), subject


def _grid(listing: BoxList, rows: list[tuple[str, Attributes]], unit: str) -> Grid:
    records = [dict(cells) for _, cells in rows]
    if len(set(listing.subsets.values())) > 1:
        for (name, _), record in zip(rows, records, strict=True):
            record["subset"] = listing.subsets.get(name, "").replace("default", "")
    numbers = list(range(1, len(rows) + 1))
    columns = [
        Column(listing.path, title, numbers, [record.get(title, "") for record in records], unit)
        for title in dict.fromkeys(title for record in records for title in record)
    ]
    return Grid("image", {number: rows[number - 1][0] for number in numbers}, columns)
