"""The job of `dropnet tag --detect`: a record for each box in a photo, or track in a video."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from dropnet.arrays import Pixels
from dropnet.errors import DropnetError, ImageError, needs_extra
from dropnet.files import path_text
from dropnet.images import decode, is_video, rotated
from dropnet.images.boxes import Detections
from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Pipeline, failed
from dropnet.results import Batch, Reason, results_of
from dropnet.runners.batching import map_in_order
from dropnet.scenes.annotation import Annotator
from dropnet.scenes.motion import Region
from dropnet.scenes.scene import SceneModels
from dropnet.scenes.video_tagger import DEFAULT_FPS, VideoTagger
from dropnet.tagging.jobs import Tagged

if TYPE_CHECKING:
    from dropnet.scenes.video import Frame


class DetectedBoxes:
    has_boxes = True

    def __init__(
        self,
        models: SceneModels,
        files: ImageWalk,
        annotator: Annotator | None = None,
        fps: float | None = None,
        *,
        motion: bool = True,
        rotate: int | None = None,
    ) -> None:
        self._models, self._annotator, self._fps = models, annotator, fps or DEFAULT_FPS
        self.files, self._motion = files, motion
        has_videos = any(map(is_video, files))
        if models.zone_and_lines.lines and not has_videos:
            raise DropnetError("--line needs a video, since it follows people from frame to frame.")
        if has_videos:  # A missing extra stops the job now, and not hours later.
            with needs_extra("video"):
                from dropnet.scenes import video  # noqa: F401
        on_cpu = all(scenes.pipeline.runner.device == "cpu" for scenes in models.scenes)
        self.independent_files = on_cpu and not has_videos
        detectors = [scenes.detector for scenes in models.scenes]
        self.settings = {
            "detector": [part for d in detectors for part in (d.sha256, d.min_confidence)],
            "margin": [part for s in models.scenes for part in (s.framing.margin, s.framing.lift)],
            "fps": self._fps,
            "annotate": annotator and path_text(annotator.folder.resolve()),
        }
        self.settings |= {"tiles": detectors[0].tiles} if detectors[0].tiles else {}
        lowered = [s.photo_confidence != s.detector.min_confidence for s in models.scenes]
        self.settings |= {"confidence in photographs": lowered} if any(lowered) else {}
        self.settings |= {} if motion else {"motion": False}
        self._rotate = rotate
        self.settings |= {"rotate": rotate} if rotate else {}
        self.settings |= models.zone_and_lines.settings

    def run(self, pipelines: Sequence[Pipeline], paths: Iterable[str]) -> Iterator[Tagged]:
        models = self._models.around(pipelines)
        for are_videos, run in groupby(paths, is_video):
            if are_videos:
                parts: Iterable[Tagged] = (p for path in run for p in self._tag_video(models, path))
            else:
                parts = map_in_order(partial(self._tag_image, models), run, models.threads)
            yield from (part.of_rotated(self._rotate) for part in parts)

    def _tag_image(self, models: SceneModels, path: str) -> Tagged:
        try:
            pixels = rotated(decode(path), self._rotate)
        except ImageError as error:
            return Tagged([path], [_failure(models, path, error)])
        batches = models.tag(path_text(path), pixels)
        if self._annotator:
            self._annotator.write(path, pixels, results_of(batches))
        return Tagged([path], batches)

    def _tag_video(self, models: SceneModels, path: str) -> Iterator[Tagged]:
        """A track's record comes when the track ends."""
        from dropnet.scenes.video import Video

        source, video, annotator = path_text(path), Video(path, self._rotate), self._annotator
        tagger = VideoTagger(models, source, motion=self._motion, keeps_pixels=bool(annotator))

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
        rendered = map_in_order(render, steps, models.threads, ahead=1)
        with annotator.video(path) if annotator else nullcontext() as show:
            for step in map_in_order(look, map(find_region, rendered), models.threads):
                frame = step.frame
                if step.is_due:
                    tagger.advance(step.pixels, frame.number, frame.time, step.region, step.found)
                    yield Tagged([path], self._ended(path, tagger), frame.progress)
                if show:
                    in_view = [result for result in results_of(tagger.in_view()) if result.track]
                    show(step.pixels, frame.time, in_view)
        tagger.finish()
        last = [_failure(models, path, video.error)] if video.error else tagger.nothing_found()
        yield Tagged([path], [*self._ended(path, tagger), *last])

    def _ended(self, path: str, tagger: VideoTagger) -> list[Batch]:
        ended = list(tagger.ended())
        for batch, crop in ended:
            if self._annotator and crop is not None:
                self._annotator.write_track(path, crop, *batch.results())
        return [batch for batch, _ in ended]


def _failure(models: SceneModels, path: str, error: ImageError) -> Batch:
    return models.scenes[0].pipeline.tag(failed(path_text(path), Reason.of(error)))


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
