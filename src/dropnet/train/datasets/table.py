"""A CSV label table: image paths in the first column, then one column for each attribute."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dropnet.arrays import Labels
from dropnet.errors import DropnetError
from dropnet.images import SUFFIXES
from dropnet.spec import DataSource, Vocabulary
from dropnet.train.datasets.labelled import DataSet, LabelledCrops

_IDENTITY_COLUMNS = ("person_id", "identity", "track")
_UNKNOWN = ("", "nan", "na", "n/a", "#n/a", "null", "?")
_VALUES = {
    **dict.fromkeys(("1", "+1", "yes", "y", "true"), 1.0),
    **dict.fromkeys(("0", "-1", "no", "n", "false"), 0.0),
    **dict.fromkeys(_UNKNOWN, np.nan),
}
_ZERO_DECIMALS = re.compile(r"(?<=\d)([.,]0+)?(e\+0+)?$")  # 1.0, or 1.00e+00 from NumPy


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]


def read(path: Path) -> DataSet:
    header, rows = _header_and_rows(path)
    columns = _name_columns(path, header, rows)
    identity = [name for name in columns if re.sub(r"[ -]", "_", name.lower()) in _IDENTITY_COLUMNS]
    attributes = {name: index for name, index in columns.items() if name not in identity}
    if len(identity) > 1:
        raise DropnetError(f"{path} has several identity columns: {', '.join(identity)}. Keep one.")
    if not attributes:
        raise DropnetError(f"{path} has no attribute columns after the images' column.")
    source = DataSource(path.name, credit="The model's trainer", terms="")
    return DataSet(
        LabelledCrops(
            Vocabulary(tuple(attributes), {}),
            _image_paths(path, rows),
            _labels(path, rows, attributes),
            [_identity(row.cells[columns[identity[0]]]) if identity else "" for row in rows],
            (source,),
        )
    )


def _header_and_rows(path: Path) -> tuple[_Row, list[_Row]]:
    """The header is the row above the first image, so a title above it does no harm."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DropnetError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    for separator in "\t;,":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise DropnetError(f"{path}, line {reader.line_num}: {error}.") from error
        rows = [row for row in rows if any(row.cells)]
        first = next((index for index, row in enumerate(rows) if _names_an_image(row)), None)
        if first == 0:
            raise DropnetError(f"{path} needs a header row above line {rows[0].line}.")
        if first:
            # A row of labels is no header, even if its image's name is mistyped.
            while first > 1 and _holds_a_label(rows[first - 1]):
                first -= 1
            _check_one_header(path, rows[:first])
            return rows[first - 1], rows[first:]
    raise DropnetError(
        f"{path} has no row with an image's file name (like a.jpg) in the first column and "
        "labels after it."
    )


def _holds_a_label(row: _Row) -> bool:
    return any(_VALUES.get(_plain(cell)) in (0, 1) for cell in row.cells)


def _check_one_header(path: Path, above: list[_Row]) -> None:
    *titles, header = above
    for title in titles:
        if sum(map(bool, title.cells)) >= max(sum(map(bool, header.cells)), 2):
            raise DropnetError(
                f"{path}: lines {title.line} and {header.line} could both be the header. Keep one."
            )


def _identity(cell: str) -> str:
    return "" if _plain(cell) in _UNKNOWN else _plain(cell)


def _names_an_image(row: _Row) -> bool:
    return len(row.cells) > 1 and Path(row.cells[0]).suffix.lower() in SUFFIXES


def _name_columns(path: Path, header: _Row, rows: list[_Row]) -> dict[str, int]:
    columns = {name: index for index, name in enumerate(header.cells) if index and name}
    for name, count in Counter(filter(None, header.cells[1:])).items():
        if count > 1:
            raise DropnetError(f"{path}, line {header.line}: two columns are named {name!r}.")
    named = {0, *columns.values()}
    for row in rows:
        if len(row.cells) <= max(named):
            raise DropnetError(
                f"{path}, line {row.line}: {len(row.cells)} cells, but the header has "
                f"{max(named) + 1}. Leave a cell empty for an unknown label."
            )
        for index, cell in enumerate(row.cells):
            if cell and index not in named:
                raise DropnetError(
                    f"{path}, line {row.line}: column {index + 1} holds {cell!r}, but has no "
                    f"name in the header (line {header.line})."
                )
    return columns


def _image_paths(path: Path, rows: list[_Row]) -> list[Path]:
    lines: dict[Path, int] = {}
    for row in rows:
        if not _names_an_image(row):
            raise DropnetError(f"{path}, line {row.line}: {row.cells[0]!r} is no image's name.")
        image = path.parent / row.cells[0].replace("\\", "/")
        if lines.setdefault(image, row.line) != row.line:
            raise DropnetError(
                f"{path}: lines {lines[image]} and {row.line} both label {row.cells[0]}. Keep one."
            )
    return list(lines)


def _labels(path: Path, rows: list[_Row], attributes: dict[str, int]) -> Labels:
    labels = np.empty((len(rows), len(attributes)), np.float32)
    first_seen: dict[str, str] = {}
    for row, values in zip(rows, labels, strict=True):
        for column, (name, index) in enumerate(attributes.items()):
            value = _plain(row.cells[index])
            if value not in _VALUES:
                raise DropnetError(
                    f"{path}, line {row.line}, column {name!r}: {row.cells[index]!r} is not a "
                    "label. Use 1 or 0, yes or no, or a blank for unknown, and remove columns "
                    "that are not attributes."
                )
            if value not in first_seen:
                first_seen[value] = f"line {row.line}, column {name!r}"
            values[column] = _VALUES[value]
    if "0" in first_seen and "-1" in first_seen:
        raise DropnetError(
            f"{path} holds both 0 ({first_seen['0']}) and -1 ({first_seen['-1']}), and either "
            "could mean unknown. Leave unknown labels blank."
        )
    return labels


def _plain(cell: str) -> str:
    return _ZERO_DECIMALS.sub("", cell.lower().replace("\N{MINUS SIGN}", "-"))
