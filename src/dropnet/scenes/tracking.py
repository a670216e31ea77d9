"""Follows people through a video, and gives one record for each track."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from edgefirst.tracker import ByteTrack
from msgspec.structs import replace

from dropnet.arrays import Floats, Pixels
from dropnet.batching import batches, map_in_order
from dropnet.boxes import Box, cut
from dropnet.detectors import Detection
from dropnet.detectors.base import Found
from dropnet.files import path_text
from dropnet.jobs import Portion
from dropnet.results import Reason, Result, Track
from dropnet.scenes.annotation import Annotator
from dropnet.scenes.pooling import Pool
from dropnet.tagger import Prepared, Tagger
from dropnet.video import Frame, Video

MIN_FRAMES = 3  # A shorter track is most often the detector's mistake.
_LOST_SECONDS = 1.0
_LOST_FRAMES = 3  # where frames are far apart
_LEAST_OVERLAP = 0.2
_TALL_ENOUGH = 64
_FAINT = 0.2  # Down to this share of the least confidence, a box keeps a track alive.


@dataclass(frozen=True)
class _Sighting:
    """One confident box in one frame."""

    frame: int
    time: float
    confidence: float
    prepared: Prepared
    scores: Floats
    pixels: Pixels | None  # the crop at its own size, if it may be drawn
    quality: float

    def rank(self) -> tuple[bool, float]:
        return self.prepared.withheld is None, self.quality


@dataclass
class _Follower:
    """All that is kept of a track, however long it is."""

    start: float
    best: _Sighting
    end: float = 0
    frames: int = 0
    number: int = 0  # given once it has enough frames
    pool: Pool = field(default_factory=Pool)

    def add(self, sighting: _Sighting) -> None:
        self.end, self.frames = sighting.time, self.frames + 1
        self.best = max(self.best, sighting, key=_Sighting.rank)
        if not sighting.prepared.withheld:
            self.pool.add(sighting.scores)


@dataclass(frozen=True)
class Tracking:
    tagger: Tagger
    detection: Detection
    fps: float
    annotator: Annotator | None

    def portions(self, path: str) -> Iterator[Portion]:
        """A track's record comes when the track ends."""
        source, video = path_text(path), Video(path)
        lifespan = _nanoseconds(max(_LOST_SECONDS, _LOST_FRAMES / self.fps))
        tracker = ByteTrack(self.detection.min_confidence, _LEAST_OVERLAP, 1.0, lifespan)
        followers: dict[str, _Follower] = {}
        numbers = count(1)
        looks = map_in_order(
            lambda frame: (frame, *self._look(source, frame)),
            _at_most(self.fps, video),
            self.tagger.threads,
        )
        for frame, found, sightings in looks:
            corners, confidences = (values.astype(np.float32) for values in found)
            classes = np.zeros(len(corners), np.uintp)
            tracks = tracker.update(corners, confidences, classes, _nanoseconds(frame.time))
            for row, sighting in sightings.items():
                if track := tracks[row]:
                    follower = followers.setdefault(track.uuid, _Follower(frame.time, sighting))
                    follower.add(sighting)
                    if follower.frames == MIN_FRAMES:
                        follower.number = next(numbers)
            alive = {track.info.uuid for track in tracker.get_active_tracks()}
            ended = [followers.pop(key) for key in list(followers) if key not in alive]
            yield Portion(path, self._records(path, ended), frame.progress)
        results = self._records(path, followers.values())
        if video.error:
            results.append(Result(source, error=Reason.of(video.error)))
        elif next(numbers) == 1:
            results.append(self.detection.nothing_in(source))
        yield Portion(path, results)

    def _look(self, source: str, frame: Frame) -> tuple[Found, dict[int, _Sighting]]:
        """Every box, and by their rows the sightings of the confident ones."""
        detection, pixels = self.detection, frame.pixels()
        found = detection.detector(pixels, _FAINT * detection.min_confidence)
        rows = np.flatnonzero(found.confidences >= detection.min_confidence)
        boxes = detection.framing.around(found.corners[rows], self.tagger.model.spec.input_size)
        prepared = self.tagger.prepare_boxes(source, pixels, boxes)
        clear = _clear_shares(found.corners[rows])
        sightings = {}
        for batch in batches(enumerate(prepared)):
            scores = iter(self.tagger.score([item for _, item in batch]))
            for index, item in batch:
                if item.error:  # A box in the network's padding shows nobody.
                    continue
                crop, inside = cut(pixels, boxes[index])
                confidence = float(found.confidences[rows[index]])
                sightings[int(rows[index])] = _Sighting(
                    frame.number,
                    frame.time,
                    confidence,
                    item,
                    next(scores),
                    crop.copy() if self.annotator else None,
                    _quality(confidence, boxes[index], inside, clear[index]),
                )
        return found, sightings

    def _records(self, path: str, followers: Iterable[_Follower]) -> list[Result]:
        results = []
        for follower in (follower for follower in followers if follower.number):
            best = follower.best
            scores = follower.pool.scores() if follower.pool.count else best.scores
            result = replace(
                self.tagger.results([best.prepared], scores[None], self.tagger.rule)[0],
                confidence=round(best.confidence, 3),
                frame=best.frame,
                time=best.time,
                track=Track(follower.number, follower.start, follower.end, follower.frames),
            )
            if self.annotator and best.pixels is not None:
                part = f".track-{follower.number}"
                self.annotator.write(path, best.pixels, [replace(result, box=None)], part)
            results.append(result)
        return results


def _at_most(fps: float, frames: Iterable[Frame]) -> Iterator[Frame]:
    """The first frame in each `1 / fps` seconds."""
    taken = -1
    for frame in frames:
        if (slot := int((frame.time + 0.001) * fps)) > taken:  # Times are rounded.
            taken = slot
            yield frame


def _clear_shares(corners: Floats) -> Floats:
    """For each box, the share that the box which covers most of it leaves free."""
    starts = np.maximum(corners[:, None, :2], corners[:, :2])
    shared = (np.minimum(corners[:, None, 2:], corners[:, 2:]) - starts).clip(0).prod(axis=2)
    areas = shared.diagonal().clip(1)
    np.fill_diagonal(shared, 0)
    return np.asarray(1 - shared.max(axis=1, initial=0) / areas)


def _quality(confidence: float, box: Box, inside: Box, clear: float) -> float:
    """The best crop is sure and tall enough, with nobody in the way and no edge of the frame."""
    # More height earns nothing: a track's tallest box is often around two people.
    height = min((inside.y2 - inside.y1) / _TALL_ENOUGH, 1)
    return confidence * height * clear * (1 if inside == box else 0.5)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
