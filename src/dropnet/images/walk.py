"""Finds the images under the paths that the user gave, in a fixed order."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.images import SUFFIXES, VIDEO_SUFFIXES

ANNOTATED_SUFFIX = ".annotated.jpg"
_OUR_OWN = (ANNOTATED_SUFFIX, ".annotated.mp4")
# Thumbnails and deleted files, as Synology, QNAP, macOS, Windows and Linux keep them.
_SYSTEM_FOLDERS = frozenset(
    {"@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}
    | {"@__thumb", "__macosx", "$recycle.bin", "system volume information"}
    | {"lost+found"}
)
_SYSTEM_FILES = ("._", ".trashed-", ".pending-")  # macOS's, and Android's deleted or unfinished


class ImageWalk:
    """Yields each image's path once, however the paths overlap or folders link to each other.

    A file that was named is always tried. In folders, files without an image's suffix, our own
    annotated files, hidden folders, and system files and folders are counted in `skipped`.
    """

    def __init__(self, paths: Sequence[Path], *, videos: bool = False) -> None:
        if missing := [path for path in paths if not os.path.lexists(path)]:
            raise DropnetError(f"There is no file or folder {missing[0]}.")
        self.paths = paths
        self.skipped = 0
        self._suffixes = (*SUFFIXES, *(VIDEO_SUFFIXES if videos else ()))
        self._walked: set[Path] = set()
        self._named: dict[Path, set[str]] = {}  # by folder

    def __iter__(self) -> Iterator[str]:
        self.skipped, self._walked, self._named = 0, set(), {}
        for path in self.paths:
            if path.is_dir():
                yield from self._walk(path)
                continue
            folder = path.parent.resolve()
            found_before = folder in self._walked and is_wanted(path.name, self._suffixes)
            named = self._named.setdefault(folder, set())
            if not found_before and path.name not in named:
                named.add(path.name)
                yield str(path)

    def is_empty(self) -> bool:
        """Whether there is no image. Unlike iterating, it seldom has to list a whole folder."""
        for path in self.paths:
            with suppress(OSError), os.scandir(path) as entries:
                if any(is_wanted(e.name, self._suffixes) and not _is_folder(e) for e in entries):
                    return False
        return next(iter(self), None) is None

    def _walk(self, folder: Path) -> Iterator[str]:
        real = folder.resolve()
        if real in self._walked:
            return
        self._walked.add(real)
        try:
            images, folders = self._list(folder, self._named.get(real, set()))
        except OSError:
            yield str(folder)  # Opening it as an image gives the error record.
            return
        yield from map(str(folder / "_")[:-1].__add__, images)
        for _, name in sorted(folders):  # Links come last, so a folder keeps its own name.
            if is_searched(name):
                yield from self._walk(folder / name)
            else:
                self.skipped += 1

    def _list(self, folder: Path, named: set[str]) -> tuple[list[str], list[tuple[bool, str]]]:
        """A folder's images in order, and its subfolders, each after whether it is a link."""
        images, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_folder(entry):
                    folders.append((entry.is_symlink(), entry.name))
                elif not is_wanted(entry.name, self._suffixes):
                    self.skipped += 1
                elif entry.name not in named:
                    images.append(entry.name)
        images.sort()
        return images, folders


def is_wanted(name: str, suffixes: tuple[str, ...] = tuple(SUFFIXES)) -> bool:
    """Whether a file that is found in a folder gets tagged."""
    is_by_product = name.startswith(_SYSTEM_FILES) or name.endswith(_OUR_OWN)
    return name.lower().endswith(suffixes) and not is_by_product


def is_searched(folder_name: str) -> bool:
    """Whether a subfolder is searched for images."""
    return not folder_name.startswith(".") and folder_name.lower() not in _SYSTEM_FOLDERS


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself, or into a closed folder.
        return False
