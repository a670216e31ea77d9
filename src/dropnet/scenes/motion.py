"""Lets a detector skip the part of a frame that has not changed.

A fixed camera shows mostly the same picture in each frame. The detector looks at the rectangle
around the changes, and the boxes outside it are carried over from the frame before.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Floats, Pixels
from dropnet.images.boxes import Box, Detections, intersections
from dropnet.scenes.detectors.network import joined, scaled

_CELL = 8  # pixels. Averaging over a cell removes noise.
_CHANGE = 12  # in one colour of a cell, in levels of 255
_MARGIN = 0.05  # around the changes, as a share of the frame's longer side
_WHOLE_SECONDS = 1.0  # All of a frame is looked at this often, so that no mistake lasts.
_SAME_BOX = 0.5  # the share of an old box that a new one covers if it replaces it


class Region(NamedTuple):
    """The part of a frame to look at. It is empty if nothing has changed."""

    box: Box
    width: int  # the frame's
    height: int

    def merged(self, before: Detections, now: Detections) -> Detections:
        """The boxes found `now` in the region, and those from `before` that lie elsewhere."""
        if not self.box.area:
            return before
        band = _MARGIN * max(self.width, self.height) / 4
        now = now.take(self._holds(now.xyxy, band))  # A box at the edge may be cut off.
        before = before.take(~self._holds(before.xyxy, 2 * band))
        areas = intersections(before.xyxy, before.xyxy).diagonal()
        covered = intersections(before.xyxy, now.xyxy).max(axis=1, initial=0)
        return joined([before.take(covered < _SAME_BOX * areas), now])

    def _holds(self, xyxy: Floats, band: float) -> NDArray[np.bool_]:
        """Which boxes keep clear of those edges of the region that are not the frame's own."""
        is_inner = np.array(self.box) != (0, 0, self.width, self.height)
        clearance = (xyxy - self.box) * [1, 1, -1, -1]
        return np.asarray(~(is_inner & (clearance < band)).any(axis=1))


class Motion:
    """Finds the region of each frame in turn."""

    def __init__(self) -> None:
        self._seen: Pixels = np.empty((0, 0, 3), np.uint8)  # each cell when it was last looked at
        self._whole_at = -math.inf

    def region(self, pixels: Pixels, time: float) -> Region | None:
        """None means all of the frame."""
        height, width, _ = pixels.shape
        cells, back = scaled(pixels, width / _CELL, height / _CELL)
        if cells.shape != self._seen.shape or time >= self._whole_at + _WHOLE_SECONDS:
            self._seen, self._whole_at = cells, time
            return None
        same = cv2.inRange(cv2.absdiff(cells, self._seen), (0, 0, 0), (_CHANGE,) * 3)
        x, y, across, down = cv2.boundingRect(cv2.bitwise_not(same))
        if not across:
            return Region(Box(0, 0, 0, 0), width, height)
        self._seen[y : y + down, x : x + across] = cells[y : y + down, x : x + across]
        margin = _MARGIN * max(width, height) * np.array([-1, -1, 1, 1])
        box = Box.nearest(*(back * (x, y, x + across, y + down) + margin))
        return Region(box.clipped(width, height), width, height)
