"""The job of `dropnet tag --boxes`: a record for each box in a file, pooled by track id."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dropnet.arrays import Pixels
from dropnet.errors import ImageError, needs_extra
from dropnet.files import path_text
from dropnet.formats.box_files import BoxList, ListedBox, match
from dropnet.images import decode, is_video
from dropnet.images.boxes import Box
from dropnet.images.walk import ImageWalk
from dropnet.results import Reason, Result
from dropnet.runners.batching import batches, map_in_order
from dropnet.scenes.annotation import Annotator
from dropnet.scenes.observations import FrameBoxes
from dropnet.scenes.track_tagger import USUAL_RATE, TrackTagger
from dropnet.tagger import Prepared, Tagger
from dropnet.tagging.jobs import Portion

if TYPE_CHECKING:
    from dropnet.scenes.video import Frame

_MAX_AGE = 750  # frames. Ground truth keeps an id while its person is hidden for long.


class _Cut(NamedTuple):
    """A picture's crops: tagged already, or waiting to be pooled in their turn."""

    pixels: Pixels | None
    done: list[Result]
    waiting: FrameBoxes | None = None

    def results(self, tracks: TrackTagger) -> list[Result]:
        if self.waiting is None:
            return self.done
        return tracks.records(self.waiting, tracks.advance(self.waiting))


class GivenBoxes:
    has_boxes = True

    def __init__(
        self,
        tagger: Tagger,
        files: ImageWalk,
        listing: BoxList,
        annotator: Annotator | None = None,
        *,
        pool: bool = True,
    ) -> None:
        self._tagger, self._annotator = tagger, annotator
        paths = list(files)
        self.matches = matches = match(listing, paths, files.paths)
        self.files = [path for path in paths if path in matches.boxes or path in matches.frames]
        self.without_boxes = len(paths) - len(self.files)
        self.pools = pool and any(box.track_id for box in listing.every_box())
        self.independent_files = not (self.pools or matches.frames)
        self.settings = {
            "boxes": listing.fingerprint,
            "annotate": annotator and path_text(annotator.folder.resolve()),
        } | ({"pool": True} if self.pools else {})

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        if not self.pools:
            return self._portions(paths)
        # A job that resumes goes through a folder's finished frames again, to refill its pools.
        wanted = set(paths)
        folders = {Path(path).parent for path in wanted if not is_video(path)}
        again = (
            path
            for path in self.files
            if path in wanted or (not is_video(path) and Path(path).parent in folders)
        )
        return (portion for portion in self._portions(again) if portion.path in wanted)

    def _portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        """A video, or the images in one folder, are the frames over which ids are pooled."""
        for key, run in groupby(paths, lambda path: path if is_video(path) else Path(path).parent):
            yield from self._video(key) if isinstance(key, str) else self._images(run)

    def _images(self, paths: Iterable[str]) -> Iterator[Portion]:
        tracks = TrackTagger(self._tagger, max_age=_MAX_AGE)

        def cut(numbered: tuple[int, str]) -> tuple[str, _Cut]:
            number, path = numbered
            source, listed = path_text(path), self.matches.boxes[path]
            try:
                pixels = decode(path)
            except ImageError as error:
                return path, _Cut(None, self._tag([_failed(source, b, error) for b in listed]))
            items = self._crops(source, pixels, listed, (pixels.shape[1], pixels.shape[0]))
            return path, self._cut(pixels, items, listed, number, (number - 1) / USUAL_RATE)

        for path, picture in map_in_order(cut, enumerate(paths, start=1), self._tagger.threads):
            results = picture.results(tracks)
            if self._annotator and picture.pixels is not None:
                self._annotator.write(path, picture.pixels, results)
            yield Portion(path, results)

    def _video(self, path: str) -> Iterator[Portion]:
        with needs_extra("video"):
            from dropnet.scenes.video import Video, no_such_frame
        source, video, waiting = path_text(path), Video(path), dict(self.matches.frames[path])
        tracks, annotator = TrackTagger(self._tagger, max_age=_MAX_AGE), self._annotator

        def cut(frame: "Frame") -> tuple["Frame", _Cut]:
            pixels, listed = frame.pixels(), waiting.pop(frame.number, [])
            items = self._crops(source, pixels, listed, frame.stored_size())
            for item in items:
                item.frame, item.time = frame.number, frame.time
            return frame, self._cut(pixels, items, listed, frame.number, frame.time)

        # To the end, since only then is it known whether frames were missing.
        frames = (frame for frame in video if annotator or frame.number in waiting)
        with annotator.video(path) if annotator else nullcontext() as show:
            for frame, picture in map_in_order(cut, frames, self._tagger.threads):
                results = picture.results(tracks)
                if show and picture.pixels is not None:
                    show(picture.pixels, frame.time, results)
                yield Portion(path, results, frame.progress)
        unseen = [
            _failed(source, box, video.error or no_such_frame(number), number)
            for number, listed in waiting.items()
            for box in listed
        ]
        if video.error and not unseen:  # Frames that are missing shift the boxes of later ones.
            unseen = [Prepared(source, error=Reason.of(video.error))]
        yield Portion(path, self._tag(unseen))

    def _crops(
        self, source: str, pixels: Pixels, listed: Sequence[ListedBox], stored: tuple[int, int]
    ) -> list[Prepared]:
        """Cuts the boxes, which other programs give in a frame's stored pixels."""
        try:
            boxes = [box.placed(*stored) for box in listed]
        except ImageError as error:
            return [_failed(source, box, error) for box in listed]
        x, y = pixels.shape[1] / stored[0], pixels.shape[0] / stored[1]
        boxes = [
            Box(round(x1 * x), round(y1 * y), round(x2 * x), round(y2 * y))
            for x1, y1, x2, y2 in boxes
        ]
        items = list(self._tagger.prepare_boxes(source, pixels, boxes))
        for item, box in zip(items, listed, strict=True):
            item.box_id, item.confidence = box.box_id, box.confidence
        return items

    def _cut(
        self,
        pixels: Pixels,
        items: list[Prepared],
        listed: Sequence[ListedBox],
        number: int,
        time: float,
    ) -> _Cut:
        if not self.pools:
            return _Cut(pixels, self._tag(items))
        ids = [box.track_id for box in listed]
        return _Cut(pixels, [], FrameBoxes.given(pixels, items, ids, number, round(time, 3)))

    def _tag(self, items: list[Prepared]) -> list[Result]:
        return list(chain.from_iterable(map(self._tagger.tag_prepared, batches(items))))


def _failed(source: str, box: ListedBox, error: ImageError, frame: int | None = None) -> Prepared:
    corners = None if box.in_shares else Box.nearest(*box.corners)
    return Prepared(source, error=Reason.of(error), box=corners, box_id=box.box_id, frame=frame)
