"""How often the checks for padding and for colour are right, on folders of real crops.

    python benchmarks/crop_checks.py FOLDER...

Up to 2,000 crops of each folder are checked as they are, and 300 of them padded and made grey.
"""

import sys
import time
from pathlib import Path

import numpy as np
import simplejpeg

from dropnet.arrays import InputSize
from dropnet.crop_checks import lacks_colour
from dropnet.images import decode, resize
from dropnet.images.padding import trim_padding

BARS = [(0, 0, 0), (114, 114, 114), (255, 255, 255), (0, 177, 64), (124, 116, 104)]


def through_jpeg(pixels):
    encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 75, colorsubsampling="420")
    return simplejpeg.decode_jpeg(encoded)


def padded(pixels, index):
    """With bars at both sides, at one side, above and below, or at two sides that meet."""
    height, width, _ = pixels.shape
    across, down = max(height - width, width // 3), height // 4
    layouts = [(0, 0, across // 2, across - across // 2), (0, 0, 0, across), (down, down, 0, 0)]
    top, bottom, left, right = [*layouts, (0, down, 0, across)][index % 4]
    canvas = np.full((top + height + bottom, left + width + right, 3), BARS[index % 5], np.uint8)
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def grey(pixels, gains=(1, 1, 1)):
    return ((pixels @ [0.299, 0.587, 0.114])[..., None] * gains).round().clip(0, 255).astype("u1")


def monochrome(pictures):
    return lacks_colour(np.array([resize(pixels, InputSize(128, 64)) for pixels in pictures]))


def lost(pixels, original):
    """The largest fraction by which a side of the trimmed picture is off."""
    return np.abs(np.divide(trim_padding(pixels).shape, original.shape) - 1).max()


def sample(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".jpg", ".png"))
    return [decode(files[i]) for i in np.random.default_rng(0).permutation(len(files))[:2000]]


def measure(crops):
    start = time.process_time()
    trimmed = [trim_padding(crop) for crop in crops]
    microseconds = 1e6 * (time.process_time() - start) / len(crops)
    cuts = np.array([lost(crop, crop) for crop in crops])
    some = trimmed[:300]
    pairs = [(padded(crop, index), crop) for index, crop in enumerate(some)]
    percentages = {
        "Real crops cut at all": cuts > 0,
        "Real crops cut by over 5%": cuts > 0.05,
        "Padding cut exactly": [lost(*pair) == 0 for pair in pairs],
        "Padding cut to within 5%": [lost(*pair) <= 0.05 for pair in pairs],
        "The same after JPEG": [lost(through_jpeg(pad), crop) <= 0.05 for pad, crop in pairs],
        "Real crops taken for grey": monochrome(trimmed),
        "Grey crops found, after JPEG": monochrome(through_jpeg(grey(crop)) for crop in some),
        "Tinted crops found, after JPEG": monochrome(
            through_jpeg(grey(crop, (1, 0.93, 1))) for crop in some
        ),
        "Pink crops found, after JPEG": monochrome(
            through_jpeg(grey(crop, (1, 0.7, 0.95))) for crop in some
        ),
    }
    rows = {name: f"{100 * np.mean(hits):.2f}%" for name, hits in percentages.items()}
    return rows | {"Looking for bars, µs a crop": f"{microseconds:.1f}"}


if __name__ == "__main__":
    columns = {Path(folder).name: measure(sample(folder)) for folder in sys.argv[1:]}
    print("| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for row in next(iter(columns.values())):
        print("|", row, "|", " | ".join(column[row] for column in columns.values()), "|")
