"""What is kept of one track while a video goes by."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from dropnet.arrays import Floats
from dropnet.results import Track
from dropnet.scenes.observations import Observation
from dropnet.scenes.zones import Crossings, ZoneAndLines

_MOVE = 0.75  # how far an edge of a box must go, as a share of its height


class Sampling(NamedTuple):
    """Which of a track's crops are scored."""

    settled_crops: int  # A track has settled once this many of its crops are pooled.
    step: int  # From then on, it is scored in one of this many frames,
    margin: float  # and for a crop whose quality exceeds its best one's by this much.


USUAL_SAMPLING, LARGE_SAMPLING = Sampling(10, 5, 0), Sampling(3, 50, 0.05)


class TrackState:
    """Pools a track's scores, and keeps its best crop and its crossings."""

    def __init__(
        self, first: Observation, zone_and_lines: ZoneAndLines, sampling: Sampling
    ) -> None:
        self._sampling = sampling
        self.id: int | None = None  # It gets one once it is confirmed, and has been in the zone.
        self.start = self.end = first.time
        self.best = self.latest = first  # The latest is the last crop that was pooled.
        self.frames = self.last_frame = 0
        self.pooled = 0  # crops
        self.people: Counter[int] = Counter()  # the lead model's tracks that it was seen with
        self._crossings = Crossings(zone_and_lines.lines)
        self._first_box, self._has_moved = first.item.place.box, False
        self._total: Floats = np.zeros(())
        self._showing: Floats = np.zeros(())  # frames, by attribute
        self._skipped = self._unscored = 0  # frames since a crop was pooled, and was scored
        self._doubts = 0

    @property
    def is_settled(self) -> bool:
        return self.pooled >= self._sampling.settled_crops

    @property
    def is_an_object(self) -> bool:
        """A post or a sign that passes for a person never moves, and leaves the networks unsure."""
        return self.is_settled and not self._has_moved and self._doubts > self.pooled / 2

    def needs_scores(self, observation: Observation) -> bool:
        """A settled track is scored less often, but always for a better crop."""
        _, step, margin = self._sampling
        is_wanted = not self.is_settled or observation.quality > self.best.quality + margin
        return (is_wanted and observation.is_in_zone) or self._unscored >= step - 1

    def add(self, observation: Observation) -> None:
        self._unscored = self._unscored + 1 if observation.scores is None else 0
        if (first := self._first_box) and (box := observation.item.place.box):
            self._crossings.step(box, observation.time)
            shift = max(abs(now - then) for now, then in zip(box, first, strict=True))
            self._has_moved |= shift > _MOVE * (first[3] - first[1])
        if not observation.is_in_zone:
            return
        if not self.frames:
            self.start, self.best = observation.time, observation
        self.end, self.frames = observation.time, self.frames + 1
        self.best = max(self.best, observation, key=Observation.rank)
        if observation.is_withheld:
            return
        self._skipped += 1
        if observation.scores is not None:
            self._total = self._total + self._skipped * observation.scores.astype(np.float64)
            self._showing = self._showing + self._skipped * observation.shows
            self._doubts += observation.is_doubtful
            self.latest, self.pooled, self._skipped = observation, self.pooled + 1, 0

    def scores(self) -> Floats:
        """Each attribute's mean over the frames that show it, or 0, which is unknown, if none does.

        A scored crop stands for the frames that were skipped before it.
        """
        return self._total / np.maximum(self._showing, 1)

    def track(self, state: str | None = None) -> Track | None:
        if self.id is None:
            return None
        crossings = list(self._crossings.found) or None
        return Track(self.id, self.start, self.end, self.frames, state, crossings)
