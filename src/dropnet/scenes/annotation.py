"""Pictures and videos with numbered boxes, and beside them a list of each one's tags."""

import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dropnet.arrays import Pixels
from dropnet.files import atomic_write
from dropnet.images.walk import ANNOTATED_SUFFIX
from dropnet.results import Result

_LONGEST_SIDE = 1920
_LEAST_VIDEO_HEIGHT = 540  # so that the list has room for about eight people
_LIST_WIDTH, _LIST_LETTERS, _MOST_LISTED = 440, 50, 200
_LINE, _GAP, _BADGE = 18, 8, 38
_NOBODY = 10**9  # the number of a face without a person, which is listed last
# Okabe and Ito's colours, which most colour-blind people can tell apart.
_COLOURS = ("#e69f00", "#56b4e9", "#f0e442", "#009e73", "#cc79a7", "#d55e00")


class Annotator:
    """Writes into `folder`, in the layout that the files have under the paths `given`."""

    def __init__(self, folder: Path, given: Sequence[Path]) -> None:
        self.folder = folder
        starts = [_absolute(path if path.is_dir() else path.parent) for path in given]
        self._root = os.path.commonpath(starts)
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, path: str, pixels: Pixels, results: Sequence[Result]) -> None:
        self._save(self._target(path, ANNOTATED_SUFFIX), annotated(pixels, results))

    def write_track(self, path: str, crop: Pixels, result: Result) -> None:
        """Writes a track's best crop beside its tags."""
        model = f".{result.model}" if result.model else ""
        name = f"{model}.track-{result.track and result.track.id}{ANNOTATED_SUFFIX}"
        self._save(self._target(path, name), annotated(crop, [result], with_boxes=False))

    @contextmanager
    def video(self, path: str) -> Iterator[Callable[[Pixels, float, Sequence[Result]], None]]:
        """Yields a function that adds a frame, with its time and its records."""
        from dropnet.scenes.video_writer import VideoWriter

        with VideoWriter(self._target(path, ".annotated.mp4")) as writer:

            def show(pixels: Pixels, time: float, results: Sequence[Result]) -> None:
                writer.add(np.asarray(annotated(pixels, results, is_frame=True)), time)

            yield show

    def _target(self, path: str, suffix: str) -> Path:
        target = self.folder / f"{_absolute(path).relative_to(self._root)}{suffix}"
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def _save(self, target: Path, page: Image.Image) -> None:
        with atomic_write(target) as file:
            page.save(file, "JPEG", quality=90, subsampling=0)


def annotated(
    pixels: Pixels, results: Sequence[Result], *, with_boxes: bool = True, is_frame: bool = False
) -> Image.Image:
    """Draws the page. It grows with the list, unless it is a frame of a video."""
    picture = Image.fromarray(pixels)
    if max(picture.size) > _LONGEST_SIDE:
        picture = ImageOps.contain(picture, (_LONGEST_SIDE, _LONGEST_SIDE))
    scale = picture.width / pixels.shape[1]
    numbered = sorted(
        ((_number(result, place), result) for place, result in enumerate(results, start=1)),
        key=lambda pair: pair[0],
    )
    entries = [_entry(number, _text(result)) for number, result in numbered[:_MOST_LISTED]]
    list_height = _LEAST_VIDEO_HEIGHT if is_frame else _GAP + sum(e.height for e in entries)
    size = picture.width + _LIST_WIDTH, max(picture.height, list_height)
    page = Image.new("RGB", size, "white")
    page.paste(picture)
    draw = ImageDraw.Draw(page)
    for number, result in numbered:
        if with_boxes and result.box and not result.error:
            x1, y1, x2, y2 = (round(edge * scale) for edge in result.box)
            draw.rectangle((x1, y1, x2, y2), outline=_colour(number), width=2)
            page.paste(_badge(number), (x1, max(y1 - _LINE, 0)))
    top = _GAP
    for listed, entry in enumerate(entries, start=1):
        room = page.height - top - (_LINE if is_frame and listed < len(entries) else 0)
        if entry.height > room:
            more = f"and {len(results) - listed + 1} more"
            draw.text((picture.width + _GAP + _BADGE, top), more, "black", _font())
            break
        page.paste(entry, (picture.width + _GAP, top))
        top += entry.height
    return page


def _number(result: Result, place: int) -> int:
    """A person keeps one number and one colour: through a video, and for their face."""
    if result.person is not None:
        return result.person
    if result.model:  # It belongs to nobody, and its own number would be some person's.
        return _NOBODY
    return result.track.id if result.track else place


def _text(result: Result) -> str:
    return f"{result.model}: {result.summary()}" if result.model else result.summary()


def _colour(number: int) -> str:
    return "silver" if number == _NOBODY else _COLOURS[(number - 1) % len(_COLOURS)]


@lru_cache(maxsize=256)
def _badge(number: int) -> Image.Image:
    text = "-" if number == _NOBODY else str(number)
    badge = Image.new("RGB", (max(int(_font().getlength(text)) + 6, _LINE), _LINE), _colour(number))
    ImageDraw.Draw(badge).text((badge.width / 2, _LINE / 2), text, "black", _font(), anchor="mm")
    return badge


@lru_cache(maxsize=256)  # Drawing text is slow, and a track's seldom changes.
def _entry(number: int, text: str) -> Image.Image:
    lines = textwrap.wrap(text, _LIST_LETTERS)
    entry = Image.new("RGB", (_LIST_WIDTH - _GAP, len(lines) * _LINE + _GAP), "white")
    entry.paste(_badge(number))
    for row, line in enumerate(lines):
        ImageDraw.Draw(entry).text((_BADGE, row * _LINE), line, "black", _font())
    return entry


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(14)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).absolute()))
