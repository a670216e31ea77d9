"""The job of `dropnet tag --boxes`: a record for each box in a file, pooled by track id."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dropnet.arrays import Pixels
from dropnet.errors import DropnetError, ImageError, needs_extra
from dropnet.files import path_text, sha256
from dropnet.formats.box_files import BoxList, ListedBox, match
from dropnet.formats.recordings import recordings_of, series_of
from dropnet.images import decode, is_video, rotated
from dropnet.images.boxes import Box
from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Pipeline, Prepared, failed
from dropnet.results import Batch, Reason, results_of
from dropnet.runners.batching import map_in_order
from dropnet.scenes.annotation import Annotator
from dropnet.scenes.observations import FrameBoxes
from dropnet.scenes.track_pool import DEFAULT_RATE, TrackPool
from dropnet.scenes.zones import ZoneAndLines
from dropnet.tagging.jobs import Tagged

if TYPE_CHECKING:
    from dropnet.scenes.video import Frame

_MAX_AGE = 750  # frames. Ground truth keeps an id while its person is hidden for long.
_MOST_POOLED = 5000  # in one picture. Each track holds a crop.


class _Cut(NamedTuple):
    """A picture's crops: tagged already, or waiting to be pooled in their turn."""

    pixels: Pixels | None
    done: list[Batch]
    waiting: FrameBoxes | None = None

    def batches(self, tracks: TrackPool) -> list[Batch]:
        if self.waiting is None:
            return self.done
        return [tracks.records(self.waiting, tracks.advance(self.waiting))]


class GivenBoxes:
    has_boxes = True

    def __init__(
        self,
        files: ImageWalk,
        listing: BoxList,
        annotator: Annotator | None = None,
        *,
        pool: bool = True,
        rotate: int | None = None,
        fps: float | None = None,
        zone_and_lines: ZoneAndLines | None = None,
    ) -> None:
        self._annotator, self._rotate, self._rate = annotator, rotate, fps or DEFAULT_RATE
        self._zone_and_lines = zone_and_lines or ZoneAndLines()
        paths = list(files)
        self.matches = matches = match(listing, paths, files.paths)
        self.files = [path for path in paths if path in matches.boxes or path in matches.frames]
        self.without_boxes = len(paths) - len(self.files)
        self.pools = pool and any(box.track_id for box in listing.every_box())
        self.independent_files = not (self.pools or matches.frames)
        self.settings: dict[str, object] = {
            "boxes": listing.fingerprint,
            "annotate": annotator and path_text(annotator.folder.resolve()),
        } | ({"pool": True} if self.pools else {})
        self.settings |= {"rotate": rotate} if rotate else {}
        self.settings |= self._zone_and_lines.settings
        if self._zone_and_lines.lines and not self.pools:
            raise DropnetError("--line needs boxes with track ids, and does not go with --no-pool.")
        if self.pools and (most := max(map(len, listing.boxes.values()))) > _MOST_POOLED:
            raise DropnetError(
                f"{listing.path} has {most:,} boxes in one picture, and tracks are pooled for up "
                f"to {_MOST_POOLED:,}. Add --no-pool."
            )
        # Ids are pooled within a video, or within the images that are one video's frames.
        stills = [path for path in self.files if self.pools and not is_video(path)]
        if fps and not stills:
            raise DropnetError("With --boxes, --fps is for images whose boxes have track ids.")
        if stills and self._zone_and_lines.lines and not fps:
            raise DropnetError("--line needs the times of these images. Give their rate in --fps.")
        self.settings |= {"fps": fps} if fps else {}
        stated = [next((box.recording for box in matches.boxes[path]), "") for path in stills]
        frames = list(map(Path, stills))
        stated = stated if any(stated) else series_of(frames)
        recordings = recordings_of(frames, stated)
        self._recordings = dict(zip(stills, recordings, strict=True))
        # Records name it if the images are grouped otherwise than each one's path alone tells.
        by_path = recordings_of(frames)
        pairs = {*zip(recordings, by_path, strict=True)}
        if not len(pairs) == len({*recordings}) == len({*by_path}):
            self.settings["recording"] = sha256("\0".join(stated).encode())

    def run(self, pipelines: Sequence[Pipeline], paths: Iterable[str]) -> Iterator[Tagged]:
        (pipeline,) = pipelines
        if not self.pools:
            return (part.of_rotated(self._rotate) for part in self._run(pipeline, paths))
        # A job that resumes goes through a recording's finished frames again, to refill its pools.
        wanted = set(paths)
        begun = {self._recordings[path] for path in wanted & self._recordings.keys()}
        again = (p for p in self.files if p in wanted or self._recordings.get(p) in begun)
        parts = self._run(pipeline, again)
        return (part.of_rotated(self._rotate) for part in parts if part.paths[0] in wanted)

    def _run(self, pipeline: Pipeline, paths: Iterable[str]) -> Iterator[Tagged]:
        new_pool = partial(TrackPool, pipeline, self._zone_and_lines, _MAX_AGE)
        pools: defaultdict[str | None, TrackPool] = defaultdict(new_pool)
        frames: Counter[str | None] = Counter()
        last = {recording: path for path, recording in self._recordings.items()}

        def numbered(path: str) -> tuple[str, int]:
            frames[recording := self._recordings.get(path)] += 1
            return path, frames[recording]

        for are_videos, run in groupby(paths, is_video):
            if are_videos:
                yield from (
                    part for path in run for part in self._video(pipeline, path, new_pool())
                )
                continue
            cut = partial(self._image, pipeline)
            for path, picture in map_in_order(cut, map(numbered, run), pipeline.threads):
                batches = picture.batches(pools[recording := self._recordings.get(path)])
                if recording and last[recording] == path:
                    del pools[recording]
                if self._annotator and picture.pixels is not None:
                    self._annotator.write(path, picture.pixels, results_of(batches))
                yield Tagged([path], batches)

    def _image(self, pipeline: Pipeline, numbered: tuple[str, int]) -> tuple[str, _Cut]:
        path, number = numbered
        source, listed = path_text(path), self.matches.boxes[path]
        try:
            pixels = rotated(decode(path), self._rotate)
        except ImageError as error:
            return path, _Cut(None, [pipeline.tag([_failed(source, box, error) for box in listed])])
        items = _crops(pipeline, source, pixels, listed, (pixels.shape[1], pixels.shape[0]))
        if "recording" in self.settings:
            items = (item.at(recording=self._recordings[path]) for item in items)
        return path, self._cut(pipeline, pixels, items, listed, number, (number - 1) / self._rate)

    def _video(self, pipeline: Pipeline, path: str, tracks: TrackPool) -> Iterator[Tagged]:
        with needs_extra("video"):
            from dropnet.scenes.video import Video, no_such_frame
        source, video, waiting = (
            path_text(path),
            Video(path, self._rotate),
            dict(self.matches.frames[path]),
        )
        annotator = self._annotator

        def cut(frame: "Frame") -> tuple["Frame", _Cut]:
            pixels, listed = frame.pixels(), waiting.pop(frame.number, [])
            crops = _crops(pipeline, source, pixels, listed, frame.stored_size())
            items = (item.at(frame=frame.number, time=frame.time) for item in crops)
            return frame, self._cut(pipeline, pixels, items, listed, frame.number, frame.time)

        # To the end, since only then is it known whether frames were missing.
        frames = (frame for frame in video if annotator or frame.number in waiting)
        with annotator.video(path) if annotator else nullcontext() as show:
            for frame, picture in map_in_order(cut, frames, pipeline.threads):
                batches = picture.batches(tracks)
                if show and picture.pixels is not None:
                    show(picture.pixels, frame.time, results_of(batches))
                yield Tagged([path], batches, frame.progress)
        unseen = [
            _failed(source, box, video.error or no_such_frame(number)).at(frame=number)
            for number, listed in waiting.items()
            for box in listed
        ]
        if video.error and not unseen:  # Frames that are missing shift the boxes of later ones.
            unseen = failed(source, Reason.of(video.error))
        yield Tagged([path], [pipeline.tag(unseen)])

    def _cut(
        self,
        pipeline: Pipeline,
        pixels: Pixels,
        items: Iterable[Prepared],
        listed: Sequence[ListedBox],
        number: int,
        time: float,
    ) -> _Cut:
        if not self.pools:
            kept = (i for i in items if i.error or self._zone_and_lines.keeps(i.place.box))
            return _Cut(pixels, list(pipeline.tag_in_batches(kept)))
        ids = [box.track_id for box in listed]
        return _Cut(pixels, [], FrameBoxes.given(pixels, list(items), ids, number, round(time, 3)))


def _crops(
    pipeline: Pipeline,
    source: str,
    pixels: Pixels,
    listed: Sequence[ListedBox],
    stored: tuple[int, int],
) -> Iterable[Prepared]:
    """Cuts the boxes, which other programs give in a frame's stored pixels."""
    try:
        boxes = [box.placed(*stored) for box in listed]
    except ImageError as error:
        return [_failed(source, box, error) for box in listed]
    x, y = pixels.shape[1] / stored[0], pixels.shape[0] / stored[1]
    boxes = [
        Box(round(x1 * x), round(y1 * y), round(x2 * x), round(y2 * y)) for x1, y1, x2, y2 in boxes
    ]
    pairs = zip(pipeline.prepare_boxes(source, pixels, boxes), listed, strict=True)
    return (item.at(box_id=box.box_id, confidence=box.confidence) for item, box in pairs)


def _failed(source: str, box: ListedBox, error: ImageError) -> Prepared:
    corners = None if box.in_shares else list(Box.nearest(*box.corners))
    return Prepared(source, error=Reason.of(error)).at(box=corners, box_id=box.box_id)
