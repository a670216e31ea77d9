"""`TrackTagger`: a video's frames in, and records with scores pooled by track out."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from dropnet.errors import DropnetError, ImageError
from dropnet.images import ImageInput, check_image, decode, rotated
from dropnet.images.boxes import as_boxes
from dropnet.pipeline import failed
from dropnet.results import BoxWithCrop, Reason, Result
from dropnet.scenes.detections import channel_order
from dropnet.scenes.observations import FrameBoxes, Observation
from dropnet.scenes.scene import CropTagger, SceneTagger
from dropnet.scenes.track_pool import DEFAULT_MAX_AGE, DEFAULT_RATE, FAINT, TrackPool
from dropnet.scenes.zones import ZoneAndLines


class TrackTagger:
    """Tags the frames of one video in their order, and pools each track's scores.

    `fps` is the rate at which frames are given, from which their times are counted. A track whose
    id has been absent for more than `max_age` frames has ended, and is forgotten. `zone` is a
    polygon that people must stand in, and `lines` has the two ends of each line by its name.
    `rotate` first turns each frame clockwise, and all positions are in the turned frame.
    """

    def __init__(
        self,
        tagger: CropTagger | SceneTagger,
        *,
        fps: float = DEFAULT_RATE,
        max_age: int = DEFAULT_MAX_AGE,
        source: str = "frame",
        rotate: int | None = None,
        zone: ArrayLike | None = None,
        lines: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        if not fps > 0 or max_age < 0:
            raise DropnetError(
                f"fps must be above 0 and max_age not below, not {fps} and {max_age}."
            )
        self.tagger, self.source, self._fps, self._frame = tagger, source, fps, 0
        self._pool = TrackPool(tagger.pipeline, ZoneAndLines(zone, lines), max_age)
        self._rotate = rotate
        self._boxes: list[BoxWithCrop] = []  # of the last frame's records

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
        bgr = channel_order(frame, bgr) if hasattr(detections, "tracker_id") else bool(bgr)
        tagger, pool, number = self.tagger, self._pool, self._frame + 1
        time = round((number - 1) / self._fps, 3) if time is None else float(time)
        boxes = None if detections is None else as_boxes(detections)
        try:
            pixels = rotated(decode(frame, bgr=bgr), self._rotate)
        except ImageError as error:
            self._frame, pool.ended = number, []
            return tagger.pipeline.tag(failed(self.source, Reason.of(error), boxes)).results()
        if boxes is None:
            scenes = tagger if isinstance(tagger, SceneTagger) else tagger.scenes
            found = scenes.detect(pixels, FAINT * scenes.detector.min_confidence)
            seen = FrameBoxes.detected(scenes, self.source, pixels, found, number, time)
        else:
            ids = _ids(detections, tracker_id, len(boxes))
            names = (None if key is None else str(key) for key in ids or [None] * len(boxes))
            crops = tagger.pipeline.prepare_boxes(self.source, pixels, boxes)
            items = [
                item.at(frame=number, time=time, box_id=name, confidence=confidence)
                for item, name, confidence in zip(
                    crops, names, _confidences(detections), strict=False
                )
            ]
            seen = FrameBoxes.given(pixels, items, ids, number, time)
        self._frame = number
        seen.keep_pixels()
        batch = pool.records(seen, pool.advance(seen), everyone=boxes is not None)
        shown = (o for o in seen.observations.values() if o.is_in_zone or boxes is not None)
        for box in self._boxes:  # A caller may keep every record, and must not run out of memory.
            box.crop = None
        results = list(map(self._completed, batch.results(), shown))
        self._boxes = [result.box for result in results if isinstance(result.box, BoxWithCrop)]
        return results

    @property
    def ended(self) -> list[Result]:
        """A record for each track that the last frame ended, with the box of its best crop."""
        pool = self._pool
        return [
            self._completed(pool.summary(state).results()[0], state.best) for state in pool.ended
        ]

    def finish(self) -> list[Result]:
        """Ends every track, as at the end of a video, and returns their records."""
        self._pool.finish()
        return self.ended

    def _completed(self, result: Result, observation: Observation) -> Result:
        box = result.box and BoxWithCrop(result.box, observation.pixels)
        return replace(result, box=box, rotate=self._rotate or None)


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


def _confidences(detections: Any) -> Iterable[float | None]:
    confidence = getattr(detections, "confidence", None)
    return repeat(None) if confidence is None else (round(float(each), 3) for each in confidence)
