"""Cuts out the picture that a record is about."""

import io
from collections.abc import Callable, Iterator, Sequence

from PIL import Image

from dropnet.arrays import Pixels
from dropnet.errors import ImageError, needs_extra
from dropnet.images import decode, rotated
from dropnet.images.boxes import Box, cut
from dropnet.results import BoxWithCrop, Result

# In these a seek seldom misses. When it does, `frame_at` decodes from the start.
_SEEKABLE = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
_FRAMES_PER_SEEK = 125  # half the usual distance between key frames
_GONE = "TrackTagger keeps the crops of only its latest frame, and of tracks that have ended."

_Moment = tuple[int, float] | None  # a frame's number and time, or None for a still image


def crop_of(result: Result) -> Pixels:
    """Returns a record's image, the box in it, or a track's best crop. Raises `ImageError`."""
    ((_, crop),) = crops_of([result])
    if isinstance(crop, ImageError):
        raise crop
    return crop


def crops_of(results: Sequence[Result]) -> Iterator[tuple[int, Pixels | ImageError]]:
    """Yields each result's index and crop, and decodes each image once.

    A video's frames come from one pass through it, or from seeks if they are far apart.
    """
    wanted: dict[str, dict[_Moment, list[int]]] = {}
    for index, result in enumerate(results):
        if isinstance(box := result.box, BoxWithCrop):
            yield index, ImageError("unreadable_video", _GONE) if box.crop is None else box.crop
            continue
        moment = (
            None if result.frame is None or result.time is None else (result.frame, result.time)
        )
        wanted.setdefault(result.source, {}).setdefault(moment, []).append(index)
    for source, indices in wanted.items():
        for moment, picture in _pictures(source, list(indices)):
            for index in indices[moment]:
                yield index, _or_error(_cut_out, picture, results[index])


def as_jpeg(crop: Pixels) -> bytes:
    """Keeps colour at full resolution, since models are trained on these files."""
    Image.fromarray(crop).save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()


def _cut_out(picture: Pixels | ImageError, result: Result) -> Pixels:
    if isinstance(picture, ImageError):
        raise picture
    upright = rotated(picture, result.rotate)
    return cut(upright, Box(*result.box))[0] if result.box else upright


def _pictures(source: str, moments: list[_Moment]) -> Iterator[tuple[_Moment, Pixels | ImageError]]:
    if None in moments:
        yield None, _or_error(decode, source)
    waiting = sorted(filter(None, moments), reverse=True)
    if not waiting:
        return
    with needs_extra("video"):
        from dropnet.scenes.video import Video, frame_at, no_such_frame
    far_apart = waiting[0][0] > _FRAMES_PER_SEEK * len(waiting)
    if len(waiting) == 1 or (far_apart and source.lower().endswith(_SEEKABLE)):
        yield from ((moment, _or_error(frame_at, source, *moment)) for moment in waiting)
        return
    video = Video(source)
    for frame in video:
        while waiting and (number := waiting[-1][0]) <= frame.number:
            yield waiting.pop(), frame.pixels() if number == frame.number else no_such_frame(number)
        if not waiting:
            return
    yield from ((moment, video.error or no_such_frame(moment[0])) for moment in waiting)


def _or_error(read: Callable[..., Pixels], *arguments: object) -> Pixels | ImageError:
    try:
        return read(*arguments)
    except ImageError as error:
        return error
