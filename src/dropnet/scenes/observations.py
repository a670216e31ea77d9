"""What tracking needs of one frame: its boxes, their crops, and how good each crop is."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Floats, Pixels
from dropnet.images.boxes import Box, Detections, cut, intersections
from dropnet.pipeline import Prepared

if TYPE_CHECKING:
    from dropnet.scenes.scene import SceneTagger

_TALL_ENOUGH = 64
_DOUBT = 0.1
_BOXES_IN_BLOCK = 128


@dataclass
class Observation:
    """One box in one frame."""

    item: Prepared
    time: float
    quality: float
    pixels: Pixels | None = None  # the crop at its own size, if it is kept
    scores: Floats | None = None  # None where the crop was not scored
    shows: NDArray[np.bool_] | bool = True  # by attribute: false where it is unknown
    is_withheld: bool = False
    is_in_zone: bool = True
    is_doubtful: bool = False  # Neither our detector nor the model is sure of a person.
    owner: "Observation | None" = None  # with several models: its person's, from the lead model
    track_id: int | None = None

    def rank(self) -> tuple[bool, bool, float]:
        """The highest is a track's best crop."""
        return self.scores is not None, not self.is_withheld, self.quality


@dataclass(frozen=True)
class FrameBoxes:
    """One frame's boxes. Making it needs no other frame, so threads may do that side by side."""

    number: int
    time: float
    found: Detections
    observations: dict[int, Observation]  # by their rows in `found`. A faint box has none.
    ids: Sequence[Hashable | None] | None  # None leaves the tracking to us.
    pixels: Pixels

    @cached_property
    def has_crop(self) -> NDArray[np.bool_]:
        own = map(self.observations.get, range(len(self.found.xyxy)))
        return np.array([each is not None and not each.item.error for each in own], np.bool_)

    def keep_pixels(self) -> None:
        for observation in self.observations.values():
            if (box := observation.item.place.box) and not observation.item.error:
                observation.pixels = cut(self.pixels, Box(*box))[0].copy()

    @classmethod
    def given(
        cls,
        pixels: Pixels,
        items: Sequence[Prepared],
        ids: Sequence[Hashable | None] | None,
        number: int,
        time: float,
    ) -> "FrameBoxes":
        """From the crops of the caller's boxes, all of which count."""
        xyxy = np.array([item.place.box or (0, 0, 0, 0) for item in items], float).reshape(-1, 4)
        observed = _observe(pixels, xyxy, items, time)
        found = Detections(xyxy, np.ones(len(items)))
        return cls(number, time, found, dict(enumerate(observed)), ids, pixels)

    @classmethod
    def detected(
        cls,
        scenes: "SceneTagger",
        source: str,
        pixels: Pixels,
        found: Detections,
        number: int,
        time: float,
        model: str | None = None,
    ) -> "FrameBoxes":
        """From our detector's boxes, the faint ones among them."""
        least = scenes.detector.min_confidence
        rows = np.flatnonzero(found.confidence >= least).tolist()
        crops = scenes.crops(source, pixels, found.take(rows))
        items = [item.at(frame=number, time=time, model=model) for item in crops]
        observed = _observe(pixels, found.xyxy[rows], items, time)
        for observation, confidence in zip(observed, found.confidence[rows].tolist(), strict=True):
            observation.is_doubtful = scenes.subject == "person" and confidence < least + _DOUBT
        by_row = dict(zip(rows, observed, strict=True))
        return cls(number, time, found, by_row, None, pixels)


def _observe(
    pixels: Pixels, xyxy: Floats, items: Sequence[Prepared], time: float
) -> list[Observation]:
    unoccluded: list[float] = []
    for start in range(0, len(xyxy), _BOXES_IN_BLOCK):  # All pairs at once could fill the memory.
        shared = intersections(xyxy[start : start + _BOXES_IN_BLOCK], xyxy)
        areas = shared.diagonal(start).clip(1)
        np.fill_diagonal(shared[:, start:], 0)
        unoccluded += (1 - shared.max(axis=1) / areas).tolist()
    return [
        Observation(item, time, share * _quality(item, pixels), is_withheld=bool(item.withheld))
        for item, share in zip(items, unoccluded, strict=True)
    ]


def _quality(item: Prepared, pixels: Pixels) -> float:
    """A good crop is confident and tall enough, and not cut off by the frame's edge."""
    if item.place.box is None:
        return 0
    x1, y1, x2, y2 = item.place.box
    is_whole = x1 > 0 and y1 > 0 and x2 < pixels.shape[1] and y2 < pixels.shape[0]
    # More height earns nothing: a track's tallest box is often around two people.
    height = min((y2 - y1) / _TALL_ENOUGH, 1)
    return (item.place.confidence or 1) * height * (1 if is_whole else 0.5)
