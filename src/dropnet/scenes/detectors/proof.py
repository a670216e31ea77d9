"""Tries a detector on a picture of known people, since a misread file finds nobody in silence."""

from collections.abc import Iterable
from functools import cache
from typing import TypeVar

import numpy as np

from dropnet.arrays import Floats, Pixels
from dropnet.images import decode
from dropnet.images.boxes import intersections
from dropnet.model.shipped_files import EXAMPLES
from dropnet.scenes.detectors.network import Network, scaled

_SIDE = 384
# Each example's file, and where it is put. Far from the centre, a misread box leaves the picture.
_PLACES = {
    "people/street-444.jpg": (10, 40, 115, 275),
    "faces/eileen-collins.jpg": (180, 160, 370, 365),
}
_BOXES = {"person": (24, 50, 100, 264), "face": (227, 215, 318, 328)}
_MIN_CONFIDENCE = 0.25
_MIN_IOU = 0.5
_MOST_FOUND = 10
_MIN_SIZE, _SLACK = 12, 20  # pixels

_Reading = TypeVar("_Reading", bound=Network)


def proven(readings: Iterable[_Reading], subject: str) -> _Reading:
    """Returns the first way to read a file that finds the subject. Raises `ValueError`.

    The first reading is what the file itself suggests. If no other fits, it need only find
    somebody, since detectors frame people differently.
    """
    fallback = None
    for index, reading in enumerate(readings):
        boxes = reading(_picture(), _MIN_CONFIDENCE).xyxy
        shown = {name for name, box in _BOXES.items() if _has_match(boxes, np.array([box]))}
        # A detector of people also frames a portrait, so that alone makes it none of faces.
        if len(boxes) > _MOST_FOUND or (subject == "face" and "person" in shown):
            continue
        if subject in shown:
            return reading
        if index == 0 and not shown and _has_one_inside(boxes):
            fallback = reading
    if fallback is None:
        raise ValueError(f"it does not find the {subject} in dropnet's test picture")
    return fallback


@cache
def _picture() -> Pixels:
    picture = np.full((_SIDE, _SIDE, 3), 128, np.uint8)
    for name, (x1, y1, x2, y2) in _PLACES.items():
        picture[y1:y2, x1:x2] = scaled(decode(EXAMPLES / name), x2 - x1, y2 - y1)[0]
    return picture


def _has_match(boxes: Floats, known: Floats) -> bool:
    shared = intersections(boxes, known)[:, 0]
    own, other = ((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1) for xyxy in (boxes, known))
    return bool((shared >= _MIN_IOU * (own + other - shared))[shared > 0].any())


def _has_one_inside(boxes: Floats) -> bool:
    is_inside = ((boxes > -_SLACK) & (boxes < _SIDE + _SLACK)).all(axis=1)
    return bool((is_inside & (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIZE).all(axis=1)).any())
