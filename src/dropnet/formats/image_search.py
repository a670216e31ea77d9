"""Finds the images that a file names, also if the file was written on another machine.

A name is tried as it is written, and then by its end: `D:\\work\\crops\\1.jpg` may be `crops/1.jpg`
here. The part that is dropped is the name's root. Names that start alike must drop the same root,
so that a missing image never takes the place of a namesake.
"""

# A million names may pass through here, and a Path object costs more than the rest of the search.
# ruff: noqa: PTH113, PTH118, PTH122, PTH208

import os
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dropnet.errors import DropnetError

_SAMPLE = 200
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_URL = re.compile(r"[a-z][a-z0-9+]+://([^?#]*)")
# Label Studio serves local files under this address, and puts a random prefix on uploaded ones.
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=([^&]*)")
_UPLOAD_PREFIX = re.compile(r"(?<![^/\\])(?!20\d{6})[0-9a-f]{8}(-|__)(?=[^/\\]+$)")  # no date

_Parts = tuple[str, ...]


class AmbiguousName(DropnetError):
    """A name fits several images, or two names fit one. `index` is its place among the names."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class _Match(NamedTuple):
    root: _Parts
    images: list[str]


def folded(text: str) -> str:
    """Removes the differences that Windows and macOS ignore in a file's name."""
    return unicodedata.normalize("NFC", text).lower()


def path_in(name: str) -> str:
    """Returns the path that a URL names. Any other name is returned as it is."""
    address = ("?" in name or "://" in name) and (_LOCAL_FILE.match(name) or _URL.match(name))
    return "/" + unquote(address[1]).lstrip("/") if address else name


def likeliest_folder(names: Iterable[str], folders: Sequence[Path]) -> Path:
    """Returns the folder that holds most of the first names as written. The earlier wins a tie."""
    sample = [name.replace("\\", "/") for name in islice(names, _SAMPLE)]
    return max(folders, key=lambda up: sum(os.path.isfile(up / name) for name in sample))


def find_images(names: Sequence[str], folder: Path) -> list[Path | None]:
    """Returns each name's file, or None. Relative names count from `folder`."""
    look = _finder(str(folder))

    def as_written(name: str) -> list[str]:
        if os.path.isfile(literal := os.path.join(folder, name)):
            return [literal]
        return [] if _ABSOLUTE.match(name) else look(_parts(name))

    def by_end(parts: _Parts) -> _Match | None:
        hits = {cut: found[0] for cut in range(len(parts)) if (found := look(parts[cut:]))}
        files = {os.path.realpath(file): file for file in hits.values()} if len(hits) > 1 else hits
        return _Match(parts[: min(hits)], list(files.values())) if hits else None

    return [Path(found) if found else None for found in _search(names, as_written, by_end)]


def match_images(
    names: Sequence[str], images: Sequence[str], folders: Sequence[Path], *, stems: bool = False
) -> list[str | None]:
    """Returns the one of `images` that each name means, or None.

    Relative names count from any of `folders`. With `stems`, the names lack the images' suffixes.
    """
    real_folder = cache(os.path.realpath)

    def real(path: str) -> str:
        folder, name = os.path.split(path)
        return unicodedata.normalize("NFC", os.path.join(real_folder(folder), name))

    paths = {image: os.path.splitext(image)[0] if stems else image for image in images}
    known: dict[str, list[str]] = {}
    for image, path in paths.items():
        known.setdefault(real(path), []).append(image)

    def as_written(name: str) -> list[str]:
        places = [os.path.join(folder, name.replace("\\", "/")) for folder in folders]
        found = list(dict.fromkeys(image for path in places for image in known.get(real(path), ())))
        # A name with a folder that leads to some other file is not one of the images.
        is_other = not found and len(_parts(name)) > 1 and any(map(os.path.isfile, places))
        return [""] if is_other else found

    @cache
    def index() -> list[tuple[_Parts, str]]:
        # Both forms, since a link may have renamed a folder.
        forms = ((form(p), image) for image, p in paths.items() for form in (real, os.path.abspath))
        return sorted((_key(_parts(path))[::-1], image) for path, image in set(forms))

    def by_end(parts: _Parts) -> _Match | None:
        """Finds the images that share the longest end with the name."""
        ends, key = index(), _key(parts)[::-1]
        at = bisect_left(ends, (key,))
        neighbours = ends[max(at - 1, 0) : at + 1]
        length = max((_shared_length(key, end) for end, _ in neighbours), default=0)
        if not length:
            return None
        onwards = (ends[i] for i in range(bisect_left(ends, (key[:length],)), len(ends)))
        alike = takewhile(lambda entry: entry[0][:length] == key[:length], onwards)
        return _Match(parts[:-length], sorted({image for _, image in islice(alike, 3)}))

    return _search(names, as_written, by_end)


def _search(
    names: Sequence[str],
    as_written: Callable[[str], list[str]],
    by_end: Callable[[_Parts], _Match | None],
) -> list[str | None]:
    found: dict[int, list[str]] = {}
    guessed: dict[int, tuple[_Parts, _Match]] = {}
    for index, name in enumerate(names):
        if "\0" in name:  # No path holds one, and the system refuses to look.
            continue
        if images := as_written(name):
            found[index] = images
            continue
        path = path_in(name)
        for parts in map(_parts, dict.fromkeys((path, _UPLOAD_PREFIX.sub("", unquote(path))))):
            if match := by_end(parts):
                guessed[index] = parts, match
                break
    if guessed:
        found |= _consistent(names, guessed, [names[i] for i in found if found[i] != [""]])
    for index, images in sorted(found.items()):
        if len(images) > 1:
            raise AmbiguousName(f"{names[index]} could be {images[0]} or {images[1]}", index)
    return [found[index][0] or None if index in found else None for index in range(len(names))]


def _consistent(
    names: Sequence[str], guessed: Mapping[int, tuple[_Parts, _Match]], exact: Iterable[str]
) -> dict[int, list[str]]:
    """Keeps the matches that drop no more of their name than other names show to be needed."""
    roots = {_key(match.root) for _, match in guessed.values()}
    # Where names lead to their images as they are written, their neighbours drop nothing.
    roots |= {parts[:-1] if parts[:1] == ("/",) else () for parts in map(_key, map(_parts, exact))}
    kept: dict[int, list[str]] = {}
    claims: dict[str, int] = {}
    for index, (parts, (root, images)) in guessed.items():
        key, shortest = _key(parts), 1 if parts[0] == "/" else 0
        if any(key[:length] in roots for length in range(shortest, len(root))):
            continue
        other = claims.setdefault(images[0], index)
        if len(images) == 1 and _key(guessed[other][0]) != key:
            message = f"{names[other]} and {names[index]} could both be {images[0]}"
            raise AmbiguousName(message, index)
        kept[index] = images
    return kept


def _parts(name: str) -> _Parts:
    """Splits a path at either kind of slash. An absolute one starts with the part "/"."""
    parts = tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
    return ("/", *parts) if _ABSOLUTE.match(name) else parts


def _key(parts: _Parts) -> _Parts:
    return tuple(map(folded, parts))


def _shared_length(first: _Parts, second: _Parts) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _finder(base: str) -> Callable[[_Parts], list[str]]:
    """Looks for a file under `base` as Windows would, where the case of a name does not matter."""

    @cache
    def listing(folder: str) -> dict[str, list[str]]:
        entries = {"..": [".."]}
        with suppress(OSError):
            for name in os.listdir(folder):
                entries.setdefault(folded(name), []).append(name)
        return entries

    def look(parts: _Parts) -> list[str]:
        path = base
        for part in parts:
            alike = listing(path).get(folded(part), [])
            if part not in alike and len(alike) != 1:
                return []
            path = os.path.join(path, part if part in alike else alike[0])
        return [path] if os.path.isfile(path) else []

    return look
