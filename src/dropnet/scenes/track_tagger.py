"""`TrackTagger`: a video's frames in, and records with scores pooled by track out."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dropnet.crop_checks import unseen_colours
from dropnet.errors import DropnetError, ImageError, needs_extra
from dropnet.images import ImageInput, check_image, decode
from dropnet.images.boxes import as_boxes
from dropnet.results import Reason, Result
from dropnet.runners.batching import batches
from dropnet.scenes.observations import FrameBoxes, Observation
from dropnet.scenes.tracks import TrackState
from dropnet.tagger import Tagger, failed

if TYPE_CHECKING:
    from dropnet.scenes.scene import SceneTagger
    from dropnet.scenes.tracker import Tracker

USUAL_RATE = 25
FAINT = 0.2  # Down to this share of the least confidence, a box keeps a track alive.
_OBJECT = Reason("not_a_crop", "It never moves, and the detector is unsure: probably an object.")


class TrackTagger:
    """Tags the frames of one video in their order, and pools each track's scores.

    `fps` is the rate at which frames are given, from which their times are counted. A track whose
    id has been absent for more than `max_age` frames has ended, and is forgotten.
    """

    def __init__(
        self,
        tagger: "Tagger | SceneTagger",
        *,
        fps: float = USUAL_RATE,
        max_age: int = 60,
        source: str = "frame",
    ) -> None:
        if not fps > 0 or max_age < 0:
            raise DropnetError(
                f"fps must be above 0 and max_age not below, not {fps} and {max_age}."
            )
        self._scenes = None if isinstance(tagger, Tagger) else tagger
        self.tagger = tagger if isinstance(tagger, Tagger) else tagger.tagger
        self.source, self._fps, self._max_age = source, fps, max_age
        self.count = 0  # of the tracks that we have numbered
        self._frame = 0
        self._given: dict[Hashable, TrackState] = {}  # by the caller's ids
        self._own: dict[Hashable, TrackState] = {}  # by our tracker's keys
        self._tracker: Tracker | None = None
        self.ended_states: list[TrackState] = []

    def update(
        self,
        frame: ImageInput,
        detections: Any = None,
        tracker_id: Iterable[Hashable] | None = None,
        *,
        bgr: bool | None = None,
        time: float | None = None,
    ) -> list[Result]:
        """Returns a record for each detection, in order, with its track's scores so far.

        `detections` is a `supervision.Detections`, or [N, 4] as x1, y1, x2, y2 with their ids in
        `tracker_id`. An id of None or below 0 means no track. Boxes without ids are tracked
        here, and without `detections` the tagger's detector finds them too. `time` is the
        frame's, in seconds.
        """
        check_image("frame", frame)
        if bgr is None and isinstance(frame, np.ndarray) and hasattr(detections, "tracker_id"):
            raise TypeError(
                "supervision's arrays are BGR and dropnet's are RGB, so say which this is: "
                "bgr=True or bgr=False."
            )
        number = self._frame + 1
        time = round((number - 1) / self._fps, 3) if time is None else float(time)
        boxes = None if detections is None else as_boxes(detections)
        try:
            pixels = decode(frame, bgr=bool(bgr))
        except ImageError as error:
            self._frame, self.ended_states = number, []
            return self.tagger.tag_prepared(failed(self.source, Reason.of(error), boxes))
        if boxes is None:
            scenes = self._scenes or self.tagger.scenes
            found = scenes.detect(pixels, FAINT * scenes.detector.min_confidence)
            seen = FrameBoxes.detected(scenes, self.source, pixels, found, number, time)
        else:
            items = list(self.tagger.prepare_boxes(self.source, pixels, boxes))
            ids = _ids(detections, tracker_id, len(items))
            for item in items:
                item.frame, item.time = number, time
            for item, confidence in zip(items, _confidences(detections), strict=False):
                item.confidence = round(confidence, 3)
            for item, key in zip(items, ids or (), strict=False):
                item.box_id = None if key is None else str(key)
            seen = FrameBoxes.given(pixels, items, ids, number, time)
        return self.records(seen, self.advance(seen))

    @property
    def ended(self) -> list[Result]:
        """A record for each track that the last frame ended, with the box of its best crop."""
        return [self.summary(state) for state in self.ended_states]

    def finish(self) -> list[Result]:
        """Ends every track, as at the end of a video, and returns their records."""
        self.ended_states = [state for state in self.states() if state.id is not None]
        self._given, self._own, self._tracker = {}, {}, None
        return self.ended

    # The steps of `update`, for jobs that make their frames' `FrameBoxes` in several threads.

    def advance(self, seen: FrameBoxes) -> dict[int, TrackState]:
        """Scores the crops that need it and pools them. Returns each tracked row's state."""
        self._frame, self.ended_states = seen.number, []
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

    def records(self, seen: FrameBoxes, states: dict[int, TrackState]) -> list[Result]:
        """A record for each box of a frame that `advance` has taken."""
        return self._results([(o, states.get(row)) for row, o in seen.observations.items()])

    def summary(self, state: TrackState, stage: str | None = None) -> Result:
        """A track's record, with the box of its best crop."""
        return self._results([(state.best, state)], stage)[0]

    def states(self) -> list[TrackState]:
        """The tracks that have not ended."""
        return [*self._given.values(), *self._own.values()]

    def _results(
        self, pairs: Sequence[tuple[Observation, TrackState | None]], stage: str | None = None
    ) -> list[Result]:
        """A track's pooled scores take the place of a crop's own, even of a withheld one's."""
        items, rows = [], []
        for observation, state in pairs:
            item, scores = observation.item, observation.scores
            if state:
                item = replace(item, track=state.track(stage), person=state.person)
            if state and state.pooled:
                item.withheld, scores = _OBJECT if state.is_an_object else None, state.scores()
            items.append(item)
            rows += [] if scores is None else [scores]
        columns = len(self.tagger.model.spec.attributes)
        return self.tagger.results(items, np.reshape(rows, (-1, columns)), self.tagger.rule)

    def _score(self, observations: Iterable[Observation]) -> None:
        for batch in batches(observations):
            rows = self.tagger.score([observation.item for observation in batch])
            rejected = self.tagger.rule.rejects(rows).tolist()
            crops = np.array([observation.item.crop for observation in batch])
            unseen = unseen_colours(self.tagger.model.spec, crops)
            for row, observation in enumerate(batch):
                observation.scores, observation.shows = rows[row], ~unseen[row]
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
        self.ended_states += [state for state in map(states.pop, keys) if state.id is not None]


def _ids(
    detections: Any, given: Iterable[Hashable] | None, count: int
) -> list[Hashable | None] | None:
    given = getattr(detections, "tracker_id", None) if given is None else given
    if given is None:
        return None
    ids = list(given.tolist() if hasattr(given, "tolist") else given)
    if len(ids) != count:
        raise ValueError(f"There are {count} boxes and {len(ids)} ids. Give one id for each box.")
    return [_id_or_none(key) for key in ids]


def _id_or_none(key: Any) -> Any:
    """Trackers give whole numbers as floats too, and -1 or NaN for a box that has no track."""
    if isinstance(key, int | float | np.number):
        return int(key) if key >= 0 else None
    return key


def _confidences(detections: Any) -> list[float]:
    confidence = getattr(detections, "confidence", None)
    return [] if confidence is None else list(map(float, confidence))
