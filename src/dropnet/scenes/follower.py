"""What is kept of one person while a video goes by."""

from dataclasses import dataclass

import cv2
import numpy as np

from dropnet.arrays import Floats, Pixels
from dropnet.scenes.pooling import Pool
from dropnet.tagger import Prepared

_KNOWN_SECONDS = 1.0  # until a person's colours are known
_NEWCOMER_SECONDS = 1.5  # Longer than it takes to pass behind a post or another person.
_LEAST_CROPS = 3
_BANDS = 4
_OTHER_COLOURS = 20  # a mean difference, in levels of 255
_REMEMBERED_CROPS = 20  # so that the colours can follow the light


@dataclass(frozen=True)
class Sighting:
    """One confident box in one frame."""

    frame: int
    time: float
    confidence: float
    prepared: Prepared
    scores: Floats
    colours: Floats | None  # None if the crop is withheld
    pixels: Pixels | None  # the crop at its own size, if it may be drawn
    quality: float

    def rank(self) -> tuple[bool, float]:
        return self.colours is not None, self.quality


def colours_of(crop: Pixels) -> Floats:
    """[bands, 1, 3]: the mean colours down the crop's middle, where no background shows."""
    height, width, _ = crop.shape
    middle = crop[height // 8 : height * 7 // 8, width * 3 // 8 : width * 5 // 8]
    return cv2.resize(middle, (1, _BANDS), interpolation=cv2.INTER_AREA).astype(np.float64)


class Follower:
    """Takes a track's sightings, in constant memory.

    The tracker goes by position, so it can pass to another person. Sightings in other colours are
    therefore kept apart. If they last they are a new track, and otherwise they are dropped.
    """

    def __init__(self, first: Sighting) -> None:
        self.start = self.end = first.time
        self.best = first
        self.frames = 0
        self.number = 0  # given once it has enough frames
        self.pool = Pool()
        self._colours: Floats = np.zeros(())
        self._newcomer: Follower | None = None

    def add(self, sighting: Sighting) -> "Follower":
        """Returns the one to follow from now on: this one, or the person who took its place."""
        if sighting.colours is None:
            (self._newcomer or self)._take(sighting)
        elif self._has_lasted(_KNOWN_SECONDS) and self._differs_from(sighting.colours):
            self._newcomer = self._newcomer or Follower(sighting)
            self._newcomer._take(sighting)
            if self._newcomer._has_lasted(_NEWCOMER_SECONDS):
                return self._newcomer
        else:
            self._newcomer = None
            self._take(sighting)
        return self

    def _take(self, sighting: Sighting) -> None:
        self.end, self.frames = sighting.time, self.frames + 1
        self.best = max(self.best, sighting, key=Sighting.rank)
        if sighting.colours is not None:
            self.pool.add(sighting.scores)
            weight = 1 / min(self.pool.count, _REMEMBERED_CROPS)
            self._colours = self._colours + weight * (sighting.colours - self._colours)

    def _has_lasted(self, seconds: float) -> bool:
        return self.pool.count >= _LEAST_CROPS and self.end - self.start >= seconds

    def _differs_from(self, colours: Floats) -> bool:
        return bool(np.abs(colours - self._colours).mean() > _OTHER_COLOURS)
