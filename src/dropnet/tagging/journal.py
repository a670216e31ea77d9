"""The progress file: a SQLite journal beside a result file, from which a killed job resumes.

It holds the job's fingerprint, the files that are done, and a checksum of the result file. Each
change to the result file is described here first and committed afterwards, so after a kill it is
known what the file may hold.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from dropnet.errors import DropnetError, being_written
from dropnet.files import journal_path
from dropnet.tagging.layout import ModelInfo
from dropnet.tagging.migration import STATEMENTS, TAIL_BYTES

FORMAT_VERSION = len(STATEMENTS)
_APPLICATION_ID = int.from_bytes(b"drop", "big")


class Checksum(NamedTuple):
    length: int = 0
    crc: int = 0

    @classmethod
    def of(cls, file: BinaryIO, limit: float = float("inf")) -> "Checksum":
        """Reads from the file's position to its end, or `limit` bytes."""
        checksum = cls()
        while block := file.read(int(min(2**20, limit - checksum.length))):
            checksum = checksum.extended(block)
        return checksum

    def extended(self, block: bytes) -> "Checksum":
        return Checksum(self.length + len(block), zlib.crc32(block, self.crc))


class FileState(IntEnum):
    """What became of an input file."""

    DONE = 0
    UNREAD = 1  # It is tagged again once it can be read.
    FLAWED = 2  # It has error records that another try would give again.
    UNFINISHED = 3
    RETRY = 4  # The machine failed on it, so every repeat tries it again.


# The errors that deserve another try.
STATE_BY_ERROR = {
    **dict.fromkeys(("unreadable_image", "file_not_found", "image_too_large"), FileState.UNREAD),
    **dict.fromkeys(("unreadable_video", "missing_extra"), FileState.UNREAD),
    "out_of_memory": FileState.RETRY,
}


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @property
    def settings(self) -> dict[str, Any] | None:
        """The job's fingerprint, or None before a job has started."""
        row = self._database.execute("SELECT settings FROM job").fetchone()
        return dict(json.loads(row[0])) if row else None

    @property
    def models(self) -> list[ModelInfo]:
        return msgspec.json.decode(self._one("SELECT models FROM job"), type=list[ModelInfo])

    @property
    def written(self) -> Checksum:
        """The committed part of the result file. The pending rows are not in it."""
        return Checksum(*json.loads(self._one("SELECT written FROM job")))

    @property
    def prepared(self) -> Checksum | None:
        """The file that was about to replace the result file, with the pending rows in it."""
        return self._checksum("announced")

    @property
    def superseded(self) -> Checksum | None:
        """A result file whose rows no longer count. It stays until its successor is whole."""
        return self._checksum("superseded")

    @property
    def tail(self) -> tuple[bytes, int]:
        """The start and the length of the rows that were about to be appended."""
        start, length = self._database.execute("SELECT tail_start, tail_length FROM job").fetchone()
        return start or b"", length or 0

    def start(
        self,
        settings: Mapping[str, Any],
        models: Sequence[ModelInfo],
        header: bytes,
        superseded: Checksum | None,
    ) -> None:
        """Forgets any earlier job."""
        with self._database as database:
            for table in ("job", "images", "log", "pending"):
                database.execute(f"DELETE FROM {table}")
            database.execute(
                "INSERT INTO job (written, settings, superseded, models, folder) "
                "VALUES ('[0, 0]', ?, ?, ?, ?)",
                [
                    json.dumps(settings),
                    superseded and json.dumps(superseded),
                    msgspec.json.encode(models).decode(),
                    bytes(Path.cwd()),
                ],
            )
            database.execute("INSERT INTO pending VALUES (?)", [header])

    def add_pending(self, rows: Iterable[bytes], files: Iterable[bytes]) -> None:
        """Commits rows that will reach the result file later. `files` are from `file_entries`."""
        with self._database as database:
            database.executemany("INSERT INTO pending VALUES (?)", zip(rows))
            database.executemany("INSERT INTO log VALUES (?)", zip(files))

    def pending(self) -> Iterator[bytes]:
        """The pending chunks of rows that are there now, one at a time."""
        rows = self._database.execute("SELECT rowid FROM pending ORDER BY rowid").fetchall()
        return (self._one("SELECT chunk FROM pending WHERE rowid = ?", *row) for row in rows)

    def has_pending(self) -> bool:
        return bool(self._one("SELECT exists(SELECT 1 FROM pending)"))

    def prepare_append(self, start: bytes, length: int) -> None:
        with self._database as database:
            database.execute(
                "UPDATE job SET tail_start = ?, tail_length = ?", [start[:TAIL_BYTES], length]
            )

    def prepare_replace(self, checksum: Checksum) -> None:
        with self._database as database:
            database.execute("UPDATE job SET announced = ?", [json.dumps(checksum)])

    def commit(self, checksum: Checksum, files: Iterable[bytes] = ()) -> None:
        """Notes that the result file now holds the pending rows, and those of `files`."""
        with self._database as database:
            database.execute(
                "UPDATE job SET written = ?, announced = NULL, superseded = NULL, "
                "tail_start = NULL, tail_length = NULL",
                [json.dumps(checksum)],
            )
            database.execute("DELETE FROM pending")
            database.executemany("INSERT INTO log VALUES (?)", zip(files))

    def roll_back(self, kept: Iterable[bytes], forgotten: Iterable[str]) -> None:
        """Forgets some input files. `kept` are all other rows, which become the pending ones."""
        with self._database as database:
            last = self._one("SELECT coalesce(max(rowid), 0) FROM pending")
            database.execute("INSERT INTO pending VALUES (x'')")  # Even no rows are to be written.
            database.executemany("INSERT INTO pending VALUES (?)", zip(kept))
            database.execute("DELETE FROM pending WHERE rowid <= ?", [last])
            database.executemany(
                "DELETE FROM images WHERE path = ?", zip(map(os.fsencode, forgotten))
            )
            database.execute(
                "UPDATE job SET superseded = coalesce(superseded, written), written = '[0, 0]', "
                "announced = NULL"
            )

    def index_files(self) -> None:
        """Brings `has`, `counts` and `outdated` up to date with the files that were logged."""
        with self._database as database:
            for (entries,) in database.execute("SELECT entries FROM log ORDER BY rowid"):
                database.executemany(
                    "INSERT OR REPLACE INTO images VALUES (?, ?, ?)",
                    msgspec.msgpack.decode(entries, type=list[tuple[bytes, str | None, int]]),
                )
            database.execute("DELETE FROM log")

    def has(self, path: str) -> bool:
        return bool(self._one("SELECT count(*) FROM images WHERE path = ?", os.fsencode(path)))

    def counts(self) -> tuple[int, int]:
        """All files, and those among them that have an error record."""
        query = "SELECT count(*), sum(failed > 0) FROM images"
        files, failed = self._database.execute(query).fetchone()
        return files, failed or 0

    def outdated(self, is_readable: Callable[[str], bool]) -> list[str]:
        """Files that are half done, have changed, or deserve another try. Not deleted ones."""
        return [
            os.fsdecode(path)
            for path, stamp, state in self._database.execute("SELECT * FROM images")
            if state == FileState.UNFINISHED
            or stamp_of(path) not in (None if state == FileState.RETRY else stamp, None)
            or (state == FileState.UNREAD and is_readable(os.fsdecode(path)))
        ]

    def _checksum(self, column: str) -> Checksum | None:
        text = self._one(f"SELECT {column} FROM job")
        return Checksum(*json.loads(text)) if text else None

    def _one(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()[0]


def stamp_of(path: str | bytes) -> str | None:
    """The file's size and time, by which a later run sees that it has changed."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path object costs more than the call)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"


def file_entries(files: Iterable[tuple[str, str | None, FileState]]) -> bytes:
    """Encodes paths with their stamps and states, as the journal logs them."""
    return msgspec.msgpack.encode([(os.fsencode(path), stamp, s) for path, stamp, s in files])


def read_models(result_file: Path) -> list[ModelInfo]:
    """The models that wrote a result file, or none if its progress file does not tell."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(_peek(result_file, "models") or b"", type=list[ModelInfo])
    return []


def read_lines(result_file: Path) -> list[str]:
    """The names of the job's `--line` options, if they are known."""
    return [*json.loads(_peek(result_file, "settings") or "{}").get("lines", ())]


def read_folder(result_file: Path) -> str | None:
    """The working folder of the job, from which relative sources start, if it is known."""
    folder = _peek(result_file, "folder")
    return os.fsdecode(folder) if folder else None


def _peek(result_file: Path, column: str) -> Any:
    """Reads a column of the job. Gives None if the progress file is gone, old, empty or in use."""
    uri = f"{journal_path(result_file.resolve()).as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, timeout=0, uri=True)) as database:
        return next(iter(database.execute(f"SELECT {column} FROM job")), [None])[0]
    return None


@contextmanager
def open_journal(result_file: Path) -> Iterator[Journal]:
    """Holds the journal for this process alone."""
    path = journal_path(result_file)
    try:
        with closing(sqlite3.connect(path.absolute(), timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA secure_delete = OFF")  # Some builds overwrite deleted chunks.
            _migrate(database, path)
            database.execute("PRAGMA cache_size = -1024")  # in KiB, whatever the size of a page
            yield Journal(database)
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise being_written(result_file) from error
        raise DropnetError(
            f"{path}: {error}. Make room on its disk, check that you may write there, and repeat "
            "the command."
        ) from error
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        raise DropnetError(
            f"{path} is damaged: {error}. Move it and {result_file.name} away, or choose another "
            "output."
        ) from error


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    """Creates the tables, or brings those of an older format up to date."""

    def pragma(name: str) -> int:
        return int(database.execute(f"PRAGMA {name}").fetchone()[0])

    if pragma("page_count") == 0:
        database.execute("PRAGMA page_size = 16384")  # Parquet's pending rows are large blobs.
        database.execute("PRAGMA auto_vacuum = FULL")
    with database:
        database.execute("BEGIN EXCLUSIVE")
        is_ours = pragma("application_id") == _APPLICATION_ID
        if not is_ours and database.execute("SELECT * FROM sqlite_master").fetchone():
            raise DropnetError(f"{path} is in the way, and is not ours. Choose another output.")
        version = pragma("user_version") if is_ours else 0
        if version > FORMAT_VERSION:
            raise DropnetError(f"A newer dropnet wrote {path}. Upgrade dropnet.")
        for statements in STATEMENTS[version:]:
            for statement in statements:
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
