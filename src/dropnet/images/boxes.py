"""Boxes in an image, and the crops that they hold."""

from typing import Any, NamedTuple

import numpy as np

from dropnet.arrays import Floats, Pixels
from dropnet.errors import ImageError

MAX_COORDINATE = 10**9
# What detectors and data sets call the boxes of each subject.
CLASS_NAMES = {
    "person": ("person", "pedestrian", "people", "human"),
    "face": ("face", "human face"),
}


class Box(NamedTuple):
    """Pixel edges in the upright image. Column `x2` and row `y2` are the first ones left out."""

    x1: int
    y1: int
    x2: int
    y2: int

    @classmethod
    def nearest(cls, x1: float, y1: float, x2: float, y2: float) -> "Box":
        if not all(abs(edge) <= MAX_COORDINATE for edge in (x1, y1, x2, y2)):
            raise ValueError(f"{[x1, y1, x2, y2]} are not positions in an image")
        return cls(round(x1), round(y1), round(x2), round(y2))

    @property
    def area(self) -> int:
        return max(self.x2 - self.x1, 0) * max(self.y2 - self.y1, 0)

    def clipped(self, width: int, height: int) -> "Box":
        return Box(max(self.x1, 0), max(self.y1, 0), min(self.x2, width), min(self.y2, height))


class Detections(NamedTuple):
    """A detector's boxes before they are framed and rounded. The names are supervision's."""

    xyxy: Floats  # [N, 4]: x1, y1, x2, y2 in the image's pixels
    confidence: Floats  # [N]

    @classmethod
    def none(cls) -> "Detections":
        return cls(np.empty((0, 4)), np.empty(0))

    def take(self, rows: Any) -> "Detections":
        return Detections(self.xyxy[rows], self.confidence[rows])


def intersections(first: Floats, second: Floats) -> Floats:
    """The area that each of `first` [N, 4] shares with each of `second` [M, 4], as [N, M]."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    ends = np.minimum(first[:, None, 2:], second[:, 2:])
    return np.asarray((ends - starts).clip(0).prod(axis=2))


def as_boxes(corners: Any) -> list[Box]:
    """Reads [N, 4] as x1, y1, x2, y2, or an object that has such an `xyxy`."""
    rows = np.asarray(getattr(corners, "xyxy", corners), np.float64)
    if rows.size and (rows.ndim != 2 or rows.shape[1] != 4):
        raise ValueError(f"The boxes have the shape {rows.shape}. Give [[x1, y1, x2, y2], ...].")
    return [Box.nearest(*row) for row in rows.reshape(-1, 4).tolist()]


def cut(pixels: Pixels, box: Box) -> tuple[Pixels, Box]:
    """Returns the crop, and the box as clipped to the image. Raises `ImageError`."""
    height, width, _ = pixels.shape
    if not box.area:
        raise ImageError("empty_box", "The box is empty: x2 must exceed x1, and y2 must exceed y1.")
    inside = box.clipped(width, height)
    if not inside.area:
        raise ImageError(
            "box_outside_image", f"The box lies outside the image of {width} x {height} pixels."
        )
    return pixels[inside.y1 : inside.y2, inside.x1 : inside.x2], inside
