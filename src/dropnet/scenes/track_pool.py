"""Follows the boxes of one video from frame to frame, and pools each track's scores."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from dropnet.arrays import Floats
from dropnet.pipeline import Pipeline, Prepared, aspects
from dropnet.results import Batch, Reason
from dropnet.runners.batching import batches
from dropnet.scenes.observations import FrameBoxes, Observation
from dropnet.scenes.tracker import Tracker, Tracklet
from dropnet.scenes.tracks import LARGE_SAMPLING, USUAL_SAMPLING, TrackState
from dropnet.scenes.zones import ZoneAndLines

DEFAULT_RATE = 25
DEFAULT_MAX_AGE = 60
FAINT = 0.2  # Down to this share of the least confidence, a box keeps a track alive.
_SURE_CROP = 0.9
_OBJECT = Reason("not_a_crop", "It never moves and hardly looks like a person: probably an object.")
_OUTSIDE = Reason("outside_zone", "This person stands outside the zone.")


class TrackPool:
    """A track with the caller's id ends when that has been absent for over `max_age` frames."""

    def __init__(
        self, pipeline: Pipeline, zone_and_lines: ZoneAndLines, max_age: int = DEFAULT_MAX_AGE
    ) -> None:
        self._pipeline, self._zone_and_lines, self._max_age = pipeline, zone_and_lines, max_age
        self.count = 0  # of the tracks that we have numbered
        self._states: dict[Hashable, TrackState] = {}  # by our tracklets, or the caller's ids
        self._tracker = Tracker()
        self.ended: list[TrackState] = []  # by the last step
        self._sampling = LARGE_SAMPLING if pipeline.model.spec.is_large else USUAL_SAMPLING
        spec = pipeline.model.spec
        names = spec.attributes
        self._is_facing = np.array([name.startswith("facing_") for name in names])
        self._is_crop = np.array([name == spec.crop_attribute for name in names])
        # These change as a person turns or is hidden, so they do not tell who it is.
        self._is_passing = self._is_facing | self._is_crop | np.isin(names, [*spec.gates])

    def finish(self) -> None:
        """Ends every track."""
        self.ended = self.states()
        self._states, self._tracker = {}, Tracker()

    def advance(self, seen: FrameBoxes) -> dict[int, TrackState]:
        """Scores the crops that need it and pools them. Returns each tracked row's state."""
        self._zone_and_lines.check_fit(*seen.pixels.shape[1::-1])
        keys: Mapping[int, Any]
        keys = self._tracker.predict(seen) if seen.ids is None else dict(enumerate(seen.ids))
        self._number()  # A new frame can tell that the last one was long enough for a track.
        over = [key for key in self._states if self._is_over(key, seen)]
        self.ended = [state for state in map(self._states.pop, over) if state.id is not None]
        readable = {row: o for row, o in seen.observations.items() if seen.has_crop[row]}
        for observation in readable.values():
            box = (observation.owner or observation).item.place.box
            observation.is_in_zone = self._zone_and_lines.keeps(box)
        unscored = {
            row: key
            for row, key in keys.items()
            if row in readable
            and key in self._states
            and not self._states[key].needs_scores(readable[row])
        }
        appearances = np.full((len(seen.has_crop), len(self._is_facing)), np.nan)
        for rows in batches(row for row in readable if row not in unscored):
            appearances[rows] = self._score([readable[row] for row in rows])
        if seen.ids is None:
            keys = self._tracker.update(seen, appearances, unscored)
        tracked = {}
        for row, observation in readable.items():
            if (key := keys.get(row)) is not None:
                if key not in self._states:
                    self._states[key] = TrackState(
                        observation, self._zone_and_lines, self._sampling
                    )
                tracked[row] = state = self._states[key]
                state.add(observation)
                state.last_frame = seen.number
        self._number()
        for row, state in tracked.items():
            readable[row].track_id, owner = state.id, readable[row].owner
            if owner and owner.track_id is not None:
                state.people[owner.track_id] += 1
        return tracked

    def records(
        self, seen: FrameBoxes, states: dict[int, TrackState], *, everyone: bool = False
    ) -> Batch:
        """A record for each box in the zone, of a frame that `advance` has taken."""
        boxes = seen.observations.items()
        return self._decide([(o, states.get(row)) for row, o in boxes if everyone or o.is_in_zone])

    def summary(self, state: TrackState, stage: str | None = None) -> Batch:
        """A track's record, with the box of its best crop."""
        return self._decide([(state.best, state)], stage)

    def states(self) -> list[TrackState]:
        """The tracks that have an id, and have not ended."""
        return [state for state in self._states.values() if state.id is not None]

    def _decide(
        self, pairs: Sequence[tuple[Observation, TrackState | None]], stage: str | None = None
    ) -> Batch:
        """A track's pooled scores take the place of a crop's own, even of a withheld one's."""
        items, rows = [], []
        for observation, state in pairs:
            item, scores = observation.item, observation.scores
            if not observation.is_in_zone:
                items.append(Prepared(item.source, withheld=_OUTSIDE, place=item.place))
                continue
            if state:
                person = max(state.people, key=state.people.__getitem__, default=None)
                item = item.at(track=state.track(stage), person=person)
            if state and state.pooled:
                item = replace(item, withheld=_OBJECT if state.is_an_object else None, aspect=1)
                # People turn, so the way that they face is one crop's.
                shown = state.best if observation is state.best else state.latest
                scores = np.where(self._is_facing, np.asarray(shown.scores), state.scores())
            items.append(item)
            rows += [] if scores is None else [scores]
        pipeline = self._pipeline
        # Embeddings are not pooled: each is that of the record's own crop.
        embeddings = pipeline.score(items)[1] if pipeline.feature_runner else None
        return pipeline.decide(items, np.reshape(rows, (-1, len(self._is_facing))), embeddings)

    def _score(self, observations: Sequence[Observation]) -> Floats:
        """Returns the crops' appearances: their log-odds, and NaN where those tell nothing.

        Log-odds are linear in the embedding, and every back end gives them.
        """
        pipeline, items = self._pipeline, [observation.item for observation in observations]
        rows, _ = pipeline.score(items)
        rejected, shows = pipeline.rule.rejects(rows, aspects(items)), ~pipeline.unknown(rows)
        for row, observation in enumerate(observations):
            observation.scores, observation.shows = rows[row], shows[row]
            observation.is_withheld |= bool(rejected[row])
            observation.is_doubtful &= bool((rows[row, self._is_crop] < _SURE_CROP).any())
        scores, tells = rows.clip(0.001, 0.999), shows & ~self._is_passing & ~rejected[:, None]
        return np.where(tells, np.log(scores / (1 - scores)), np.nan)

    def _is_over(self, key: Hashable, seen: FrameBoxes) -> bool:
        if isinstance(key, Tracklet):
            return key not in self._tracker.tracklets
        return seen.number - self._states[key].last_frame > self._max_age + 1

    def _number(self) -> None:
        """Keeps the caller's ids if they are numbers. Others are numbered, and stay in `box_id`."""
        for key, state in self._states.items():
            if state.id is None and state.frames and getattr(key, "is_confirmed", True):
                self.count += not str(key).isdecimal()
                state.id = int(str(key)) if str(key).isdecimal() else self.count
