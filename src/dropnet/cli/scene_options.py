"""The options of `dropnet tag` for input that is not crops, and the job that they choose."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace
from typer import Option

from dropnet.cli.console import log
from dropnet.errors import DropnetError, needs_extra
from dropnet.scenes.addresses import is_live

if TYPE_CHECKING:
    from dropnet.images.walk import ImageWalk
    from dropnet.pipeline import Pipeline
    from dropnet.results import Result
    from dropnet.scenes.annotation import Annotator
    from dropnet.scenes.scene import SceneModels
    from dropnet.scenes.zones import ZoneAndLines
    from dropnet.tagging.jobs import Job

_option = partial(Option, rich_help_panel="Whole pictures, video and cameras")

Boxes = Annotated[
    Path | None,
    _option(
        help="Take the boxes in a file (COCO, MOT, CSV, CVAT, VOC, Label Studio) or a YOLO folder."
    ),
]
Classes = Annotated[
    list[str] | None,
    _option("--class", help="The name or number of a class in --boxes. May be repeated."),
]
Pool = Annotated[bool, _option(help="Take --boxes with the same track id for one person.")]
Detect = Annotated[bool, _option("--detect", help="Find the people or faces, and take each one.")]
Subject = Annotated[
    str | None, _option(help="person or face. Default: the model's subject, and person for label.")
]
Detector = Annotated[
    list[str] | None,
    _option(help="An ONNX file, its folder, or its name on Hugging Face. One for each subject."),
]
MinConfidence = Annotated[
    float | None, _option(help="The least confidence of a box. Lower finds more, and more wrongly.")
]
Margin = Annotated[
    float | None, _option(help="Added to each side of a detected box, as a share of it.")
]
Tiles = Annotated[
    int | None,
    _option(help="Tiles across a picture, to find small people. 1 is none. Default: by its size."),
]
Fps = Annotated[
    float | None,
    _option(
        help="The most frames to look at in a second of video (default: 10). "
        "With --boxes, the rate of a folder's frames (default: 25)."
    ),
]
Motion = Annotated[bool, _option(help="In video, detect only where the picture has changed.")]
Rotate = Annotated[
    int | None,
    _option(metavar="90|180|270", help="Turn each picture clockwise, for a camera on its side."),
]
Zone = Annotated[
    str | None,
    _option(metavar="X,Y,X,Y,...", help="Keep only the people who stand in this polygon."),
]
Lines = Annotated[
    list[str] | None,
    _option(
        "--line", metavar="NAME=X,Y,X,Y", help="Record who crosses this line. May be repeated."
    ),
]
Insecure = Annotated[
    bool, _option("--insecure", help="Accept any certificate from a camera, as if it were trusted.")
]
Annotate = Annotated[
    Path | None,
    _option(metavar="FOLDER", help="Write pictures and videos that show the boxes and tags."),
]


@dataclass(frozen=True)
class SceneOptions:
    """Each field is an option of the command."""

    boxes: Boxes = None
    classes: Classes = None
    detect: Detect = False
    subject: Subject = None
    detector: Detector = None
    min_confidence: MinConfidence = None
    margin: Margin = None
    fps: Fps = None
    annotate: Annotate = None
    pool: Pool = True
    tiles: Tiles = None
    motion: Motion = True
    rotate: Rotate = None
    zone: Zone = None
    line: Lines = None
    insecure: Insecure = False

    def __post_init__(self) -> None:
        if self.boxes and self.detect:
            raise DropnetError("Give --boxes or --detect, not both.")
        if not self.boxes and (self.classes or not self.pool):
            raise DropnetError(f"--{'class' if self.classes else 'no-pool'} needs --boxes.")
        for name in ("detector", "margin", "tiles"):
            if getattr(self, name) not in (None, []) and not self.detect:
                raise DropnetError(f"--{name} needs --detect.")
        for name in ("subject", "min_confidence", "annotate", "rotate", "zone", "line", "fps"):
            if getattr(self, name) not in (None, []) and not (self.boxes or self.detect):
                raise DropnetError(f"--{name.replace('_', '-')} needs --boxes or --detect.")
        if not (self.motion or self.detect):
            raise DropnetError("--no-motion needs --detect.")
        if self.rotate not in (None, 90, 180, 270):
            raise DropnetError(f"--rotate must be 90, 180 or 270, not {self.rotate}.")
        if self.fps is not None and not 0.1 <= self.fps <= 1000:
            raise DropnetError(f"--fps must be from 0.1 to 1000, not {self.fps:g}.")

    def job(self, pipelines: Sequence["Pipeline"], files: "ImageWalk") -> "Job":
        from dropnet.tagging.jobs import WholeImages

        if self.detect:
            from dropnet.tagging.detected_boxes import DetectedBoxes

            models, annotator = self.models(pipelines), self._annotator(files)
            return DetectedBoxes(
                models, files, annotator, self.fps, motion=self.motion, rotate=self.rotate
            )
        (pipeline,) = pipelines
        return self._given(pipeline, files, self.boxes) if self.boxes else WholeImages(files)

    def is_live(self, paths: Sequence[str]) -> bool:
        return any(map(is_live, paths))

    def tag_live(
        self,
        pipelines: Sequence["Pipeline"],
        paths: Sequence[str],
        output: str | None,
        show: Callable[[list["Result"]], None],
    ) -> None:
        """Tags a stream or a camera until Ctrl-C or SIGTERM, and then ends the open tracks."""
        if len(paths) > 1:
            raise DropnetError("Give a stream or a camera alone. Run one command for each.")
        if not self.detect:
            raise DropnetError("An address is taken for a live stream, which needs --detect.")
        if self.annotate:
            raise DropnetError("--annotate is for files. Record the stream, and tag the recording.")
        with needs_extra("video"):
            from dropnet.scenes import live
            from dropnet.scenes.video_tagger import DEFAULT_FPS, VideoTagger

        with ExitStack() as stack:
            write = stack.enter_context(live.appending(output)) if output else show
            fps = self.fps or DEFAULT_FPS
            frames = live.LiveFrames(paths[0], fps, rotate=self.rotate, insecure=self.insecure)
            tagger = VideoTagger(self.models(pipelines), frames.name, motion=self.motion)
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, frames.stop))
            log(f"Watching {frames.name}. Ctrl-C stops.")
            for results in filter(None, live.tag_live(frames, tagger)):
                write([replace(result, rotate=self.rotate) for result in results])
        log(f"Looked at {frames.taken:,} of {frames.received:,} frames.")
        if not frames.has_closed(timeout=1):
            os._exit(0)  # All is written, and FFmpeg's wait for a camera cannot be interrupted.

    def models(self, pipelines: Sequence["Pipeline"]) -> "SceneModels":
        from dropnet.scenes.scene import SceneModels, scene_taggers

        zone_and_lines = self._zone_and_lines()
        options = {name: getattr(self, name) for name in ("min_confidence", "margin", "tiles")}
        return SceneModels(
            scene_taggers(pipelines, self.detector or (), subject=self.subject, **options),
            zone_and_lines,
        )

    def _zone_and_lines(self) -> "ZoneAndLines":
        from dropnet.scenes.zones import ZoneAndLines

        named = [line.rpartition("=") for line in self.line or ()]
        lines = {name: ends.split(",") for name, _, ends in named}
        if "" in lines or len(lines) < len(named):
            raise DropnetError("Give each --line a name of its own, as in door=10,20,300,400.")
        return ZoneAndLines(None if self.zone is None else self.zone.split(","), lines)

    def _annotator(self, files: "ImageWalk") -> "Annotator | None":
        from dropnet.scenes.annotation import Annotator

        return Annotator(self.annotate, files.paths) if self.annotate else None

    def _given(self, pipeline: "Pipeline", files: "ImageWalk", boxes: Path) -> "Job":
        from dropnet.formats.box_files import read_boxes
        from dropnet.model.subjects import subject_of
        from dropnet.tagging.given_boxes import GivenBoxes

        subject = subject_of(pipeline.model.spec, self.subject)
        listing = read_boxes(boxes, self.classes or (), subject, self.min_confidence)
        job = GivenBoxes(
            files,
            listing,
            self._annotator(files),
            pool=self.pool,
            rotate=self.rotate,
            fps=self.fps,
            zone_and_lines=self._zone_and_lines(),
        )
        if listing.left_out:
            counts = ", ".join(f"{name} ({count:,})" for name, count in listing.left_out.items())
            log(f"Boxes of other classes, which get no record: {counts}. --class chooses.")
        if job.without_boxes:
            log(f"Images without a box, which get no record: {job.without_boxes:,}.")
        if unmatched := job.matches.unmatched:
            log(
                f"Images that have boxes but are not under the paths: {len(unmatched):,}, "
                f"such as {unmatched[0]}."
            )
        for note in job.matches.notes:
            log(note)
        if job.pools:
            log("Boxes with the same track id pool their scores. --no-pool judges each alone.")
        return job
