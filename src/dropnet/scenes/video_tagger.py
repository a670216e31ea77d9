"""Detects and follows the people in one video or stream, with one model or several."""

from collections.abc import Iterator
from weakref import WeakSet

from dropnet.arrays import Pixels
from dropnet.images.boxes import Box, Detections, cut
from dropnet.results import Batch
from dropnet.scenes.motion import Motion, Region
from dropnet.scenes.observations import FrameBoxes
from dropnet.scenes.scene import SceneModels
from dropnet.scenes.track_pool import FAINT, TrackPool
from dropnet.scenes.tracks import TrackState

USUAL_FPS = 10.0  # the most frames that are looked at in a second


class VideoTagger:
    """Takes a video's frames in their order. `look` may work ahead, and in any thread."""

    def __init__(
        self,
        models: SceneModels,
        source: str,
        fps: float,
        *,
        motion: bool = True,
        keeps_pixels: bool = False,
    ) -> None:
        self._models, self._source, self._keeps_pixels = models, source, keeps_pixels
        self._tracks = [TrackPool(scenes.pipeline, fps) for scenes in models.scenes]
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
        self._last = []
        for scenes, tracks, own in zip(self._models.scenes, self._tracks, found, strict=True):
            name = self._models.name(scenes)
            seen = FrameBoxes.detected(scenes, self._source, pixels, own, number, time, name)
            for observation in seen.observations.values() if self._keeps_pixels else ():
                if box := observation.item.place.box:
                    observation.pixels = cut(pixels, Box(*box))[0].copy()
            self._last.append((seen, tracks.advance(seen)))
        if self._models.are_several:
            self._link()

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
        for scenes, tracks in zip(self._models.scenes, self._tracks, strict=True):
            if not tracks.count:
                item = scenes.nothing_in(self._source, "for long enough to follow")
                yield scenes.pipeline.tag([item.at(model=self._models.name(scenes))])

    def _link(self) -> None:
        """Gives each track the id of the lead model's track that it is most often seen with."""
        found = [seen.found.take(list(states)) for seen, states in self._last]
        people = list(self._last[0][1].values())
        for (_, states), owners in zip(self._last, self._models.owners(found), strict=True):
            for index, state in enumerate(states.values()):
                if index in owners and (person := people[owners[index]].id) is not None:
                    state.vote_for(person)
