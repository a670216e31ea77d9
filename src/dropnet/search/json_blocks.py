"""Reads JSON Lines results."""

import codecs
import math
import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dropnet.errors import DropnetError
from dropnet.results import Reason, Result
from dropnet.search.block import BLOCK_BYTES, NO_RECORD, Block, check_names, check_scores, checked

_WHOLE = msgspec.json.Decoder(Result)
_BLANK = b'{"source": ""}'
_NO_FIELD_NAME = re.compile(r'["\\\x00-\x1f]')  # msgspec refuses these in a struct's field.


def read(path: Path, names: Sequence[str]) -> Iterator[Block]:
    with path.open("rb", buffering=BLOCK_BYTES) as file:
        first, decoder, names_exist = 1, _brief_decoder(names), False
        while lines := file.readlines(BLOCK_BYTES):
            if first == 1:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            block = _block(path, first, lines, names, decoder)
            if not names_exist and block.judged.any():
                (result,) = block.records(np.flatnonzero(block.judged)[:1])
                check_names(names, result.scores or ())
                names_exist = True
            check_scores(block, f"{path}, line", first)
            yield block
            first += len(lines)


def _brief_decoder(names: Sequence[str]) -> msgspec.json.Decoder[Any]:
    """Skips the fields and scores that the search does not look at."""
    fields = {f"score_{index}": name for index, name in enumerate(names)}
    scores: Any = dict[str, float]
    if _fit_for_fields(names):
        scores = msgspec.defstruct(
            "Scores", [(field, float, math.nan) for field in fields], rename=fields, frozen=True
        )
    brief: list[Any] = [
        ("source", str),
        ("tags", tuple[str, ...] | None, None),
        ("scores", scores | None, None),
        ("withheld", Reason | None, None),
        ("error", Reason | None, None),
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Brief", brief, gc=False))


def _fit_for_fields(names: Sequence[str]) -> bool:
    return not any(map(_NO_FIELD_NAME.search, names))


def _score_getter(names: Sequence[str], index: int) -> Callable[[Any], float]:
    if _fit_for_fields(names):
        return attrgetter(f"scores.score_{index}")
    return lambda brief: brief.scores.get(names[index], math.nan)


def _block(
    path: Path,
    first: int,
    lines: list[bytes],
    names: Sequence[str],
    decoder: msgspec.json.Decoder[Any],
) -> Block:
    def whole(row: int) -> Result:
        try:
            return checked(_WHOLE.decode(lines[row]))
        except NO_RECORD as error:
            raise _no_record(path, first + row, error) from error

    briefs, cut_off = [], False
    for line in lines:
        try:
            briefs.append(decoder.decode(_BLANK if line.isspace() else line))
        except NO_RECORD as error:
            is_json = isinstance(error, msgspec.ValidationError)
            cut_off = line.startswith(b"{") and not (is_json or b"\n" in line or b"\r" in line)
            if not cut_off:
                raise _no_record(path, first + len(briefs), error) from error

    judged = np.array(
        [b.scores is not None and not (b.tags is None or b.withheld or b.error) for b in briefs],
        bool,
    )
    tagged, scores = {}, {}
    for index, name in enumerate(names):
        score_of = _score_getter(names, index)
        tagged[name] = np.array([name in (b.tags or ()) for b in briefs], bool)
        scores[name] = np.array([0 if b.scores is None else score_of(b) for b in briefs], float)
    return Block(
        judged,
        tagged,
        scores,
        lambda rows: [briefs[row].source for row in rows.tolist()],
        lambda rows: [whole(row) for row in rows.tolist()],
        cut_off,
    )


def _no_record(path: Path, line: int, error: Exception) -> DropnetError:
    advice = (
        "Give a file from dropnet tag: JSON Lines in UTF-8, .csv or .parquet."
        if line == 1
        else "Correct or remove the line."
    )
    return DropnetError(f"{path}, line {line}: this is no result record ({error}). {advice}")
