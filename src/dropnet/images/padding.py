"""Finds and cuts off the plain bars that a pipeline added around a crop (letterboxing).

A bar is a run of lines in one colour that ends at a straight edge. A plain wall behind a person
is no bar, since the person's outline is not straight.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Pixels

_Lines: TypeAlias = NDArray[Any]  # Grey rows or columns, from one side of the picture inwards.

_LEAST_SIDE = 8
_SAMPLES = 32  # pixels looked at in each line
# In grey levels of 255:
_SAME = 4  # the most by which two points of one bar differ
_PLAIN = 1.5  # the most by which a line of a bar differs from its colour, on average
_LEAST_STEP = 4  # the least by which the picture differs from the bar, along most of the edge
_RINGING = 16  # JPEG disturbs a bar for up to this many lines ahead of its edge.


def trim_padding(pixels: Pixels) -> Pixels:
    """Returns a view of the picture without its bars, or the picture itself if it has none."""
    height, width, _ = pixels.shape
    if min(height, width) <= _LEAST_SIDE or not any(plain := _plain_sides(pixels)):
        return pixels
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)

    def measured(measure: Callable[[_Lines], int], rows: slice, columns: slice) -> list[int]:
        inwards = grey[:, columns], grey[::-1, columns], grey[rows].T, grey[rows].T[::-1]
        return [
            measure(lines) if wanted else 0 for lines, wanted in zip(inwards, plain, strict=True)
        ]

    # Bars at the sides hide a part of the upper and lower edges, and the other way round.
    rows = columns = slice(None)
    for measure in (_plain_lines, _bar):
        top, bottom, left, right = measured(measure, rows, columns)
        if min(height - top - bottom, width - left - right) < _LEAST_SIDE:
            return pixels
        rows, columns = slice(top, height - bottom), slice(left, width - right)
    return pixels[rows, columns]


def _plain_sides(pixels: Pixels) -> list[bool]:
    """Whether the top, bottom, left and right may be a bar. This settles nearly every real crop."""
    height, width, _ = pixels.shape
    down, across = (height - 1) // _LEAST_SIDE, (width - 1) // _LEAST_SIDE
    # Green stands for all channels. Two of a side's points rule out most sides.
    at, y, x = pixels.item, down * _LEAST_SIDE, across * _LEAST_SIDE
    return [
        abs(at(0, 0, 1) - at(0, x, 1)) <= _SAME and _is_even(pixels[0, ::across, 1]),
        abs(at(-1, 0, 1) - at(-1, x, 1)) <= _SAME and _is_even(pixels[-1, ::across, 1]),
        abs(at(0, 0, 1) - at(y, 0, 1)) <= _SAME and _is_even(pixels[::down, 0, 1]),
        abs(at(0, -1, 1) - at(y, -1, 1)) <= _SAME and _is_even(pixels[::down, -1, 1]),
    ]


def _is_even(points: _Lines) -> bool:
    levels = sorted(points.tobytes())
    return levels[-1] - levels[0] <= _SAME


def _deviations(lines: _Lines) -> _Lines:
    """How far a sample of each line's pixels is from the first line's colour."""
    sample = lines[:, :: max(lines.shape[1] // _SAMPLES, 1)].astype(np.int16)
    colour = int(np.sort(sample[0])[sample.shape[1] // 2])
    return np.abs(sample - colour)


def _plain_lines(lines: _Lines) -> int:
    """How many lines, from the first, have one colour. It is 0 if all of them have."""
    return int((_deviations(lines).mean(axis=1) > _PLAIN).argmax())


def _bar(lines: _Lines) -> int:
    """How many lines, from the first, are a bar."""
    deviations = _deviations(lines)
    levels = deviations.mean(axis=1)
    plain = int((levels > _PLAIN).argmax())
    if not plain:
        return 0
    steps = np.diff(levels[plain - 1 : plain + _RINGING])
    edge = plain + int((steps >= steps.max() / 2).argmax())
    # One line further on each side, since resizing a padded picture blurs the edge.
    outside, inside = levels[max(edge - 2, 0)], deviations[min(edge + 1, len(lines) - 1)]
    differing = np.count_nonzero(inside >= max(_LEAST_STEP, 3 * outside))
    return edge if differing > len(inside) / 2 else 0
