"""Result files that survive a kill, and hold one job's results only."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from dropnet.arrays import Floats
from dropnet.errors import DropnetError, ImageError
from dropnet.files import atomic_write, journal_path, path_text, unfinished_mark
from dropnet.images import decode, is_video
from dropnet.results import Numbers, Result
from dropnet.tagging.fingerprint import check_same_job
from dropnet.tagging.journal import Checksum, Journal, open_journal
from dropnet.tagging.layout import Layout

RowEmbeddings = Sequence[Floats | None]  # one for each record, or none at all


class ResultFile(ABC):
    """A format: how records become rows, and how rows reach the file."""

    def __init__(self, path: Path, layout: Layout, journal: Journal) -> None:
        self.path, self.layout, self.journal = path, layout, journal

    @staticmethod
    @abstractmethod
    def numbers(attributes: Sequence[str]) -> Numbers:
        """Makes a batch's vectors and scores in the form that `encode` takes most quickly.

        `encode` also takes the lists and dictionaries of ordinary records.
        """

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, results: list[Result], embeddings: RowEmbeddings = ()) -> bytes:
        """Makes rows for `add`. Worker processes call it, so it must not use the journal."""

    @abstractmethod
    def add(self, *rows: bytes, files: Sequence[bytes] = ()) -> None:
        """Commits rows, with the journal's entries for the files that they are from."""

    @abstractmethod
    def rows_without(self, sources: set[str]) -> Iterator[bytes]:
        """All rows, written or pending, but those of some sources."""

    @abstractmethod
    def resume(self) -> None:
        """Makes the file ready for `add` and `rows_without`."""

    @abstractmethod
    def finish(self) -> None:
        """Called after the last rows."""

    def recover(self) -> bool:
        """Whether the file is as a job left it, also after a kill. The file is not touched."""
        with self.path.open("rb") as file:
            found = Checksum.of(file)
        if found == self.journal.prepared:
            self.journal.commit(found)
        return found in (self.journal.written, self.journal.superseded)

    @contextmanager
    def _replacement(self) -> Iterator[BinaryIO]:
        """Yields the file that takes this one's place. It must get the pending rows too."""
        with atomic_write(self.path) as file:
            yield file
            file.seek(0)
            checksum = Checksum.of(file)
            self.journal.prepare_replace(checksum)
        self.journal.commit(checksum)


@contextmanager
def open_result_file(
    path: Path, layout: Layout, settings: Mapping[str, Any], *, restart: bool = False
) -> Iterator[ResultFile]:
    """A new file, or the one that a job with equal `settings` left."""
    kind = format_of(path)
    path = path.resolve() if path.is_symlink() else path
    if path.exists() and not journal_path(path).exists():
        raise _not_ours(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(path) as journal:
        file = kind(path, layout, journal)
        if path.exists() and not (journal.settings and file.recover()):
            raise _not_ours(path)
        _keep_as_private(journal_path(path), path)
        journal.index_files()
        deleted = journal.settings and journal.written.length and not path.exists()
        is_new = restart or deleted or not journal.counts()[0]
        if not is_new:
            way_out = "add --restart to replace its results"
            check_same_job(str(path), journal.settings or {}, settings, way_out)
        unfinished_mark(path).touch()  # Whole rows alone would not show that some are missing.
        if is_new:
            journal.start(settings, layout.models, file.header(), _checksum_if_there(path))
        elif not journal.models:  # A file from format 1 keeps the columns that it has.
            file.layout = replace(layout, models=())
        file.resume()
        if outdated := journal.outdated(_is_readable):
            journal.roll_back(file.rows_without(set(map(path_text, outdated))), outdated)
            file.resume()
        yield file
        file.finish()
        unfinished_mark(path).unlink(missing_ok=True)


def format_of(path: Path) -> type[ResultFile]:
    from dropnet.tagging.text_files import CsvFile, JsonLinesFile

    match path.suffix.lower():
        case ".jsonl":
            return JsonLinesFile
        case ".csv":
            return CsvFile
        case ".parquet":
            from dropnet.tagging.parquet import ParquetFile

            return ParquetFile
    raise DropnetError(f"The output {path} must end in .jsonl, .csv or .parquet.")


def _not_ours(path: Path) -> DropnetError:
    return DropnetError(
        f"{path} exists, and {journal_path(path).name} does not show that dropnet left it so. "
        "Move it away, or choose another output."
    )


def _checksum_if_there(path: Path) -> Checksum | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return Checksum.of(file)
    return None


def _keep_as_private(journal: Path, result_file: Path) -> None:
    """The journal holds paths and rows too, so others get no more access to it than to the file."""
    with suppress(FileNotFoundError, PermissionError):
        journal.chmod(journal.stat().st_mode & (result_file.stat().st_mode | 0o700))


def _is_readable(path: str) -> bool:
    if is_video(path):
        return os.access(path, os.R_OK)  # Trying it again costs no more than finding out.
    if Path(path).is_dir():
        return os.access(path, os.R_OK | os.X_OK)
    try:
        decode(path)
    except ImageError:
        return False
    return True
