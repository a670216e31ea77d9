"""Finds the files that records name. A relative source starts where `dropnet tag` ran."""

# A million paths may pass through here, and a Path object costs more than the rest of a search.
# ruff: noqa: PTH100, PTH112, PTH113, PTH117, PTH118

import filecmp
import os
import re
from collections.abc import Iterable
from itertools import islice, product
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.formats.image_search import likeliest_folder
from dropnet.tagging.journal import read_folder
from dropnet.tagging.storage import is_url

ADVICE = "Give --from with the folder in which dropnet tag ran."
_SAMPLE = 200
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


def path_of(source: str, start: str) -> str:
    """The source as a path from the current folder, which no program takes for an option."""
    path = os.path.join(start, source) if start and not is_url(source) else source
    if "\\x" in source and not os.path.lexists(path):  # Undoes `files.path_text`.
        name = _ESCAPED_BYTE.sub(lambda byte: bytes([int(byte[1], 16)]), source.encode())
        path = os.path.join(start, os.fsdecode(name))
    return "./" + path if path.startswith("-") else path


def find_start(results: Path, sources: Iterable[str]) -> str:
    """The folder that holds the sources, or "" for the current one.

    It may also be one that holds `results`, or the one that their progress file names.
    """
    sample = [path_of(name, "") for name in islice(sources, _SAMPLE) if not os.path.isabs(name)]
    here, named = Path.cwd(), read_folder(results)
    # While the job's own folder is there, a file in a folder above it is only a namesake.
    too_high = Path(named).parents if named and os.path.isdir(named) else ()
    above = [folder for folder in results.resolve().parents if folder not in too_high]
    folders = [here, likeliest_folder(sample, above or [here]), Path(named or here)]
    start = likeliest_folder(sample, folders)
    for other, name in product({*folders} - {start}, dict.fromkeys(sample)):
        files = start / name, other / name
        if all(map(os.path.isfile, files)) and not filecmp.cmp(*files):
            raise DropnetError(f"There is a {name} in {start}, and another in {other}. {ADVICE}")
    return "" if start == here else short_path(start, here)


def short_path(path: Path, folder: Path) -> str:
    """An absolute path as it is or, if it lies in the folder, from there."""
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def name_under(path: Path, start: str) -> Path:
    """A relative name that stays inside any folder: from `start`, or else from the root."""
    name = Path(short_path(Path(os.path.abspath(path)), Path(os.path.abspath(start))))
    return name.relative_to(name.anchor)


def first_missing(paths: Iterable[str]) -> str | None:
    """Looks at the first few only, and not on S3."""
    local = (path for path in islice(paths, _SAMPLE) if not is_url(path))
    return next((path for path in local if not os.path.isfile(path)), None)
