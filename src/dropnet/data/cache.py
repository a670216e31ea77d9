"""Decodes each image once, into a file that training maps into memory."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Crops, InputSize
from dropnet.errors import DropnetError, ImageError
from dropnet.files import atomic_write
from dropnet.images import decode, load_crop
from dropnet.runners.batching import default_threads, map_in_order

_VERSION = 2  # Raise it when decoding or resizing changes.
_PATTERN = "crops-{}.cache"
_BLOCK = 64  # Handing a thread one small crop would cost about as much as decoding it.
_LISTED_FAILURES = 10


def cached_crops(
    paths: Sequence[Path], size: InputSize, folder: Path, progress: Progress, *, trim: bool = False
) -> Crops:
    """Returns the crops in the order of `paths`. A changed image or setting makes a new cache.

    `trim` removes padding, as the model's `spec.trim_padding` does in tagging.
    """
    key, here = hashlib.sha256(f"{_VERSION} {size} {trim}".encode()), Path.cwd()
    for path in paths:
        status, start = path.stat(), "" if path.is_absolute() else f"{here}{os.sep}"
        key.update(os.fsencode(f"{start}{path} {status.st_size} {status.st_mtime_ns}\n"))
    file = folder / _PATTERN.format(key.hexdigest()[:16])
    if not file.exists():
        remove_cache(folder)
        with atomic_write(file) as cache:
            for crops in decoded_blocks(paths, size, progress, trim=trim):
                cache.write(crops.data)
    return np.memmap(file, np.uint8, "r", shape=(len(paths), size.height, size.width, 3))


def remove_cache(folder: Path) -> None:
    for file in folder.glob(_PATTERN.format("*")):
        file.unlink()


def decoded_blocks(
    paths: Sequence[Path], size: InputSize, progress: Progress, *, trim: bool
) -> Iterator[Crops]:
    """Yields the crops in order. At the end, it raises one error for all unreadable images."""
    failures = []

    def load(block: Sequence[Path]) -> Crops:
        crops = np.empty((len(block), size.height, size.width, 3), np.uint8)
        for row, path in enumerate(block):
            try:
                crops[row] = load_crop(path, size, trim=trim)
            except ImageError as error:
                failures.append(f"{path}: {error}")
        return crops

    blocks = (paths[start : start + _BLOCK] for start in range(0, len(paths), _BLOCK))
    task = progress.add_task("Decoding", total=len(paths))
    for crops in map_in_order(load, blocks, default_threads()):
        yield crops
        progress.advance(task, len(crops))
    if failures:
        raise _unreadable(sorted(failures))
    progress.remove_task(task)


def _unreadable(failures: list[str]) -> DropnetError:
    lines = failures[:_LISTED_FAILURES] + ["..."] * (len(failures) > _LISTED_FAILURES)
    return DropnetError(
        f"{len(failures)} images cannot be read. Restore them, or remove them and any labels "
        "of theirs:\n  " + "\n  ".join(lines)
    )


def default_input_size(paths: Sequence[Path]) -> InputSize:
    """Returns a tall size for crops that are mostly tall, like people, and else a square one."""
    ratios = []
    for path in paths[:: max(len(paths) // 25, 1)]:
        with suppress(ImageError):  # Writing the cache reports every such image.
            height, width, _ = decode(path).shape
            ratios.append(height / width)
    height, width = (128, 64) if ratios and np.median(ratios) > 1.5 else (96, 96)
    return InputSize(height, width, resize="linear")
