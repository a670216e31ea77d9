"""A zone that people stand in, and lines that they cross. They stand at their box's bottom."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from dropnet.arrays import Floats
from dropnet.errors import DropnetError
from dropnet.images.boxes import MAX_COORDINATE
from dropnet.results import Crossing

_DITHER = 0.25  # Someone who turns back within this share of their height has not crossed.


class ZoneAndLines:
    """Points are x, y in pixels, flat or in pairs. A zone of two points is a rectangle."""

    def __init__(
        self, zone: ArrayLike | None = None, lines: Mapping[str, ArrayLike] | None = None
    ) -> None:
        self.zone = None if zone is None else _polygon(_points("The zone", zone))
        self.lines = {name: _line(name, ends) for name, ends in (lines or {}).items()}
        self._sizes: set[tuple[int, int]] = set()  # of the pictures so far
        # A job's fingerprint names only what was given.
        self.settings: dict[str, Any] = {} if self.zone is None else {"zone": self.zone.tolist()}
        if self.lines:
            self.settings["lines"] = {name: ends.tolist() for name, ends in self.lines.items()}

    def check_fit(self, width: int, height: int) -> None:
        """Warns of what lies outside the picture, as when it was drawn on a larger stream."""
        if (width, height) in self._sizes:
            return
        self._sizes.add((width, height))
        outside = [
            f"line {name!r}"
            for name, ends in self.lines.items()
            if not cv2.clipLine((0, 0, width, height), *ends.astype(int).tolist())[0]
        ]
        if (zone := self.zone) is not None:
            outside += ["zone"] * any((zone.min(0) >= (width, height)) | (zone.max(0) < 0))
        for what in outside:
            message = "The %s lies outside the picture, which is %d x %d pixels."
            logging.getLogger("dropnet").warning(message, what, width, height)

    def keeps(self, box: Sequence[int] | None) -> bool:
        """False for someone who stands outside the zone."""
        if self.zone is None or box is None:
            return True
        return cv2.pointPolygonTest(self.zone.astype(np.float32), _feet(box), False) >= 0


class Crossings:
    """The crossings of one person so far."""

    def __init__(self, lines: Mapping[str, Floats]) -> None:
        self.found: list[Crossing] = []
        self._lines = lines
        self._before: Floats | None = None
        self._unsure: dict[str, Crossing] = {}  # by line, while the person stays close to it

    def step(self, box: Sequence[int], time: float) -> None:
        now = np.array(_feet(box))
        before, self._before = now if self._before is None else self._before, now
        for name, (start, end) in self._lines.items():
            was, side = _side(start, end, before), _side(start, end, now)
            is_between_ends = _side(before, now, start) * _side(before, now, end) <= 0
            if (was > 0) != (side > 0) and is_between_ends:
                across, down = np.sign(side - was) * (end - start)[::-1] * (-1, 1)
                if abs(across) > abs(down):
                    self._add(Crossing(name, time, "right" if across > 0 else "left"))
                else:
                    self._add(Crossing(name, time, "down" if down > 0 else "up"))
            if abs(side) > _DITHER * (box[3] - box[1]) * np.linalg.norm(end - start):
                self._unsure.pop(name, None)

    def _add(self, crossing: Crossing) -> None:
        unsure = self._unsure.pop(crossing.line, None)
        if unsure and unsure.direction != crossing.direction:
            self.found.remove(unsure)
        else:
            self.found.append(crossing)
            self._unsure[crossing.line] = crossing


def _feet(box: Sequence[int]) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, box[3] - 1  # The box leaves out the row y2.


def _side(start: Floats, end: Floats, point: Floats) -> float:
    """The point's signed distance from the line, times the line's length."""
    (x, y), (to_x, to_y) = end - start, point - start
    return float(x * to_y - y * to_x)


def _points(what: str, values: ArrayLike) -> Floats:
    try:
        points = np.array(values, float).reshape(-1, 2)
    except (ValueError, TypeError):
        raise DropnetError(f"{what} must be pairs of numbers, as in 10,20,300,400.") from None
    if not 1 < np.abs(points).max(initial=0) <= MAX_COORDINATE:
        raise DropnetError(f"{what} must be given in pixels of the picture, as in 10,20,300,400.")
    return points


def _polygon(points: Floats) -> Floats:
    if len(points) == 2:
        points = np.column_stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]])
    if np.linalg.matrix_rank(points - points[0]) < 2:
        raise DropnetError("The zone has no area. Give a polygon's corners, or two of a rectangle.")
    edges, offsets = np.roll(points, -1, axis=0) - points, points - points[:, None]
    sides = edges[:, :1] * offsets[..., 1] - edges[:, 1:] * offsets[..., 0]  # [edges, corners]
    straddles = sides * np.roll(sides, -1, axis=1) < 0
    if (straddles & straddles.T).any():
        raise DropnetError("The zone's edges cross. Give its corners in their order around it.")
    return points


def _line(name: str, ends: ArrayLike) -> Floats:
    points = _points(f"The line {name!r}", ends)
    if not name or len(points) != 2 or (points[0] == points[1]).all():
        raise DropnetError(f"The line {name!r} needs a name and two different ends: X,Y,X,Y.")
    return points
