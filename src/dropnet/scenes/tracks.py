"""What is kept of one track while a video goes by, in constant memory."""

import numpy as np

from dropnet.arrays import Floats
from dropnet.results import Track
from dropnet.scenes.observations import Observation

SETTLED_CROPS = 10  # A track has settled once this many of its crops are pooled.
_SETTLED_STEP = 5  # From then on, it is scored in one of this many frames.

_MOVE = 0.75  # how far an edge of a box must go, as a share of its height
_KNOWN_SECONDS = 1.0  # until a person's colours are known
_SWITCH_SECONDS = 1.5  # Longer than it takes to pass behind a post or another person.
_LEAST_CROPS = 3
_OTHER_COLOURS = 20  # a mean difference, in levels of 255
_REMEMBERED_CROPS = 20  # so that the colours can follow the light


class TrackState:
    """Pools a track's scores, keeps its best crop, and notices an identity switch.

    A tracker that goes by position can pass to another person. Observations in other colours are
    therefore kept apart. If they last they become a new track, and otherwise they are dropped.
    """

    def __init__(self, first: Observation, number: int | None = None) -> None:
        self.id = number  # Our own tracks get one once they have enough frames.
        self.start = self.end = first.time
        self.best = first
        self.frames = 0
        self.last_frame = 0
        self.pooled = 0  # crops
        self.person: int | None = None
        self._votes = self._doubts = 0
        self._first_box, self._has_moved = first.item.place.box, False
        self._total: Floats = np.zeros(())
        self._showing: Floats = np.zeros(())  # frames, by attribute
        self._usable = self._weight = 0  # frames that were not withheld; those up to the last score
        self._colours: Floats = np.zeros(())
        self._successor: TrackState | None = None

    @property
    def is_settled(self) -> bool:
        return self.pooled >= SETTLED_CROPS

    @property
    def is_an_object(self) -> bool:
        """A post or a sign that passes for a person never moves, and leaves the detector unsure."""
        return self.is_settled and not self._has_moved and self._doubts > self.frames / 2

    def needs_scores(self, observation: Observation) -> bool:
        """A settled track is scored less often, but always for a best crop or someone else."""
        return (
            not self.is_settled
            or self._usable - self._weight >= _SETTLED_STEP - 1
            or observation.quality > self.best.quality
            or self._is_someone_else(observation)
        )

    def add(self, observation: Observation) -> "TrackState":
        """Returns the state to go on with: this one, or after an identity switch a new one."""
        if observation.is_withheld:
            (self._successor or self)._take(observation)
        elif self._is_someone_else(observation):
            self._successor = self._successor or TrackState(observation)
            self._successor._take(observation)
            if self._successor._has_lasted(_SWITCH_SECONDS):
                return self._successor
        else:
            self._successor = None
            self._take(observation)
        return self

    def scores(self) -> Floats:
        """Each attribute's mean over the frames that show it, or 0, which is unknown, if none does.

        A scored crop stands for the frames that were skipped before it.
        """
        return self._total / np.maximum(self._showing, 1)

    def track(self, state: str | None = None) -> Track | None:
        return None if self.id is None else Track(self.id, self.start, self.end, self.frames, state)

    def vote_for(self, person: int) -> None:
        """Keeps in `person` the majority of the votes (Boyer and Moore's algorithm)."""
        if not self._votes:
            self.person = person
        self._votes += 1 if person == self.person else -1

    def _take(self, observation: Observation) -> None:
        """Counts an observation as this track's own."""
        self.end, self.frames = observation.time, self.frames + 1
        self.best = max(self.best, observation, key=Observation.rank)
        self._doubts += observation.is_doubtful
        if (first := self._first_box) and (box := observation.item.place.box):
            shift = max(abs(now - then) for now, then in zip(box, first, strict=True))
            self._has_moved |= shift > _MOVE * (first[3] - first[1])
        if observation.is_withheld:
            return
        self._usable += 1
        if observation.scores is not None:
            skipped = self._usable - self._weight
            self._total = self._total + skipped * observation.scores.astype(np.float64)
            self._showing = self._showing + skipped * observation.shows
            self._weight, self.pooled = self._usable, self.pooled + 1
        if observation.colours is not None:
            share = 1 / min(self._usable, _REMEMBERED_CROPS)
            self._colours = self._colours + share * (observation.colours - self._colours)

    def _has_lasted(self, seconds: float) -> bool:
        return self.pooled >= _LEAST_CROPS and self.end - self.start >= seconds

    def _is_someone_else(self, observation: Observation) -> bool:
        return (
            observation.colours is not None
            and self._has_lasted(_KNOWN_SECONDS)
            and bool(np.abs(observation.colours - self._colours).mean() > _OTHER_COLOURS)
        )
