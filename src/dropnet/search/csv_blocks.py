"""Reads CSV results."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dropnet.arrays import Decisions, Indices, Scores
from dropnet.errors import DropnetError
from dropnet.results import Result, Track
from dropnet.search.block import NO_RECORD, Block, check_names, checked
from dropnet.search.csv_rows import Rows, read_rows

_FORMULA_GUARD = re.compile(r"^'(?=[=+\-@\s])")
_NUMBER = r"^(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$"
_CORNERS = ("x1", "y1", "x2", "y2")
_ADVICE = "If a spreadsheet changed it, search the file as dropnet tag wrote it."


def read(path: Path, names: Sequence[str]) -> Iterator[Block]:
    for rows in read_rows(path):
        header = rows.cells.column_names
        attributes = [name.removeprefix("tag.") for name in header if name.startswith("tag.")]
        attributes = [name for name in attributes if f"score.{name}" in header]
        if not attributes:
            raise DropnetError(f"{path} lacks the columns tag.NAME and score.NAME. {_ADVICE}")
        check_names(names, attributes)
        yield _block(path, rows, names, attributes)


def _block(path: Path, rows: Rows, names: Sequence[str], attributes: list[str]) -> Block:
    cells = rows.cells
    judged = ~_is_empty(cells["source"]) & _is_empty(cells["withheld"]) & _is_empty(cells["error"])

    def numbers(column: str, chosen: Indices) -> Scores:
        values = _numbers(cells[column].take(chosen))
        is_tag = column.startswith("tag.")
        fits = (values == 0) | (values == 1) if is_tag else values <= 1
        for row in chosen[judged[chosen] & ~fits][:1]:
            raise DropnetError(
                f"{path}, row {rows.first + row}: {column} is {cells[column][row].as_py()!r}, and "
                f"must be {'0 or 1' if is_tag else 'from 0 to 1'}. {_ADVICE}"
            )
        return values

    def sources(chosen: Indices) -> list[str]:
        return [source.removeprefix("./") for source in cells["source"].take(chosen).to_pylist()]

    def records(chosen: Indices) -> list[Result]:
        vectors = np.column_stack([numbers(f"tag.{name}", chosen) for name in attributes])
        scores = np.column_stack([numbers(f"score.{name}", chosen) for name in attributes])
        others = [name for name in cells.column_names if not name.startswith(("tag.", "score."))]
        places, results = cells.select(others).take(chosen).to_pylist(), []
        for index, source in enumerate(sources(chosen)):
            vector = vectors[index].astype(int).tolist()
            record = {
                "source": source,
                "tags": [name for name, yes in zip(attributes, vector, strict=True) if yes],
                "vector": vector,
                "scores": dict(zip(attributes, scores[index].tolist(), strict=True)),
            }
            try:
                result = msgspec.convert(record | _place(places[index]), Result, strict=False)
                results.append(checked(result))
            except NO_RECORD as error:
                number = rows.first + chosen[index]
                raise DropnetError(f"{path}, row {number}: {error}. {_ADVICE}") from error
        return results

    every = np.arange(len(cells))
    tagged = {name: numbers(f"tag.{name}", every) == 1 for name in names}
    scores = {name: numbers(f"score.{name}", every) for name in names}
    return Block(judged, tagged, scores, sources, records, rows.cut_off)


def _is_empty(column: Any) -> Decisions:
    return np.array(pc.equal(pc.utf8_trim_whitespace(column), ""), bool)


def _numbers(column: Any) -> Scores:
    """NaN where there is none. No tag or score is over 1, so a comma is a decimal mark."""
    text = pc.replace_substring(pc.utf8_trim_whitespace(column), ",", ".")
    return np.array(
        pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
    )


def _place(row: dict[str, str]) -> dict[str, object]:
    """The fields that place a crop, with their numbers still as text."""

    def whole(name: str) -> str | None:
        return row.get(name, "").strip() or None

    def decimal(name: str) -> str | None:
        return row.get(name, "").strip().replace(",", ".") or None

    track = {
        field: (decimal if field in ("start", "end") else whole)(f"track.{field}")
        for field in Track.__struct_fields__
    }
    return {
        "box": list(map(whole, _CORNERS)) if any(map(whole, _CORNERS)) else None,
        "box_id": _FORMULA_GUARD.sub("", row.get("box_id", "").strip()) or None,
        "confidence": decimal("confidence"),
        "frame": whole("frame"),
        "time": decimal("time"),
        "track": track if any(track.values()) else None,
    }
