"""Follows the boxes of one video from frame to frame, and pools each track's scores."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from dropnet.errors import needs_extra
from dropnet.pipeline import Pipeline, aspects
from dropnet.results import Batch, Reason
from dropnet.runners.batching import batches
from dropnet.scenes.observations import FrameBoxes, Observation
from dropnet.scenes.tracks import TrackState

if TYPE_CHECKING:
    from dropnet.scenes.tracker import Tracker

DEFAULT_RATE = 25
DEFAULT_MAX_AGE = 60
FAINT = 0.2  # Down to this share of the least confidence, a box keeps a track alive.
_OBJECT = Reason("not_a_crop", "It never moves, and the detector is unsure: probably an object.")


class TrackPool:
    """A track with the caller's id ends when that has been absent for over `max_age` frames."""

    def __init__(
        self, pipeline: Pipeline, fps: float = DEFAULT_RATE, max_age: int = DEFAULT_MAX_AGE
    ) -> None:
        self._pipeline, self._fps, self._max_age = pipeline, fps, max_age
        self.count = 0  # of the tracks that we have numbered
        self._given: dict[Hashable, TrackState] = {}  # by the caller's ids
        self._own: dict[Hashable, TrackState] = {}  # by our tracker's keys
        self._tracker: Tracker | None = None
        self.ended: list[TrackState] = []  # by the last step

    def finish(self) -> None:
        """Ends every track."""
        self.ended = [state for state in self.states() if state.id is not None]
        self._given, self._own, self._tracker = {}, {}, None

    def advance(self, seen: FrameBoxes) -> dict[int, TrackState]:
        """Scores the crops that need it and pools them. Returns each tracked row's state."""
        self.ended = []
        oldest = seen.number - self._max_age - 1
        self._end(self._given, [k for k, state in self._given.items() if state.last_frame < oldest])
        states = self._own if seen.ids is None else self._given
        keys = self._track(seen) if seen.ids is None else seen.ids
        readable = {row: o for row, o in seen.observations.items() if not o.item.error}
        self._score(
            observation
            for row, observation in readable.items()
            if keys[row] not in states or states[keys[row]].needs_scores(observation)
        )
        tracked = {}
        for row, observation in readable.items():
            if (key := keys[row]) is None:
                continue
            if key not in states:
                states[key] = TrackState(observation, None if seen.ids is None else self._id(key))
            if (state := states[key].add(observation)) is not states[key]:
                self._end(states, [key])
            states[key], tracked[row], state.last_frame = state, state, seen.number
        if self._tracker and seen.ids is None:
            for state in self._own.values():
                if state.id is None and self._tracker.confirms(state.frames):
                    state.id = self.count = self.count + 1
            alive = self._tracker.alive()
            self._end(self._own, [key for key in self._own if key not in alive])
        return tracked

    def records(self, seen: FrameBoxes, states: dict[int, TrackState]) -> Batch:
        """A record for each box of a frame that `advance` has taken."""
        return self._decide([(o, states.get(row)) for row, o in seen.observations.items()])

    def summary(self, state: TrackState, stage: str | None = None) -> Batch:
        """A track's record, with the box of its best crop."""
        return self._decide([(state.best, state)], stage)

    def states(self) -> list[TrackState]:
        """The tracks that have not ended."""
        return [*self._given.values(), *self._own.values()]

    def _decide(
        self, pairs: Sequence[tuple[Observation, TrackState | None]], stage: str | None = None
    ) -> Batch:
        """A track's pooled scores take the place of a crop's own, even of a withheld one's."""
        items, rows = [], []
        for observation, state in pairs:
            item, scores = observation.item, observation.scores
            if state:
                item = item.at(track=state.track(stage), person=state.person)
            if state and state.pooled:
                item = replace(item, withheld=_OBJECT if state.is_an_object else None, aspect=1)
                scores = state.scores()
            items.append(item)
            rows += [] if scores is None else [scores]
        pipeline = self._pipeline
        # Embeddings are not pooled: each is that of the record's own crop.
        embeddings = pipeline.score(items)[1] if pipeline.feature_runner else None
        columns = len(pipeline.model.spec.attributes)
        return pipeline.decide(items, np.reshape(rows, (-1, columns)), embeddings)

    def _score(self, observations: Iterable[Observation]) -> None:
        pipeline = self._pipeline
        for batch in batches(observations):
            items = [observation.item for observation in batch]
            rows, _ = pipeline.score(items)
            rejected = pipeline.rule.rejects(rows, aspects(items)).tolist()
            shows = ~pipeline.unknown(rows)
            for row, observation in enumerate(batch):
                observation.scores, observation.shows = rows[row], shows[row]
                observation.is_withheld |= rejected[row]

    def _track(self, seen: FrameBoxes) -> Sequence[Hashable | None]:
        if self._tracker is None and seen.observations:
            with needs_extra("video"):
                from dropnet.scenes.tracker import Tracker
            self._tracker = Tracker(seen.min_confidence, self._fps)
        if self._tracker is None:
            return []
        return self._tracker.update(seen.found, seen.time, seen.thumbnail)

    def _id(self, key: Hashable) -> int:
        """The caller's id if it is a number. Others are numbered, and stay in `box_id`."""
        if str(key).isdecimal():
            return int(str(key))
        self.count += 1
        return self.count

    def _end(self, states: dict[Hashable, TrackState], keys: Iterable[Hashable]) -> None:
        self.ended += [state for state in map(states.pop, keys) if state.id is not None]
