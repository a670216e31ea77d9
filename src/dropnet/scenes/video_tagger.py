"""Detects and follows the people in one video or stream, with one model or several."""

from collections.abc import Iterator
from weakref import WeakSet

from dropnet.arrays import Pixels
from dropnet.images.boxes import Detections
from dropnet.results import Batch
from dropnet.scenes.motion import Motion, Region
from dropnet.scenes.observations import FrameBoxes
from dropnet.scenes.scene import SceneModels
from dropnet.scenes.track_pool import FAINT, TrackPool
from dropnet.scenes.tracks import TrackState

DEFAULT_FPS = 10.0  # the most frames that are looked at in a second


class VideoTagger:
    """Takes a video's frames in their order. `look` may work ahead, and in any thread."""

    def __init__(
        self, models: SceneModels, source: str, *, motion: bool = True, keeps_pixels: bool = False
    ) -> None:
        self._models, self._source, self._keeps_pixels = models, source, keeps_pixels
        self._tracks = [TrackPool(each.pipeline, models.zone_and_lines) for each in models.scenes]
        self._motion = Motion() if motion else None
        self._last: list[tuple[FrameBoxes, dict[int, TrackState]]] = []
        self._reported: WeakSet[TrackState] = WeakSet()

    def step(self, pixels: Pixels, number: int, time: float) -> None:
        """Takes a frame through all three steps."""
        region = self.region(pixels, time)
        self.advance(pixels, number, time, region, self.look(pixels, region))

    def region(self, pixels: Pixels, time: float) -> Region | None:
        return self._motion.region(pixels, time) if self._motion else None

    def look(self, pixels: Pixels, region: Region | None) -> list[Detections]:
        """Runs the detectors on the region."""
        if region and not region.box.area:
            return [Detections.none()] * len(self._tracks)
        return self._models.detect(pixels, FAINT, region.box if region else None)

    def advance(
        self,
        pixels: Pixels,
        number: int,
        time: float,
        region: Region | None,
        found: list[Detections],
    ) -> None:
        """Cuts, tracks and scores what `look` found."""
        if region:
            found = [
                region.merged(last[0].found, now)
                for last, now in zip(self._last, found, strict=True)
            ]
        seen = [
            FrameBoxes.detected(s, self._source, pixels, own, number, time, self._models.name(s))
            for s, own in zip(self._models.scenes, found, strict=True)
        ]
        if self._models.are_several:
            self._link(seen)
        self._last = []
        for own, tracks in zip(seen, self._tracks, strict=True):
            if self._keeps_pixels:
                own.keep_pixels()
            self._last.append((own, tracks.advance(own)))

    def finish(self) -> None:
        """Ends every track."""
        for tracks in self._tracks:
            tracks.finish()

    def ended(self, stage: str | None = None) -> Iterator[tuple[Batch, Pixels | None]]:
        """The record and the best crop of each track that the last step ended."""
        for tracks in self._tracks:
            for state in tracks.ended:
                yield tracks.summary(state, stage), state.best.pixels

    def newly_settled(self) -> Iterator[Batch]:
        for tracks in self._tracks:
            for state in tracks.states():
                if state.is_settled and state not in self._reported:
                    self._reported.add(state)
                    yield tracks.summary(state, "settled")

    def in_view(self) -> list[Batch]:
        """The records of the boxes in the last frame."""
        pairs = zip(self._tracks, self._last, strict=False)
        return [tracks.records(*last) for tracks, last in pairs]

    def nothing_found(self) -> Iterator[Batch]:
        """A record for each model that has had no track."""
        has_zone = self._models.zone_and_lines.zone is not None
        where = "in the zone" if has_zone else "for long enough to follow"
        for scenes, tracks in zip(self._models.scenes, self._tracks, strict=True):
            if not tracks.count:
                item = scenes.nothing_in(self._source, where)
                yield scenes.pipeline.tag([item.at(model=self._models.name(scenes))])

    def _link(self, seen: list[FrameBoxes]) -> None:
        """Tells each observation which of the lead model's it belongs to."""
        found = [own.found.take(list(own.observations)) for own in seen]
        observed = [list(own.observations.values()) for own in seen]
        for own, owners in zip(observed, self._models.owners(found), strict=True):
            for index, person in owners.items():
                own[index].owner = observed[0][person]
