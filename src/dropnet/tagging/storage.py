"""Folders that several machines share: on a mounted disk, or on S3."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from uuid import uuid4

from dropnet.errors import needs_extra
from dropnet.files import flush_to_disk

WORK_FOLDER = "_work"  # Readers of Parquet folders pass over names that start like this.


class Store(Protocol):
    """A folder of small files. A name may hold slashes, and `str()` gives the folder's path."""

    def names(self) -> Iterator[str]:
        """Of its files and subfolders. A folder that is not there has none."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def write(self, name: str, content: bytes) -> None:
        """All or nothing, also when several machines write the same name."""

    def create(self, name: str, content: bytes) -> None:
        """Does nothing if the file exists, so the first writer wins."""

    def remove(self, name: str) -> None:
        """A file, or a subfolder with all that it holds."""


def is_url(path: str) -> bool:
    return bool(re.match(r"(?i)[a-z][a-z0-9+.-]+://|s3:/", path))  # `Path` drops one slash.


def open_store(path: str) -> Store:
    if not is_url(path):
        return LocalStore(Path(path).absolute())
    with needs_extra("ray"):
        from dropnet.tagging.s3 import S3Path

    return S3Path.parse(path)


@dataclass(frozen=True)
class LocalStore:
    folder: Path

    def __str__(self) -> str:
        return str(self.folder)

    def names(self) -> Iterator[str]:
        with suppress(FileNotFoundError):
            yield from (path.name for path in self.folder.iterdir())

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        # A name of its own, since a worker that was given up for dead may still be writing.
        partial = f"{WORK_FOLDER}/{uuid4().hex}"
        self.create(partial, content)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / partial).replace(self.folder / name)

    def create(self, name: str, content: bytes) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = path.open("xb")
        except FileExistsError:
            return
        try:
            with file:
                file.write(content)
                flush_to_disk(file)
        except BaseException:  # Else a full disk would leave a piece that wins for ever.
            path.unlink()
            raise

    def remove(self, name: str) -> None:
        path = self.folder / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
