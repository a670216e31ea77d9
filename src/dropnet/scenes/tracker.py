"""Joins the boxes of successive frames by their motion and their appearance.

As in DeepSORT (Wojke et al. 2017), a match's cost adds a Kalman filter's surprise at the box to
the difference in appearance. As in ByteTrack (Zhang et al. 2022), faint boxes are matched last.
Lengths are in heights of a box and times in seconds, so sizes and frame rates do not matter.
"""

import math

import cv2
import numpy as np

from dropnet.arrays import Decisions, Floats, Pixels
from dropnet.scenes.observations import FrameBoxes

_MIN_FRAMES, _MIN_SECONDS = 3, 0.29  # Either confirms a track. A shorter one is most often false.
_LOST, _JUST_LOST = 3.0, 1.0  # seconds
_CUT = 20  # by how much more the thumbnail changes than in the frame before, in levels of 255
# Standard deviations: of a box's centre and its size, a newcomer's speed, and that a second later.
_CENTRE, _SIZE, _SPEED, _SPEED_CHANGE = 0.07, 0.2, 0.7, 0.55
_MOST_COST = 12  # of a match, as a negative log-likelihood
_CLOSE = 3  # Motion alone decides under this cost, if no rival comes within as much of it.
_OTHER_PERSON = 1.2  # the least squared difference in a log-odds that speaks for someone else
_ATTRIBUTE_WEIGHT = 0.11  # Attributes are far from independent.
_REMEMBERED_CROPS = 20  # so that an appearance can follow the light


class Tracklet:
    """One person's box, under a Kalman filter of constant velocity, and their appearance."""

    def __init__(self, box: Floats, time: float, appearance: Floats) -> None:
        self.box, self.time = box.copy(), time  # Its centre's x and y, its width and its height.
        self.velocity: Floats = np.zeros(2)
        # The variances of the place and the speed, and their covariance, are the same for x and y.
        self.variance, self._speed_variance, self._covariance = _CENTRE**2, _SPEED**2, 0.0
        self.appearance, self.is_confirmed = appearance, False
        self.frames = self._crops = 1

    def predict(self, seconds: float) -> None:
        self.box[:2] += seconds * self.velocity
        speed, noise = self._speed_variance, _SPEED_CHANGE**2 * seconds
        self.variance += seconds * (2 * self._covariance + seconds * (speed + noise / 3))
        self._covariance += seconds * (speed + noise / 2)
        self._speed_variance += noise

    def correct(self, box: Floats, time: float) -> None:
        error, spread = box - self.box, self.variance + _CENTRE**2
        gain, speed_gain = self.variance / spread, self._covariance / spread
        self.box += gain * error
        self.velocity += speed_gain * error[:2]
        self._speed_variance -= speed_gain * self._covariance
        self.variance, self._covariance = (1 - gain) * self.variance, (1 - gain) * self._covariance
        self.time, self.frames = time, self.frames + 1

    def remember(self, appearance: Floats) -> None:
        self._crops = min(self._crops + 1, _REMEMBERED_CROPS)
        mean = self.appearance + (appearance - self.appearance) / self._crops
        # Of a number and NaN, fmax takes the number.
        self.appearance = np.where(np.isnan(mean), np.fmax(self.appearance, appearance), mean)

    def is_inside(self, frame: Pixels) -> bool:
        return bool(0 < self.box[0] < frame.shape[1] and 0 < self.box[1] < frame.shape[0])

    def confirm(self, pace: float) -> None:
        self.is_confirmed |= self.frames >= _MIN_FRAMES or self.frames * pace >= _MIN_SECONDS


class Tracker:
    """Give each frame to `predict`, score the crops that need it, and then call `update`."""

    def __init__(self) -> None:
        self.tracklets: list[Tracklet] = []
        self._last: tuple[float, Floats] | None = None
        self._step = self._change = math.inf  # of the time and the thumbnail, in the last frame
        self._pace = 0.0  # the usual seconds between frames
        self._usual = 0.0  # how much one person's crops differ in this video

    def predict(self, seen: FrameBoxes) -> dict[int, Tracklet]:
        """Ends the lost tracks. Returns the rows whose track is plain without their appearance."""
        before = self._last and self._last[0]
        self._move_on(seen)
        tracklets, corners = self.tracklets, seen.found.xyxy.reshape(-1, 2, 2)
        self._boxes = np.hstack([corners.mean(axis=1), (corners[:, 1] - corners[:, 0]).clip(1)])
        expected = np.reshape([t.box for t in tracklets], (-1, 1, 4))
        spread = np.reshape([t.variance + _CENTRE**2 for t in tracklets], (-1, 1))
        errors = ((self._boxes - expected) / expected[..., 3:]) ** 2
        surprise = errors[..., :2].sum(axis=2) / spread + errors[..., 2:].sum(axis=2) / _SIZE**2
        self._costs = surprise / 2 + np.log(spread / _CENTRE**2)  # [tracklets, rows]
        in_view = np.array([t.is_confirmed and t.time == before for t in tracklets], np.bool_)
        self._is_close = (self._costs < _CLOSE) & in_view[:, None]
        costs = np.where(seen.has_crop, self._costs, np.inf)
        return {
            row: tracklets[index]
            for index, row in np.argwhere(self._is_close & seen.has_crop).tolist()
            if (np.append(costs[index], costs[:, row]) < costs[index, row] + _CLOSE).sum() == 2
        }

    def update(
        self, seen: FrameBoxes, appearances: Floats, decided: dict[int, Tracklet]
    ) -> dict[int, Tracklet]:
        """Returns each row's track. `appearances` has a row for each box, and NaN if unknown."""
        tracklets, matches = self.tracklets, dict(decided)
        known = np.reshape([t.appearance for t in tracklets], (-1, 1, appearances.shape[1]))
        squares = (appearances - known) ** 2
        evidence = np.nansum(squares / max(_OTHER_PERSON, 3 * self._usual) - 1, axis=2)
        costs = self._costs + _ATTRIBUTE_WEIGHT * evidence
        fits = (costs < _MOST_COST) & seen.has_crop
        confirmed = np.array([t.is_confirmed for t in tracklets], np.bool_)[:, None]
        # A hidden person comes before a newcomer, who may be that person half hidden.
        for allowed in (fits & confirmed, fits, self._is_close & ~seen.has_crop):
            self._match(matches, costs, allowed)
        scored = np.flatnonzero(np.isfinite(appearances).any(axis=1)).tolist()
        for row, tracklet in matches.items():
            tracklet.correct(self._boxes[row], seen.time)
            if row in scored:
                tracklet.remember(appearances[row])
                own = squares[tracklets.index(tracklet), row]
                if len(own := own[np.isfinite(own)]):
                    self._usual += (own.mean() - self._usual) / _REMEMBERED_CROPS
        # A box over someone who was just lost most often holds a part of them, or two people.
        lost = [t for t in tracklets if t.is_confirmed and 0 < seen.time - t.time <= _JUST_LOST]
        offsets = np.abs(np.reshape([t.box[:2] for t in lost], (-1, 1, 2)) - self._boxes[:, :2])
        is_new = seen.has_crop & (offsets > self._boxes[:, 2:] / 2).any(axis=2).all(axis=0)
        for row in sorted({*np.flatnonzero(is_new).tolist()} - matches.keys()):
            matches[row] = Tracklet(self._boxes[row], seen.time, appearances[row])
            tracklets.append(matches[row])
        for tracklet in tracklets:
            tracklet.confirm(self._pace)
        return matches

    def _move_on(self, seen: FrameBoxes) -> None:
        """Keeps those who were in view, and those who seem to be hidden inside the picture."""
        # The thumbnail is so coarse that people's movements hardly change it, while a cut does.
        sampled = cv2.resize(seen.pixels, (128, 128))
        thumbnail = cv2.resize(sampled, (16, 16), interpolation=cv2.INTER_AREA)
        last, self._last = self._last, (seen.time, thumbnail.astype(np.float64))
        if last is None:
            return
        step, change = seen.time - last[0], float(np.abs(thumbnail - last[1]).mean())
        is_cut = step < 0 or change > self._change + _CUT
        self._pace, self._step, self._change = min(step, self._step), abs(step), change
        for tracklet in self.tracklets:
            tracklet.confirm(self._pace)  # In the first frame, the pace was not known.
            tracklet.predict(step)
        self.tracklets = [
            t
            for t in ([] if is_cut else self.tracklets)
            if seen.time - t.time <= max(_LOST, _MIN_FRAMES * self._pace)
            and (t.time == last[0] or (t.is_confirmed and t.is_inside(seen.pixels)))
        ]

    def _match(self, matches: dict[int, Tracklet], costs: Floats, allowed: Decisions) -> None:
        """Adds allowed pairs, the cheapest first."""
        for index, row in np.argwhere(allowed)[np.argsort(costs[allowed], kind="stable")].tolist():
            if row not in matches and self.tracklets[index] not in matches.values():
                matches[row] = self.tracklets[index]
