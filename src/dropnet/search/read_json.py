"""Reads JSON Lines results."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from dropnet.errors import DropnetError
from dropnet.results import Result
from dropnet.search.block import (
    NO_RECORD,
    Block,
    check_names,
    check_scores,
    checked,
    decisions_of,
    span_of,
    unreliable_in,
)
from dropnet.tagging.journal import read_models

_BYTES_IN_BLOCK = 2**18
_DECODER = msgspec.json.Decoder(Result)
_BLANK = Result("")


def read(path: Path, names: Sequence[str]) -> Iterator[Block]:
    """A wrong name is refused only at the end, since a later record may be another model's."""
    unreliable = unreliable_in(read_models(path))
    attributes: dict[str, float] = {}
    with path.open("rb") as file:
        first = 1
        while lines := file.readlines(_BYTES_IN_BLOCK):
            if first == 1:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            results = _decode(path, first, lines)
            if not attributes or not attributes.keys() >= {*names}:
                for result in results:
                    attributes.update(result.scores or ())
                _check_vectors(path, first, results)
            block = block_of(results, names, unreliable)
            check_scores(block, f"{path}, line", first)
            yield block._replace(cut_off=len(results) < len(lines))
            first += len(lines)
    if attributes:
        check_names(names, attributes)


def _check_vectors(path: Path, first: int, results: list[Result]) -> None:
    """The order of the scores names the vector's members, and `jq -S` changes it."""
    for number, result in enumerate(results, first):
        if result.vector and False in map(decisions_of(result).get, result.tags or ()):
            raise DropnetError(
                f"{path}, line {number}: its vector lacks one of its tags, so the scores were "
                "sorted or the record was edited. Give the file as dropnet tag wrote it, or "
                "correct both tags and vector."
            )


def _decode(path: Path, first: int, lines: list[bytes]) -> list[Result]:
    """Gives a record for each line, but for a last one that was cut off."""
    results: list[Result] = []
    for number, line in enumerate(lines, first):
        try:
            results.append(_BLANK if line.isspace() else checked(_DECODER.decode(line)))
        except NO_RECORD as error:
            is_unfinished = line.startswith(b"{") and b"\n" not in line and b"\r" not in line
            if is_unfinished and type(error) is msgspec.DecodeError:
                break
            advice = (
                "Give a file from dropnet tag: JSON Lines in UTF-8, .csv or .parquet."
                if number == 1
                else "Correct or remove the line."
            )
            raise DropnetError(
                f"{path}, line {number}: this is no result record ({error}). {advice}"
            ) from error
    return results


def _known_score(result: Result, name: str) -> float | None:
    return None if result.unknown and name in result.unknown else result.scores.get(name)


def block_of(
    results: list[Result], names: Sequence[str], unreliable: frozenset[str] | None
) -> Block:
    scored = [bool(r.scores) and not (r.tags is None or r.withheld or r.error) for r in results]
    rows = list(zip(scored, results, strict=True))
    # `tags` leaves out the subjective and unusable attributes, and `vector` has them all.
    positives = [
        [*compress(r.scores, r.vector)] if r.vector else r.tags or ()
        for r in (results if names else ())
    ]
    return Block(
        np.array(scored, bool),
        np.array([result.error is not None for result in results], bool),
        {n: np.array([n in found for found in positives], bool) for n in names},
        {n: np.array([_known_score(r, n) if ok else None for ok, r in rows], float) for n in names},
        sources=lambda chosen: [results[row].source for row in chosen.tolist()],
        records=lambda chosen: [results[row] for row in chosen.tolist()],
        spans=lambda chosen: np.array([span_of(results[row]) for row in chosen.tolist()], float),
        unreliable=unreliable,
    )
