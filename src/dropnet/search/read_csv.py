"""Reads CSV results, also after a spreadsheet has saved them or a kill has cut them off."""

import csv
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import msgspec
import numpy as np

from dropnet.arrays import Floats, Indices
from dropnet.errors import DropnetError
from dropnet.formats.tables import Header, from_text, read_header
from dropnet.model.spec import CROP_ATTRIBUTE, HIDDEN_MARKS
from dropnet.results import Result, Track
from dropnet.search.block import NO_RECORD, Block, check_names, checked, span_of
from dropnet.tagging.journal import read_models

_ROWS_IN_BLOCK = 256
_NEEDED = ("source", "withheld", "error")
_CORNERS = ("x1", "y1", "x2", "y2")
_ADVICE = "If a spreadsheet changed it, search the file as dropnet tag wrote it."
_log = logging.getLogger("dropnet")


def read(path: Path, names: Sequence[str]) -> Iterator[Block]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header = read_header(file, lambda cells: {*_NEEDED} <= {*map(str.lower, cells)})
            if header is None:
                raise DropnetError(
                    f"{path} has no header with the columns {', '.join(_NEEDED)}. Give a file from "
                    "dropnet tag. In a spreadsheet, keep its columns and save it as 'CSV UTF-8'."
                )
            table, rows = _Table.of(path, header), _Rows(path, file, header)
            check_names(names, table.attributes)
            first, remaining = header.number + 1, iter(rows)
            while some := list(islice(remaining, _ROWS_IN_BLOCK)):
                yield table.block(some, first, names)
                first += len(some)
            yield table.block([], first, names)._replace(cut_off=rows.cut_off)
    except UnicodeError as error:
        raise DropnetError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


def _column_name(cell: str, attributes: Collection[str]) -> str:
    """A heading as dropnet wrote it, whatever case it has now. `attributes` are the known ones."""
    kind, dot, name = cell.partition(".")
    if name not in attributes:
        alike = (known for known in attributes if _plain(known) == _plain(name))
        name = next(alike, name.lower() if cell.isupper() or cell.istitle() else name)
    return kind.lower() + dot + name


def _plain(text: str) -> str:
    """What is left of a name when it is retyped as words."""
    return text.lower().replace(" ", "_")


class _Rows:
    """Yields the rows below the header, at its width. Afterwards `cut_off` tells if the last one
    was left out as unfinished.
    """

    def __init__(self, path: Path, file: TextIO, header: Header) -> None:
        self._path, self._file, self._header = path, file, header
        self._in_last_line = self.cut_off = False

    def __iter__(self) -> Iterator[list[str]]:
        number, width = self._header.number, len(self._header.cells)
        reader = csv.reader(
            self._lines(), delimiter=self._header.separator, skipinitialspace=True, strict=True
        )
        lines_read = 0
        try:
            for cells in reader:
                if self._in_last_line and len(cells) < width:
                    self.cut_off = any(cells)
                    return
                if any(cells[width:]):
                    raise csv.Error("it has more cells than the header")
                # Some programs leave out a row's last cells if they are empty.
                yield cells if len(cells) >= width else cells + [""] * (width - len(cells))
                number, lines_read = number + 1, reader.line_num
        except csv.Error as error:
            self.cut_off = self._in_last_line and reader.line_num == lines_read + 1
            if not self.cut_off:
                message = f"{self._path}, row {number + 1}: {error}. Check its quotes."
                raise DropnetError(message) from error
        except UnicodeDecodeError as error:
            self.cut_off = error.reason == "unexpected end of data"  # within a character
            if not self.cut_off:
                raise

    def _lines(self) -> Iterator[str]:
        for line in self._file:
            self._in_last_line = line[-1] not in "\r\n"
            yield line


@dataclass(frozen=True)
class _Table:
    """Turns rows of text into blocks."""

    path: Path
    columns: dict[str, int]
    attributes: list[str]
    shown: set[str]  # A 1 in their column makes a tag, whatever the column `tags` lists.

    @classmethod
    def of(cls, path: Path, header: Header) -> "_Table":
        models = read_models(path)
        known = [name for model in models for name in model.attributes]
        names = [_column_name(cell, known) for cell in header.cells]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise DropnetError(f"{path} has two columns named {twice[0]}. Keep one.")
        attributes = [name.removeprefix("tag.") for name in names if name.startswith("tag.")]
        attributes = [name for name in attributes if f"score.{name}" in names]
        if not attributes:
            raise DropnetError(f"{path} lacks the columns tag.NAME and score.NAME. {_ADVICE}")
        # In a file without the column `unreliable`, `tags` left no attribute out.
        shown = set() if "unreliable" in names else set(attributes)
        if not (shown or models or "tags" in names):
            shown = set(attributes)
            _log.warning(f"{path} lacks the column tags, so subjective attributes become tags too.")
        for model in models:
            hidden = [name for name, marks in model.marks.items() if HIDDEN_MARKS & {*marks}]
            shown.update(name for name in model.attributes if name not in hidden)
        columns = {name: index for index, name in enumerate(names)}
        return cls(path, columns, attributes, shown - {CROP_ATTRIBUTE})

    def block(self, rows: list[list[str]], first: int, names: Sequence[str]) -> Block:
        """`first` is the number of the first row, as a spreadsheet shows it."""
        source, withheld, error = (self.columns[name] for name in _NEEDED)
        scored = [bool(r[source].strip()) and not (r[withheld] + r[error]).strip() for r in rows]
        tagged, scores = {}, {}
        for name in names:
            pairs = np.full((len(rows), 2), np.nan)
            chosen = np.flatnonzero(scored).tolist()
            found = [self._decision(rows[row], first + row, name) for row in chosen]
            pairs[chosen] = np.array([pair or (None, None) for pair in found], float).reshape(-1, 2)
            tags = pairs[:, 0]
            tagged[name], scores[name] = tags == 1, np.where(np.isnan(tags), np.nan, pairs[:, 1])

        def spans(chosen: Indices) -> Floats:
            places = (self._place(rows[row], first + row) for row in chosen.tolist())
            return np.array(list(map(span_of, places)), float)

        unreliable = None
        if (column := self.columns.get("unreliable")) is not None:
            lists = {row[column] for row in rows}
            unreliable = frozenset(name for cell in lists for name in _names_in(cell))
        return Block(
            np.array(scored, bool),
            np.array([bool(row[error].strip()) for row in rows], bool),
            tagged,
            scores,
            sources=lambda chosen: [self._source(rows[row]) for row in chosen.tolist()],
            records=lambda chosen: [self._record(rows[r], first + r) for r in chosen.tolist()],
            spans=spans,
            unreliable=unreliable,
        )

    def _source(self, row: list[str]) -> str:
        return row[self.columns["source"]].removeprefix("./")

    def _cell(self, row: list[str], column: str) -> str:
        return row[self.columns[column]].strip() if column in self.columns else ""

    def _decision(self, row: list[str], number: int, name: str) -> tuple[int | None, float] | None:
        """One attribute's tag, which is None where it is unknown, and its score.

        There are neither if it belongs to another of the file's models.
        """
        columns = f"tag.{name}", f"score.{name}"
        texts = row[self.columns[columns[0]]], row[self.columns[columns[1]]]
        tag, score = map(_number, texts)
        if tag in (0, 1) and 0 <= score <= 1:
            return int(tag), score
        if score == 0 and not texts[0].strip():
            return None, score
        if self._cell(row, "model") and not "".join(texts).strip():
            return None
        wrong, rule = (1, "from 0 to 1") if tag in (0, 1) else (0, "0 or 1")
        raise DropnetError(
            f"{self.path}, row {number}: {columns[wrong]} is {texts[wrong]!r}, and must be {rule}. "
            + _ADVICE
        )

    def _record(self, row: list[str], number: int) -> Result:
        decisions = {n: pair for n in self.attributes if (pair := self._decision(row, number, n))}
        listed = _names_in(_plain(self._cell(row, "tags")))
        positive = (name for name, (tag, _) in decisions.items() if tag)
        return msgspec.structs.replace(
            self._place(row, number),
            tags=[name for name in positive if name in self.shown or _plain(name) in listed],
            vector=[tag or 0 for tag, _ in decisions.values()],
            unknown=[name for name, (tag, _) in decisions.items() if tag is None] or None,
            scores={name: score for name, (_, score) in decisions.items()},
        )

    def _place(self, row: list[str], number: int) -> Result:
        """The record without its tags and scores."""

        def text(column: str) -> str | None:
            return from_text(self._cell(row, column)) or None

        def decimal(column: str) -> str | None:
            return self._cell(row, column).replace(",", ".") or None

        track: dict[str, object] = {
            field: (decimal if field in ("start", "end") else text)(f"track.{field}")
            for field in Track.__struct_fields__
        }
        record = {
            "source": self._source(row),
            "box": list(map(text, _CORNERS)) if any(map(text, _CORNERS)) else None,
            "track": track if any(track.values()) else None,
            **{name: text(name) for name in ("rotate", "recording", "box_id", "frame")},
            **{name: text(name) for name in ("model", "person")},
            **{name: decimal(name) for name in ("confidence", "time")},
        }
        try:
            if crossings := text("track.crossings"):
                track["crossings"] = msgspec.json.decode(crossings)
            return checked(msgspec.convert(record, Result, strict=False))
        except NO_RECORD as error:
            raise DropnetError(f"{self.path}, row {number}: {error}. {_ADVICE}") from error


def _number(cell: str) -> float:
    """NaN where there is none. No tag or score is over 1, so a comma is a decimal mark."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return float("nan")


def _names_in(cell: str) -> list[str]:
    return [name for name in from_text(cell.strip()).split("|") if name]
