"""Joins the boxes of successive frames with ByteTrack (Zhang et al. 2022)."""

import math
from functools import partial

import numpy as np
from edgefirst.tracker import ByteTrack

from dropnet.arrays import Floats
from dropnet.images.boxes import Detections

_MIN_FRAMES = 3  # A shorter track is most often the detector's mistake.
_MIN_SECONDS = 0.29  # Where frames are far apart, a passer-by is in fewer of them.
_LOST_SECONDS = 1.0
_LOST_FRAMES = 3  # where frames are far apart
_LEAST_OVERLAP = 0.2
_CUT = 20  # by how much more the thumbnail changes than in the frame before, in levels of 255


class Tracker:
    """ByteTrack, started afresh after each cut or pause in the video."""

    def __init__(self, min_confidence: float, fps: float) -> None:
        lifespan = _nanoseconds(max(_LOST_SECONDS, _LOST_FRAMES / fps))
        self._new = partial(ByteTrack, min_confidence, _LEAST_OVERLAP, 1.0, lifespan)
        self._byte_track = self._new()
        self._last: tuple[float, Floats] | None = None
        self._step = self._change = math.inf  # of the time and the thumbnail, in the last frame
        self._pace = 0.0  # the usual seconds between frames

    def update(self, found: Detections, time: float, thumbnail: Floats) -> list[str | None]:
        """Returns the key of each box's track."""
        self._restart_after_a_break(time, thumbnail)
        xyxy, confidence = (values.astype(np.float32) for values in found)
        classes = np.zeros(len(xyxy), np.uintp)
        tracks = self._byte_track.update(xyxy, confidence, classes, _nanoseconds(time))
        return [track.uuid if track else None for track in tracks]

    def alive(self) -> set[str]:
        return {track.info.uuid for track in self._byte_track.get_active_tracks()}

    def confirms(self, frames: int) -> bool:
        """Whether a track of so many frames is long enough to report."""
        return frames >= _MIN_FRAMES or frames * self._pace >= _MIN_SECONDS

    def _restart_after_a_break(self, time: float, thumbnail: Floats) -> None:
        last, self._last = self._last, (time, thumbnail)
        if last is None:
            return
        step, change = time - last[0], float(np.abs(thumbnail - last[1]).mean())
        # The tracker's lifespan does not cover a pause: it matches a track before it expires it.
        is_pause = not 0 <= step <= max(_LOST_SECONDS, _LOST_FRAMES * self._step)
        if is_pause or change > self._change + _CUT:
            self._byte_track = self._new()
        self._pace, self._step, self._change = min(step, self._step), step, change


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
