"""Reads a result file in blocks, so that memory does not grow with its length."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec import msgpack

from dropnet.errors import DropnetError
from dropnet.files import journal_path
from dropnet.results import Reason, Result
from dropnet.search import read_csv, read_json
from dropnet.search.block import Block
from dropnet.tagging.storage import is_url

_RECORDS_TO_LOOK_AT = 256  # Several, since a file may mix the records of two models.


def read_blocks(path: Path, names: Sequence[str], *, embeddings: bool = False) -> Iterator[Block]:
    """`names` are the attributes whose tags and scores are needed."""
    check_is_there(path)
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return read_csv.read(path, names)
        case ".parquet":
            from dropnet.search import read_parquet  # Here, since Arrow is slow to import.

            return read_parquet.read(path, names, embeddings=embeddings)
    return read_json.read(path, names)  # What `dropnet tag` printed may be saved under any name.


@dataclass
class Records:
    """Yields a file's records. An error or a withheld one gets only its source and its kind."""

    blocks: Iterable[Block]
    unscored: int = 0
    unreliable: frozenset[str] | None = None
    cut_off: bool = False

    def __iter__(self) -> Iterator[Result]:
        for block in self.blocks:
            self.cut_off = block.cut_off
            if block.unreliable is not None:
                self.unreliable = block.unreliable.union(self.unreliable or ())
            yield from block.records(np.flatnonzero(block.scored))
            rows = np.flatnonzero(~block.scored)
            for source, failed in zip(block.sources(rows), block.failed[rows], strict=True):
                if source.strip():
                    self.unscored += 1
                    yield Result(source, error=Reason("", "") if failed else None)


def grouped(
    records: Iterable[Result],
    group_of: Callable[[Result], object],
    track_of: Callable[[Result], object] = lambda record: None,
) -> Iterator[list[Result]]:
    """Groups records that may stand in any order, in a temporary file. A key of None joins nothing.

    Of a track's records it keeps the last, which has the most frames.
    """

    def row(record: Result) -> tuple[object, ...]:
        track = record.track
        keys = (key and repr(key) for key in (track_of(record), group_of(record)))
        return *keys, track and track.frames + (track.state == "ended"), msgpack.encode(record)

    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE records (track UNIQUE, key, age, record)")
            database.executemany(
                "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (track) DO UPDATE SET "
                "key = excluded.key, age = excluded.age, record = excluded.record "
                "WHERE excluded.age >= age",
                map(row, records),
            )
            rows = database.execute(
                "SELECT coalesce(key, rowid), record FROM records ORDER BY key, rowid"
            )
            for _, group in groupby(rows, lambda found: found[0]):
                yield [msgpack.decode(record, type=Result) for _, record in group]
    except sqlite3.OperationalError as error:
        raise DropnetError(f"Make room in the temporary folder: {error}.") from error


def has_attribute(path: Path, name: str) -> bool:
    """Whether the file's first scored records have it. A pipe cannot be read twice to tell."""
    if not path.is_fifo():
        for block in read_blocks(path, ()):
            if len(rows := block.scored.nonzero()[0][:_RECORDS_TO_LOOK_AT]):
                return any(name in (record.scores or ()) for record in block.records(rows))
    return False


def check_is_there(path: Path) -> None:
    is_parquet = path.suffix.lower() == ".parquet"
    if is_url(str(path)):
        if not is_parquet:
            raise DropnetError("On S3, find reads only a NAME.parquet from dropnet tag --ray.")
    elif not path.exists() and journal_path(path).exists():
        raise DropnetError(
            f"There is no {path}, only its progress file. Parquet appears when the job ends: "
            "wait for dropnet tag, or repeat its command."
        )
    elif not path.exists() or (path.is_dir() and not is_parquet):
        raise DropnetError(
            f"There is no file {path}. Give a result file of dropnet tag -o, then the attributes."
        )
