"""Finds small people in a large image, by also running the detector on overlapping tiles.

This is sliced inference, as in SAHI (Akyon, Altinuc and Temizel 2022).
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Floats, Pixels
from dropnet.images.boxes import Box, Detections, intersections
from dropnet.scenes.detectors.network import Network, joined, suppressed

_SHRINKING = 2  # A tile is about this many times the network's input.
_MOST_TILES_BY_DEFAULT = 6
_OVERLAP = 0.25  # as a share of a tile
_EDGE = 0.02  # A box this near to where its tile was cut, as a share of the tile, is cut off.
_MOST_OVERLAP = 0.45
_SURE = 0.5  # the confidence of a box whose parts are left out
_INSIDE = 0.7  # the share of a part that lies in it
_FAR_BEHIND = 6  # A box this many times shorter is somebody in the distance, and no part.


@dataclass(frozen=True)
class Tiled:
    network: Network
    input_side: int
    tiles: int | None = None  # along the longer side. None lets the image's size decide.
    overview: Network | None = None  # It looks at the whole image, in place of `network`.

    def __call__(
        self, pixels: Pixels, min_confidence: float, part: Box | None = None
    ) -> Detections:
        whole = (self.overview or self.network)(pixels, min_confidence, part)
        height, width, _ = pixels.shape
        longest = max(height, width)
        needed = _count(longest, _SHRINKING * self.input_side)
        count = self.tiles or min(needed, _MOST_TILES_BY_DEFAULT)
        if count == 1 or min(height, width) < count:
            return whole
        side = longest / (count - (count - 1) * _OVERLAP)
        parts = [whole]
        for (top, bottom), (left, right) in product(_spans(height, side), _spans(width, side)):
            x1, y1, x2, y2 = part or (left, top, right, bottom)
            own = Box(x1 - left, y1 - top, x2 - left, y2 - top).clipped(right - left, bottom - top)
            if not own.area:
                continue
            xyxy, confidence = self.network(pixels[top:bottom, left:right], min_confidence, own)
            xyxy = xyxy + np.array([left, top, left, top])
            # Another tile, or the whole image, shows all of a person whom this tile cuts off.
            inner = np.array([left > 0, top > 0, right < width, bottom < height])
            clearance = (xyxy - [left, top, right, bottom]) * [1, 1, -1, -1]
            is_cut = (inner & (clearance < _EDGE * side)).any(axis=1)
            parts.append(Detections(xyxy, confidence).take(~is_cut & ~_are_parts(xyxy, whole)))
        return suppressed(joined(parts), _MOST_OVERLAP)


def _are_parts(xyxy: Floats, whole: Detections) -> NDArray[np.bool_]:
    """Which boxes show a head or a leg of somebody whom the whole image shows."""
    people = whole.xyxy[whole.confidence >= _SURE]
    sizes = xyxy[:, 2:] - xyxy[:, :2]
    is_inside = intersections(xyxy, people) > _INSIDE * sizes.prod(axis=1, keepdims=True)
    is_near = sizes[:, 1:] * _FAR_BEHIND > people[:, 3] - people[:, 1]
    return np.asarray((is_inside & is_near).any(axis=1))


def _count(length: int, side: float) -> int:
    """How many overlapping spans cover a length, if each may be a little longer than `side`."""
    return max(math.ceil((length / side - _OVERLAP) / (1 - _OVERLAP) - 0.35), 1)


def _spans(length: int, side: float) -> list[tuple[int, int]]:
    """Covers a length with overlapping spans of about `side`."""
    count = _count(length, side)
    span = length / (count - (count - 1) * _OVERLAP)
    return [(round(start), round(start + span)) for start in np.linspace(0, length - span, count)]
