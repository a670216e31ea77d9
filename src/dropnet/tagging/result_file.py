"""What every format of a result file does, so that the file survives a kill."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dropnet.files import atomic_write
from dropnet.results import Batch
from dropnet.tagging.journal import Checksum, Journal
from dropnet.tagging.layout import ResultLayout


class ResultFile(ABC):
    """A format: how records become rows, and how rows reach the file."""

    def __init__(self, path: Path, layout: ResultLayout, journal: Journal) -> None:
        self.path, self.layout, self.journal = path, layout, journal

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, batches: Iterable[Batch]) -> bytes:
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
