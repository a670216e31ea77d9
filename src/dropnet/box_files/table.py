"""A CSV table with the columns source, x1, y1, x2 and y2."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

from dropnet.box_files.listed import BoxList, ListedBox, checked, number, reading
from dropnet.errors import DropnetError

COLUMNS = ("source", "x1", "y1", "x2", "y2")
_OPTIONAL = ("class", "box_id")
_LINES_ABOVE_HEADER = 20
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # 1,234 could be a thousand and more.


def separator_of(text: str) -> str | None:
    """None if no line near the top is the header."""
    for line in islice(io.StringIO(text), _LINES_ABOVE_HEADER):
        for separator in ",;\t":
            if _is_header([cell.strip(' "\n') for cell in line.split(separator)]):
                return separator
    return None


def read(path: Path, text: str, separator: str) -> BoxList:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ([cell.strip() for cell in cells] for cells in reader)
    boxes: dict[str, list[ListedBox]] = {}
    try:
        header = [name.lower() for name in next(filter(_is_header, rows), [])]
        if twice := [name for name in (*COLUMNS, *_OPTIONAL) if header.count(name) > 1]:
            raise DropnetError(f"{path} has two columns named {twice[0]}. Keep one.")
        for cells in filter(any, rows):
            with reading(path, f"line {reader.line_num}", "Correct or remove the line."):
                source, listed = _source_and_boxes(header, cells)
            if listed:
                boxes.setdefault(source, []).extend(listed)
    except csv.Error as error:
        raise DropnetError(f"{path}, line {reader.line_num}: {error}.") from error
    return BoxList(path, "name", boxes)


def _is_header(cells: list[str]) -> bool:
    return set(COLUMNS) <= {cell.lower() for cell in cells}


def _source_and_boxes(header: list[str], cells: list[str]) -> tuple[str, list[ListedBox]]:
    """An image in which the detector found nothing may have a row without a box."""
    if any(cells[len(header) :]):
        raise ValueError("it has more cells than the header")
    row = dict(zip(header, cells, strict=False))
    empty = [name for name in COLUMNS if not row.get(name)]
    if empty == list(COLUMNS[1:]):
        return row["source"], []
    if empty:
        raise ValueError(f"it has no {empty[0]}")
    corners = checked(*(number(_DECIMAL_COMMA.sub(".", row[name])) for name in COLUMNS[1:]))
    category, box_id = (row.get(name) or None for name in _OPTIONAL)
    return row["source"], [ListedBox(corners, category=category, box_id=box_id)]
