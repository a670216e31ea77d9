"""The job of `dropnet tag --detect`: a record for each box in a photo, or track in a video."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import TYPE_CHECKING

from dropnet.arrays import Pixels
from dropnet.errors import ImageError, needs_extra
from dropnet.files import path_text
from dropnet.images import decode, is_video
from dropnet.images.boxes import Detections
from dropnet.images.walk import ImageWalk
from dropnet.results import Reason, Result
from dropnet.runners.batching import map_in_order
from dropnet.scenes.annotation import Annotator
from dropnet.scenes.motion import Region
from dropnet.scenes.scene import Models
from dropnet.scenes.video_tagger import USUAL_FPS, VideoTagger
from dropnet.tagging.jobs import Portion

if TYPE_CHECKING:
    from dropnet.scenes.video import Frame


class DetectedBoxes:
    has_boxes = True

    def __init__(
        self,
        models: Models,
        files: ImageWalk,
        annotator: Annotator | None = None,
        fps: float | None = None,
        *,
        motion: bool = True,
    ) -> None:
        self._models, self._annotator, self._fps = models, annotator, fps or USUAL_FPS
        self.files, self._motion = files, motion
        has_videos = any(map(is_video, files))
        if has_videos:  # A missing extra stops the job now, and not hours later.
            with needs_extra("video"):
                from dropnet.scenes import tracker, video  # noqa: F401
        on_cpu = all(scenes.tagger.device == "cpu" for scenes in models.scenes)
        self.independent_files = on_cpu and not has_videos
        detectors = [scenes.detector for scenes in models.scenes]
        self.settings = {
            "detector": [part for d in detectors for part in (d.sha256, d.min_confidence)],
            "margin": [part for d in detectors for part in (d.framing.margin, d.framing.lift)],
            "fps": self._fps,
            "annotate": annotator and path_text(annotator.folder.resolve()),
        }
        self.settings |= {"tiles": detectors[0].tiles} if detectors[0].tiles else {}
        self.settings |= {} if motion else {"motion": False}

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        for are_videos, run in groupby(paths, is_video):
            if are_videos:
                yield from chain.from_iterable(map(self._tag_video, run))
            else:
                yield from map_in_order(self._tag_image, run, self._models.threads)

    def _tag_image(self, path: str) -> Portion:
        source = path_text(path)
        try:
            pixels = decode(path)
        except ImageError as error:
            return Portion(path, [Result(source, error=Reason.of(error))])
        results = self._models.tag(source, pixels)
        if self._annotator:
            self._annotator.write(path, pixels, results)
        return Portion(path, results)

    def _tag_video(self, path: str) -> Iterator[Portion]:
        """A track's record comes when the track ends."""
        from dropnet.scenes.video import Video

        source, video, annotator = path_text(path), Video(path), self._annotator
        tagger = VideoTagger(
            self._models, source, self._fps, motion=self._motion, keeps_pixels=bool(annotator)
        )

        def render(step: _Step) -> _Step:
            step.pixels = step.frame.pixels()
            return step

        def find_region(step: _Step) -> _Step:
            step.region = tagger.region(step.pixels, step.frame.time) if step.is_due else None
            return step

        def look(step: _Step) -> _Step:
            step.found = tagger.look(step.pixels, step.region) if step.is_due else []
            return step

        # An annotated video also shows the frames that are not due, with the last boxes.
        steps = (step for step in _steps(video, self._fps) if step.is_due or annotator)
        rendered = map_in_order(render, steps, self._models.threads, ahead=1)
        with annotator.video(path) if annotator else nullcontext() as show:
            for step in map_in_order(look, map(find_region, rendered), self._models.threads):
                frame = step.frame
                if step.is_due:
                    tagger.advance(step.pixels, frame.number, frame.time, step.region, step.found)
                    yield Portion(path, self._ended(path, tagger), frame.progress)
                if show:
                    show(step.pixels, frame.time, tagger.in_view())
        tagger.finish()
        results = self._ended(path, tagger)
        if video.error:
            yield Portion(path, [*results, Result(source, error=Reason.of(video.error))])
        else:
            yield Portion(path, [*results, *tagger.nothing_found()])

    def _ended(self, path: str, tagger: VideoTagger) -> list[Result]:
        ended = list(tagger.ended())
        for result, crop in ended:
            if self._annotator and crop is not None:
                self._annotator.write_track(path, crop, result)
        return [result for result, _ in ended]


@dataclass
class _Step:
    """A frame on its way through the threads."""

    frame: "Frame"
    is_due: bool
    pixels: Pixels = field(init=False)
    region: Region | None = field(init=False)
    found: list[Detections] = field(init=False)


def _steps(frames: Iterable["Frame"], fps: float) -> Iterator[_Step]:
    """The first frame in each `1 / fps` seconds is due to be looked at."""
    taken = -1
    for frame in frames:
        slot = int((frame.time + 0.001) * fps)  # Times are rounded.
        yield _Step(frame, slot > taken)
        taken = max(taken, slot)
