"""Tags the boxes that a file lists."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from dropnet.arrays import Pixels
from dropnet.batching import map_in_order
from dropnet.box_files import read_boxes
from dropnet.box_files.listed import ListedBox
from dropnet.box_files.matching import entry_text, match
from dropnet.boxes import Box
from dropnet.errors import ImageError
from dropnet.files import path_text, sha256
from dropnet.images import decode
from dropnet.jobs import Portion
from dropnet.results import Reason, Result
from dropnet.scenes.annotation import Annotator
from dropnet.tagger import Tagger
from dropnet.walk import ImageWalk


class GivenBoxes:
    has_boxes = True

    def __init__(
        self,
        tagger: Tagger,
        images: ImageWalk,
        box_file: Path,
        classes: Sequence[str] = (),
        subject: str | None = None,
        annotator: Annotator | None = None,
    ) -> None:
        self._tagger, self._annotator = tagger, annotator
        listing, paths = read_boxes(box_file, classes, subject), list(images)
        matches = match(listing, paths, images.paths)
        self._boxes = matches.boxes
        self.files = [path for path in paths if path in self._boxes]
        self.without_boxes = len(paths) - len(self.files)
        self.unmatched = [entry_text(listing, key) for key in matches.unmatched]
        self.settings = {
            "boxes": sha256(repr(listing.boxes).encode()),
            "annotate": annotator and path_text(annotator.folder.resolve()),
        }

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        return map_in_order(self._tag_image, paths, self._tagger.threads)

    def _tag_image(self, path: str) -> Portion:
        listed = self._boxes[path]
        try:
            pixels = decode(path)
        except ImageError as error:
            return Portion(path, [_failed(path_text(path), box, error) for box in listed])
        results = self._tag(path_text(path), pixels, listed)
        if self._annotator:
            self._annotator.write(path, pixels, results)
        return Portion(path, results)

    def _tag(self, source: str, pixels: Pixels, listed: list[ListedBox]) -> list[Result]:
        try:
            boxes = [box.placed(pixels.shape[1], pixels.shape[0]) for box in listed]
        except ImageError as error:
            return [_failed(source, box, error) for box in listed]
        results = self._tagger.tag_boxes(pixels, boxes, source=source)
        return [replace(r, box_id=box.box_id) for r, box in zip(results, listed, strict=True)]


def _failed(source: str, box: ListedBox, error: ImageError) -> Result:
    corners = None if box.in_shares else list(Box.nearest(*box.corners))
    return Result(source, error=Reason.of(error), box=corners, box_id=box.box_id)
