"""Splits a CSV result file into cells, also after a spreadsheet has saved it or a kill cut it."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
from pyarrow import csv as arrow_csv

from dropnet.errors import DropnetError
from dropnet.search.block import BLOCK_BYTES

_NEEDED = ("source", "withheld", "error")
_LINES_ABOVE_HEADER = 20
_LINES_IN_CELL = 1000


class Rows(NamedTuple):
    cells: Any  # an Arrow table of text, with the header's names
    first: int  # the first row's number, as a spreadsheet shows it
    cut_off: bool


def read_rows(path: Path) -> Iterator[Rows]:
    # A kill may cut a character in two, which is no fault until its row is used.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        first = 1
        try:
            header, separator, first = _read_header(path, file)
            yield Rows(pa.schema(dict.fromkeys(header, pa.string())).empty_table(), first, False)
            while lines := file.readlines(BLOCK_BYTES):
                cut_off = _end_on_whole_row(lines, file, separator, len(header))
                cells = _parse(lines, header, separator)
                yield Rows(cells, first, cut_off)
                first += len(cells)
        except UnicodeError as error:
            raise DropnetError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
        except (ValueError, csv.Error) as error:
            raise DropnetError(f"{path}, from row {first} on: {error}.") from error


def _read_header(path: Path, file: TextIO) -> tuple[list[str], str, int]:
    for number in range(1, _LINES_ABOVE_HEADER + 1):
        line = file.readline(csv.field_size_limit()).replace("\0", "?")
        for separator in ",;\t":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [_column_name(cell) or f"({index})" for index, cell in enumerate(cells)]
            if set(_NEEDED) <= set(header):
                if twice := [name for name, count in Counter(header).items() if count > 1]:
                    raise DropnetError(f"{path} has two columns named {twice[0]}. Keep one.")
                return header, separator, number + 1
    raise DropnetError(
        f"{path} has no header with the columns {', '.join(_NEEDED)}. Give a file from dropnet "
        "tag. In a spreadsheet, keep its columns and save it as 'CSV UTF-8'."
    )


def _column_name(cell: str) -> str:
    kind, dot, name = cell.strip().partition(".")
    return kind.lower() + dot + name


def _end_on_whole_row(lines: list[str], file: TextIO, separator: str, width: int) -> bool:
    """Adds the rest of a cell that spans lines. Drops a row that was cut off, and says so."""
    in_quotes = "".join(lines).count('"') % 2
    more = islice(file, _LINES_IN_CELL)
    while in_quotes and (line := next(more, "")):
        lines.append(line)
        in_quotes ^= line.count('"') % 2
    cut_off = not lines[-1].endswith(("\n", "\r")) and bool(
        in_quotes or len(next(csv.reader(lines[-1:], delimiter=separator))) < width
    )
    if cut_off:
        in_quotes ^= lines.pop().count('"') % 2
    if in_quotes:
        raise ValueError("a quote is not closed")
    return cut_off


def _parse(lines: list[str], header: list[str], separator: str) -> Any:
    def table(text: str) -> Any:
        return arrow_csv.read_csv(
            pa.py_buffer(text.encode() or b"\n"),
            arrow_csv.ReadOptions(use_threads=False, column_names=header),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(header, pa.string())
            ),
        )

    try:
        return table("".join(lines))
    except pa.ArrowInvalid:  # Some programs leave out a row's last cells if they are empty.
        return table(_of_equal_width(lines, separator, len(header)))


def _of_equal_width(lines: list[str], separator: str, width: int) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    for cells in csv.reader(lines, delimiter=separator):
        if any(cells[width:]):
            raise ValueError(f"the row of {cells[0]!r} has more cells than the header")
        writer.writerow(cells[:width] + [""] * (width - len(cells)))
    return text.getvalue()
