"""The images of a job, on a shared disk or on S3: the driver lists them, and workers read them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.images import MAX_FILE_BYTES
from dropnet.images.walk import ImageWalk, is_searched, is_wanted
from dropnet.results import Reason
from dropnet.tagging.s3 import NoSuchObject, S3Error, S3Path
from dropnet.tagging.storage import is_url

# Any other failure is the network's or the machine's. It stops the job, which can be repeated.
_UNREADABLE = {
    "AccessDenied": "You have no permission to read it.",
    "InvalidObjectState": "It is archived. Restore it first.",
}


class Inputs:
    """Yields each image's path or URL once, by the rules of `ImageWalk`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._local = ImageWalk([Path(path) for path in paths if not is_url(path)])
        remote = dict.fromkeys(S3Path.parse(path) for path in paths if is_url(path))
        self._objects = dict.fromkeys(str(path) for path in remote if path.is_object())
        self._folders = dict.fromkeys(
            path / "" for path in remote if str(path) not in self._objects
        )
        for folder in self._folders:
            if next(folder.descendants(), None) is None:
                raise DropnetError(f"There is no file or folder {folder} that you may read.")
        self._skipped_objects = 0

    @property
    def skipped(self) -> int:
        return self._local.skipped + self._skipped_objects

    def places(self) -> tuple[Sequence[Path], list[str]]:
        """The local paths and the URLs that the user named."""
        return self._local.paths, [*self._objects, *map(str, self._folders)]

    def sentinel_paths(self) -> list[str]:
        """A file of each local folder. A worker that lacks one has not mounted the disk."""
        found = {}
        for path in map(Path.absolute, self._local.paths):
            if not path.is_dir():
                found[path.parent] = str(path)
                continue
            with suppress(OSError, StopIteration), os.scandir(path) as entries:
                found[path] = next(
                    entry.path for entry in entries if not entry.name.startswith(".")
                )
        return list(filter(os.path.lexists, found.values()))

    def __iter__(self) -> Iterator[str]:
        self._skipped_objects = 0
        yield from self._local
        yield from self._objects
        for folder in self._folders:
            yield from self._walk(folder)

    def _walk(self, folder: S3Path) -> Iterator[str]:
        start = str(folder)
        inner = tuple(u for u in map(str, self._folders) if u != start and u.startswith(start))
        for name in folder.descendants():
            url = start + name
            if url.endswith("/") or url.startswith(inner) or url in self._objects:
                continue
            if _is_tagged(name):
                yield url
            else:
                self._skipped_objects += 1


def _is_tagged(name: str) -> bool:
    *folders, file = name.split("/")
    return is_wanted(file) and all(map(is_searched, folders))


def download(url: str) -> bytes | Reason:
    try:
        content = S3Path.parse(url).content(MAX_FILE_BYTES)
    except NoSuchObject:
        return Reason("file_not_found", "There is no such file.")
    except S3Error as error:
        if error.code not in _UNREADABLE:
            raise
        return Reason("unreadable_image", _UNREADABLE[error.code])
    if content is None:
        return Reason("image_too_large", f"The file is over {MAX_FILE_BYTES >> 20} MiB.")
    return content
