"""The crops on which an engine is checked: real images, and augmented copies of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dropnet.arrays import Crops, InputSize, Pixels
from dropnet.errors import DropnetError, ImageError
from dropnet.export.checks import augmented_sample
from dropnet.images import load_crop
from dropnet.images.walk import ImageWalk
from dropnet.model.shipped_files import EXAMPLES

# The check allows 1% of unequal decisions. With fewer crops, chance decides too much of that.
VIEWS = 640


def crop_views(paths: Sequence[Path], size: InputSize, count: int = VIEWS) -> Crops:
    """Crops from all over `paths`, then augmented copies of them until there are `count`.

    Without paths, these are the shipped examples whose shape is nearest to `size`.
    """
    examples = EXAMPLES / ("people" if size.height >= 1.5 * size.width else "faces")
    files = list(ImageWalk(paths or [examples]))
    if not files:
        raise DropnetError(f"There are no images in {', '.join(map(str, paths))}.")
    drawn = np.random.default_rng(0).permutation(len(files))[:count]
    return augmented_sample(np.stack([_read(files[index], size) for index in drawn]), count)[0]


def _read(file: str, size: InputSize) -> Pixels:
    try:
        return load_crop(file, size)
    except ImageError as error:
        raise DropnetError(f"{file} cannot serve to check the engine. {error}") from error
