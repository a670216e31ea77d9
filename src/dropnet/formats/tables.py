"""Reads tables of labels, boxes and results as people save them, and guards cells for writing."""

import csv
import io
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, TextIO

from dropnet.errors import DropnetError
from dropnet.files import read_text

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

WORKBOOKS = (".xlsx", ".xlsm")
MAX_SHEET_CELLS = 10_000_000  # Each takes 32 bytes as the sheet loads, even an empty one.
MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked

# How pandas, R, databases and spreadsheets write a missing value, in lower case.
NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "\\n"})
NO_VALUE |= {"#div/0!", "#name?", "#ref!", "#value!"}

_NOBODY = re.compile(
    r"-1|none|nil|nobody|unknown|no[\W_](id|one|track)|(un|not[\W_])(tracked|assigned|identified)"
)
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_SEPARATORS = "\t;,| "
_SAMPLE_ROWS = 200
_LINES_ABOVE_HEADER = 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)
_FORMULA_START = re.compile(r"'*[=+\-@\s]")
_FILLED_CELL = re.compile(rb'c (?:[^<>]* )?r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')
# Python 3.10 has an older calamine, which always loads them.
_MERGED_CELLS = {"load_merged_cells": True} if sys.version_info >= (3, 11) else {}

RowTest = Callable[[list[str]], bool]


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: list[str]


class Header(NamedTuple):
    number: int
    cells: list[str]
    separator: str


def names_somebody(cell: str) -> bool:
    """Whether the id of a person or a track is a real one, and not a placeholder such as -1."""
    text = cell.lower()
    bare = text.strip("()[]<>")
    return text not in NO_VALUE and not _NOBODY.fullmatch(bare) and any(map(str.isalnum, text))


def as_text(cell: str, guard: str = "'") -> str:
    """Keeps a spreadsheet from reading the cell as a formula. `from_text` undoes it."""
    return guard + cell if _FORMULA_START.match(cell) else cell


def from_text(cell: str) -> str:
    """Removes the apostrophe that `as_text` added, and no other."""
    return cell[1:] if cell[:1] == "'" and _FORMULA_START.match(cell) else cell


def read_header(file: TextIO, is_header: RowTest) -> Header | None:
    """Finds the header and the separator of a text table, and leaves `file` just below it.

    This is for tables that are too large for `read_rows`. None if no line near the top passes.
    """
    for number in range(1, _LINES_ABOVE_HEADER + 1):
        line = file.readline(csv.field_size_limit()).replace("\0", "?")
        for separator in _SEPARATORS:
            for row in _split(line, separator):
                if is_header(row.cells):
                    return Header(number, row.cells, separator)
    return None


def read_rows(path: Path, is_telling: RowTest) -> list[Row]:
    """Returns the rows of a text table or a workbook that hold something, as trimmed text.

    `is_telling` recognises the wanted table by one row, such as its header. It chooses the
    separator of a text file, and the sheet of a workbook.
    """
    suffix = path.suffix.lower()
    if suffix in _OTHER_WORKBOOKS:
        raise DropnetError(f"dropnet does not read {path.suffix} files. Save {path} as .xlsx.")

    def evidence(rows: Iterable[Row]) -> int:
        return sum(is_telling(row.cells) for row in islice(rows, _SAMPLE_ROWS))

    if suffix in WORKBOOKS:
        tables = {name: rows for name, rows in _read_sheets(path).items() if evidence(rows)}
        if len(tables) > 1:
            raise DropnetError(
                f"{path} has a table on several sheets: {', '.join(tables)}. Hide all but one, or "
                "save each as a file of its own."
            )
        return next(iter(tables.values()), [])
    text = read_text(
        path,
        "Excel's plain 'CSV' and 'Unicode Text' are not, so save it as 'CSV UTF-8' or as .xlsx.",
    )
    top = text[: 2**20]
    found = {separator: evidence(_split(top, separator)) for separator in _SEPARATORS}
    # Where no separator gives the wanted table, the commonest one gives the most useful error.
    separator = max(found, key=found.__getitem__ if any(found.values()) else top.count)
    try:
        return list(_split(text, separator, strict=True))
    except csv.Error as error:
        raise DropnetError(f"{path}, {error}. Check its quotes.") from error


def _split(text: str, separator: str, *, strict: bool = False) -> Iterator[Row]:
    """Splits text into rows. Unless it is `strict`, an open quote swallows the rows below it."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            yield from _rows([(start, cells)])
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(f"row {start}: {error}") from error


def _rows(numbered: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Row]:
    for number, raw in numbered:
        cells = list(map(str.strip, raw))
        if "'" in "".join(cells):
            cells = list(map(from_text, cells))
        if any(cells):
            yield Row(number, cells)


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    """Returns the rows of each visible sheet, by its name."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        _check_archive(path)
        with CalamineWorkbook.from_path(path) as book:
            return {
                about.name: _sheet_rows(book.get_sheet_by_name(about.name, **_MERGED_CELLS))
                for about in book.sheets_metadata
                if about.visible == SheetVisibleEnum.Visible
                and about.typ == SheetTypeEnum.WorkSheet
            }
    except (CalamineError, *_ZIP_ERRORS) as error:
        raise DropnetError(
            f"{path} cannot be read ({error}). Copy the table's cells into a new workbook."
        ) from error


def _check_archive(path: Path) -> None:
    """Refuses a huge or damaged workbook. Calamine loads each sheet whole, and skips checksums."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise DropnetError(
                f"{path} unpacks to over {MAX_WORKBOOK_BYTES >> 20} MiB, the limit for a "
                "workbook. Save the table as 'CSV UTF-8', which has no limit."
            )
        for part in parts:  # Reading a part to its end also verifies its checksum.
            with archive.open(part) as xml:
                if any(span > MAX_SHEET_CELLS for span in _spans(xml)):
                    raise DropnetError(
                        f"A sheet of {path} spans over {MAX_SHEET_CELLS:,} cells from A1 on, the "
                        "limit for a workbook. Delete any stray cell far from the table, or save "
                        "the table as 'CSV UTF-8', which has no limit."
                    )


def _spans(sheet: IO[bytes]) -> Iterator[int]:
    """Yields the area that the filled cells span so far, as a sheet's XML is read.

    The size that a sheet states will not do: it may be absent, or count cells that are only styled.
    """
    height, width, overlap = 0, 0, b""
    while block := sheet.read(2**20):
        if cells := _FILLED_CELL.findall(overlap + block):
            columns, rows = map(set, zip(*cells, strict=True))
            height = max(height, *map(int, rows))
            width = max(width, *map(_column_number, columns))
            yield height * width
        overlap = block[-256:]


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)


def _sheet_rows(sheet: "CalamineSheet") -> list[Row]:
    if not (sheet.start and sheet.end):
        return []
    margin = [""] * sheet.start[1]
    filled = {
        index: [*margin, *map(_cell_text, cells)]
        for index, cells in enumerate(sheet.iter_rows())
        if cells.count("") < len(cells)
    }
    # Cells merged downwards, such as one person's identity, count for each of their rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top in filled:
            for index in filter(filled.__contains__, range(top + 1, min(bottom, sheet.end[0]) + 1)):
                filled[index][left : left + 1] = filled[top][left : left + 1]
    return list(_rows((index + 1, cells) for index, cells in filled.items()))


def _cell_text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
