"""Finds the images of a table's rows, and cuts a crop for each row that labels a box."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import cv2

from dropnet.arrays import Pixels
from dropnet.data.table.grid import Grid
from dropnet.data.table.headings import SKIP
from dropnet.errors import DropnetError, ImageError
from dropnet.files import PARTIAL_SUFFIX, sha256, writable_cache, writing
from dropnet.formats.box_files import ListedBox
from dropnet.formats.box_files.listed import LARGEST_FRACTION, is_image_name, number, reading
from dropnet.formats.box_files.table import shape_of
from dropnet.formats.image_search import AmbiguousName, find_images, folded
from dropnet.images import decode
from dropnet.images.boxes import cut
from dropnet.runners.batching import default_threads, map_in_order

CROPS_FOLDER = ".dropnet-crops"  # It is hidden, so that `dropnet tag` passes over it.
_SIZE = re.compile(r"(?i)(image|img)?.?(width|height)")  # in a table of boxes, the frame's
_SAMPLE = 20
_AS_PATH = str.maketrans("\\\0", "/?")


def locate(
    table: Path, names: dict[int, str], folders: Sequence[Path]
) -> tuple[list[Path], list[bool], list[str]]:
    """Finds each row's image, in the first of `folders` that holds at least half of them.

    Returns where each image is or should be, whether it is there, and what to tell the user.
    """
    rows, most = list(names), 0
    for folder in filter(Path.is_dir, folders):
        try:
            found = find_images(_with_suffixes(list(names.values()), folder), folder)
        except AmbiguousName as error:
            raise DropnetError(
                f"{table}, row {rows[error.index]}: {error}. Name the images from the "
                "table's folder."
            ) from error
        pairs = list(zip(names.values(), found, strict=True))
        if 2 * (count := len(found) - found.count(None)) >= len(found):
            paths = [path or folder / name.translate(_AS_PATH) for name, path in pairs]
            moved = ((name, path) for name, path in pairs if path and path != folders[0] / name)
            example = next(moved, None)
            notes = (
                ["Images are found under other paths: {} is {}.".format(*example)]
                if example
                else []
            )
            return paths, [path is not None for path in found], notes
        if count > most or folder == folders[0]:
            most, lost = count, rows[found.index(None)]
    name, home = names[lost], folders[0].absolute()
    is_relative = not (name.startswith(("/", "\\")) or ":" in name)
    place = f"at {home / name}" if is_relative else f"there, nor under {home}"
    raise DropnetError(
        f"{table}: {len(names) - most:,} of its {len(names):,} images are missing. Row {lost} "
        f"names {name}, which is not {place}. Names count from the table's folder, so move the "
        "table or the images."
    )


def _with_suffixes(names: list[str], folder: Path) -> list[str]:
    """Completes names such as CVAT's `frame_000000`."""
    if all(map(is_image_name, names)):
        return names
    files = {folded(path.stem): path.name for path in folder.iterdir() if is_image_name(path.name)}
    return [name if is_image_name(name) else files.get(folded(name), name) for name in names]


def with_boxes(table: Path, grid: Grid, images: Sequence[Path]) -> Grid:
    """Takes columns such as x1, y1, x2 and y2 for each row's box, if the images are whole frames.

    A table of crops may have them too, to say where each was cut. Those do not fit the images.
    """
    indices, corners_of = shape_of([column.title for column in grid.columns])
    columns = [grid.columns[index] for index in indices]
    if grid.boxes or not columns or not all(all(column.cells) for column in columns):
        return grid
    corners = []
    for row, *cells in zip(grid.images, *(column.cells for column in columns), strict=True):
        with reading(table, f"row {row}"):
            corners.append(corners_of(*(number(cell, decimal_comma=True) for cell in cells)))
    in_fractions = max(map(max, corners)) <= LARGEST_FRACTION
    boxes = [ListedBox(found, in_shares=in_fractions) for found in corners]
    pairs = list(zip(images, boxes, strict=True))
    has_several = len(set(pairs)) > len(set(images))
    sample = pairs[:: len(pairs) // _SAMPLE + 1]
    if not has_several and (in_fractions or not all(_fits(*pair) for pair in sample)):
        return grid
    note = (
        f"Each row labels the box in its columns {', '.join(column.title for column in columns)}. "
        f"To use the whole images, head one of them '{SKIP}{columns[0].title}'."
    )
    others = [c for c in grid.columns if c not in columns and not _SIZE.fullmatch(c.title)]
    return replace(grid, columns=others, boxes=boxes, notes=(*grid.notes, note))


def _fits(image: Path, box: ListedBox) -> bool:
    with suppress(ImageError):  # A missing or unreadable image is reported later.
        height, width, _ = decode(image).shape
        placed = box.placed(width, height)
        return 2 * placed.clipped(width, height).area > placed.area
    return True


def cut_crops(table: Path, frames: Sequence[Path], boxes: Sequence[ListedBox]) -> list[Path | None]:
    """Saves each box as an image file, unless it is there. An empty box gives None.

    A crop's name holds a hash of its frame and box, so a changed one is cut again.
    """
    folder = _crops_folder(table)
    rows: dict[Path, list[int]] = {}
    for row, frame in enumerate(frames):
        rows.setdefault(frame, []).append(row)
    crops: list[Path | None] = [None] * len(frames)

    def cut_frame(frame: Path) -> None:
        content = frame.read_bytes()
        frame_hash, pixels = sha256(content), None
        for row in rows[frame]:
            key = sha256(f"{frame_hash} {boxes[row][:3]}".encode())[:12]
            file = folder / f"{frame.parent.resolve().name[:40]}-{frame.stem[:80]}-{key}.png"
            if not file.exists():
                try:
                    pixels = decode(content) if pixels is None else pixels
                    box = boxes[row].placed(pixels.shape[1], pixels.shape[0])
                except ImageError as error:
                    raise DropnetError(f"{table} has boxes in {frame}. {error}") from error
                if not box.clipped(pixels.shape[1], pixels.shape[0]).area:
                    continue
                _save(file, cut(pixels, box)[0])
            crops[row] = file

    list(map_in_order(cut_frame, rows, default_threads()))
    return crops


def _crops_folder(table: Path) -> Path:
    """The crops move with the data. Only those of read-only data go to the user's cache."""
    home = table if table.is_dir() else table.parent
    folder = home / CROPS_FOLDER
    if not os.access(folder if folder.exists() else home, os.W_OK):
        return writable_cache("crops")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _save(file: Path, crop: Pixels) -> None:
    _, png = cv2.imencode(".png", cast(Pixels, cv2.cvtColor(crop, cv2.COLOR_RGB2BGR)))
    # Several trainer processes may cut the same crop at once.
    partial = file.with_name(f"{file.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    with writing(file):
        partial.write_bytes(png.tobytes())
    partial.replace(file)
