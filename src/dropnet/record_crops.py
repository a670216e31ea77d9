"""The picture that a record is about."""

from dropnet.arrays import Pixels
from dropnet.boxes import Box, cut
from dropnet.extras import needs_extra
from dropnet.images import decode
from dropnet.results import Result


def crop_of(result: Result) -> Pixels:
    """Its image, the box in it, or a track's best crop. Raises `ImageError`."""
    if result.frame is None or result.time is None:
        pixels = decode(result.source)
    else:
        with needs_extra("video"):
            from dropnet.video import frame_at
        pixels = frame_at(result.source, result.frame, result.time)
    return cut(pixels, Box(*result.box))[0] if result.box else pixels
