"""A table with a row for each box, under the headings that detectors and trackers use."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import (
    LARGEST_FRACTION,
    Boxes,
    BoxList,
    Corners,
    ListedBox,
    Place,
    around_centre,
    cell_text,
    check_thousands,
    checked,
    confidence_in,
    counted_from_one,
    id_in,
    is_image_name,
    number,
    reading,
    track_in,
    whole_number,
)
from dropnet.formats.recordings import RECORDING_HEADING
from dropnet.formats.tables import Row
from dropnet.images import is_video

FORM = "source,x1,y1,x2,y2"


def _from_corner(left: float, top: float, width: float, height: float) -> Corners:
    return checked(left, top, left + width, top + height)


# All patterns are for headings in lower case, without punctuation.
_LEFT, _TOP = "x1|xmin|minx|left|xtl", "y1|ymin|miny|top|ytl"
_SIZE = ("w|width", "h|height")
_SHAPES: dict[tuple[str, ...], Callable[[float, float, float, float], Corners]] = {
    (_LEFT, _TOP, "x2|xmax|maxx|right|xbr", "y2|ymax|maxy|bottom|ybr"): checked,
    ("x0", "y0", "x1", "y1"): checked,
    ("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", *_SIZE): around_centre,
    (f"{_LEFT}|bboxx", f"{_TOP}|bboxy", *_SIZE): _from_corner,
}
_SOURCE = "source|(image|img|file|video)(name|path|file|id)?|path"
_CLASS = "(class|label|category|cls)(name|id|index|idx)?|name"
_FRAME = "frame(id|index|idx|number|num|no)?"
_TRACK = "(track|tracker|tracking)id|track"
_CONFIDENCE = "(detection|det)?(confidence|conf|score)|prob(ability)?"
_TOTALS = re.compile(r"(grand|sub)?(totals?|sum|average|mean|count)")
_NESTED = re.compile(r"['\"](\w+)['\"]: ?([^,}]+)")


def is_header(cells: list[str]) -> bool:
    keys = set(map(_key, cells))
    return bool(shape_of(cells)[0]) or {"x", "y"} <= keys or bool(keys & {"box", "bbox", "xyxy"})


def rows_of(records: Sequence[Mapping[str, Any]]) -> list[Row]:
    """Makes a table of JSON records. The header is row 0, so that a row's number is a record's."""
    header = list(dict.fromkeys(key for record in records for key in record))
    cells = ([cell_text(record.get(key)) for key in header] for record in records)
    return [Row(number, row) for number, row in enumerate([header, *cells]) if any(row)]


def read(path: Path, rows: list[Row]) -> BoxList:
    """The first row is the header."""
    header, *body = _unnested([rows[0], *(row for row in rows if row.cells != rows[0].cells)])
    body = _without_totals(body, shape_of(header.cells)[0])
    columns = _Columns(path, header.cells, body)
    boxes: Boxes = {}
    names: dict[str, str] = {}
    for row in body:
        with reading(path, f"line {row.number}", "Correct or remove the line."):
            if any(row.cells[len(header.cells) :]):
                raise ValueError("it has more cells than the header")
            if box := columns.box(row):
                boxes.setdefault(columns.place(row), []).append(box)
                if box.category and (name := _cell(row, columns.class_name)):
                    names.setdefault(box.category, name)
    check_thousands(path, body, columns.shape)
    if all(max(box.corners) <= LARGEST_FRACTION for found in boxes.values() for box in found):
        boxes = {at: [box._replace(in_shares=True) for box in found] for at, found in boxes.items()}
    frames = {place.frame for place in boxes} - {None}
    title = _cell(header, columns.frame)
    first = 0 if 0 in frames or _key(title).endswith(("index", "idx")) else 1
    note = f"The column {title!r} of {path} is taken to count frames from {first}."
    notes = (note,) if frames and 0 not in frames else ()
    return BoxList(path, counted_from_one(boxes, first), names, notes=notes)


def _without_totals(body: list[Row], shape: tuple[int, ...]) -> list[Row]:
    """Drops the rows that a spreadsheet adds: those named as totals, and a last row of sums."""
    rows = [row for row in body if not _TOTALS.fullmatch(_key(next(filter(None, row.cells), "")))]
    if len(rows) < 3 or any(is_image_name(cell) or is_video(cell) for cell in rows[-1].cells):
        return rows
    with suppress(ValueError):
        columns = ([number(_cell(r, i) or "0", decimal_comma=True) for r in rows] for i in shape)
        if all(math.isclose(sum(c[:-1]), c[-1], rel_tol=1e-4) for c in columns):
            return rows[:-1]
    return rows


class _Columns:
    """Which column holds what. None stands for a column that the table lacks."""

    def __init__(self, path: Path, header: list[str], body: list[Row]) -> None:
        self._path, self._header, self._keys = path, header, list(map(_key, header))
        self.shape, self._corners = shape_of(header)
        if not self.shape:
            raise DropnetError(
                f"{path} does not say what its boxes' numbers mean: some detectors give the "
                "centre, and others a corner. Head the columns left,top,width,height or "
                "x_centre,y_centre,width,height or x1,y1,x2,y2."
            )
        for index in self.shape:
            self._matching(self._keys[index])
        self._source = self._source_among(body)
        self._class, self.class_name = self._classes_among(body)
        self.frame = self._first(_FRAME, but=self._source)
        self._confidence = self._first(_CONFIDENCE)
        # Beside frames, a plain id follows an object through them, as in MOT.
        self._track = self._first(_TRACK, *([] if self.frame is None else ["(object|obj)?id"]))
        self._id = self._first("boxid", "id")
        self._recordings = [i for i in self._matching(RECORDING_HEADING) if i != self._source]

    def place(self, row: Row) -> Place:
        name, frame = _cell(row, self._source), _cell(row, self.frame)
        if self._source is not None and not name:
            raise ValueError(f"it has no {self._header[self._source]}")
        if self.frame is None or is_image_name(name):
            return Place(name)
        if whole_number(frame) < 0:
            raise ValueError(f"there is no frame {frame}")
        return Place(name, whole_number(frame))

    def box(self, row: Row) -> ListedBox | None:
        """An image in which the detector found nothing may have a row without a box."""
        cells = [_cell(row, index) for index in self.shape]
        if not any(cells):
            return None
        if not all(cells):
            raise ValueError(f"it has no {self._header[self.shape[cells.index('')]]}")
        track = track_in(_cell(row, self._track))
        return ListedBox(
            self._corners(*(number(cell, decimal_comma=True) for cell in cells)),
            category=id_in(_cell(row, self._class)) or id_in(_cell(row, self.class_name)),
            box_id=track if self._id == self._track else _cell(row, self._id) or track,
            track_id=track,
            recording=", ".join(_cell(row, index) for index in self._recordings),
            confidence=confidence_in(_cell(row, self._confidence)),
        )

    def _source_among(self, body: list[Row]) -> int | None:
        """Prefers a column that names images, then one that names videos, then a heading."""
        headed = sorted(self._matching(_SOURCE), key=lambda index: self._keys[index] != "source")
        candidates = [*headed, *range(len(self._keys))]
        for fits in (is_image_name, is_video):
            for index in candidates:
                if any(fits(_cell(row, index)) for row in body[:20]):
                    return index
        return next(iter(headed), None)

    def _classes_among(self, body: list[Row]) -> tuple[int | None, int | None]:
        """Returns the column of the classes' numbers, or else of their names, and that of names."""
        columns = sorted(self._matching(_CLASS), key=lambda index: self._keys[index] == "name")
        cells = {i: [id_in(_cell(row, i)) for row in body] for i in columns if i != self._source}
        filled = [index for index in cells if any(cells[index])]
        numbered = [i for i in filled if all(cell.isdecimal() for cell in cells[i] if cell)]
        named = next((index for index in filled if index not in numbered), None)
        if named is None:
            return next(iter(numbered), None), None
        # Numbers count only if each has one name.
        pairs = {index: set(zip(cells[index], cells[named], strict=True)) for index in numbered}
        return next((i for i in numbered if len(pairs[i]) == len(set(cells[i]))), named), named

    def _matching(self, pattern: str) -> list[int]:
        found = [index for index, key in enumerate(self._keys) if re.fullmatch(pattern, key)]
        for index in found:
            if self._keys.count(self._keys[index]) > 1:
                name = self._header[index]
                raise DropnetError(f"{self._path} has two columns named {name}. Keep one.")
        return found

    def _first(self, *patterns: str, but: int | None = None) -> int | None:
        found = (index for pattern in patterns for index in self._matching(pattern))
        return next((index for index in found if index != but), None)


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _cell(row: Row, index: int | None) -> str:
    return row.cells[index] if index is not None and index < len(row.cells) else ""


def shape_of(header: Sequence[str]) -> tuple[tuple[int, ...], Callable[..., Corners]]:
    """Returns the four columns that place a box, if any, and what turns them into corners."""
    keys = list(map(_key, header))

    def column(pattern: str) -> int:
        # `bbox_width` comes before `width`, which may be the image's.
        forms = (f"(bbox|box|bb)({pattern})", pattern)
        found = (i for form in forms for i, key in enumerate(keys) if re.fullmatch(form, key))
        return next(found, -1)

    shapes = ((tuple(map(column, patterns)), corners) for patterns, corners in _SHAPES.items())
    return next((shape for shape in shapes if min(shape[0]) >= 0), ((), checked))


def _unnested(rows: list[Row]) -> list[Row]:
    """Adds four columns for a box in one cell: `{'x1': 2, ...}`, or a list under `xyxy`."""
    header, *body = rows
    keys = list(map(_key, header.cells))
    index = next((i for i, key in enumerate(keys) if key in ("box", "bbox", "xyxy")), None)
    if index is None or shape_of(keys)[0]:
        return rows

    def fields(cell: str) -> dict[str, str]:
        if keys[index] != "xyxy":
            return dict(_NESTED.findall(cell))
        values = cell.strip("[]()").replace(",", " ").split()
        return dict(zip(("x1", "y1", "x2", "y2"), values, strict=False))

    nested = [fields(_cell(row, index)) for row in body]
    titles = list(next(filter(None, nested), ()))
    added = [titles, *([found.get(title, "") for title in titles] for found in nested)]
    return [Row(row.number, [*new, *row.cells]) for row, new in zip(rows, added, strict=True)]
