"""Decodes JPEG files with libjpeg-turbo, and refuses those that were cut off.

Decoders fill in what is missing from a cut file, with grey or with blur, and a network would tag
that as if it were the picture.
"""

import re
from collections.abc import Iterator
from typing import cast

import numpy as np
import simplejpeg

from dropnet.arrays import Pixels
from dropnet.errors import ImageError

START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_MARKERS = frozenset({*range(0xC0, 0xD0), *range(0xD9, 0xFF)})  # Each with a length, and the end.
_MARKER = re.compile(b"\xff[%b]" % bytes(_MARKERS))
_EOI, _SOS, _SOF_PROGRESSIVE = 0xD9, 0xDA, 0xC2
_SOF = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_METADATA = frozenset({0xE1, 0xE2})  # EXIF or XMP, and a colour profile
_COEFFICIENTS = 64  # in a block
_CUT_SHORT = re.compile("premature end|instead of RST", re.IGNORECASE)  # libjpeg's warnings


class Jpeg:
    """A JPEG file whose header has been read. Raises `ImageError` if it has none."""

    def __init__(self, content: bytes) -> None:
        self.content, self.has_metadata, frame = content, False, b""
        for marker, start, end in _segments(content):
            if marker == _SOS:
                break
            if marker in _SOF:
                frame, self._progressive = content[start:end], marker == _SOF_PROGRESSIVE
            elif marker in _METADATA:
                self.has_metadata = True
        if len(frame) < 6:
            raise _cut_off()
        self.height, self.width = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
        self._components = frame[5]

    def pixels(self, reduction: int = 1) -> Pixels | None:
        """The picture as stored, with each side divided by 1, 2, 4 or 8.

        It is None for a whole file that needs another decoder: CMYK, or one with a harmless flaw.
        """
        has_end = self.content.endswith(_END)
        if self._progressive or not has_end:
            has_end = self._check_scans()
        if not has_end:  # Some cameras leave it out. A broken download can end in zeros.
            self.content = self.content[: len(self.content.rstrip(b"\0")) + 1] + _END
        is_cmyk = self._components == 4
        height, width = -(-self.height // reduction), -(-self.width // reduction)
        # The buffer starts at an odd address. libjpeg-turbo writes aligned rows past the CPU's
        # cache, and a small crop then takes half as long again.
        buffer = np.empty(1 + height * width * (4 if is_cmyk else 3), np.uint8)[1:]
        try:
            pixels = simplejpeg.decode_jpeg(
                self.content,
                "CMYK" if is_cmyk else "RGB",
                min_height=height,
                min_width=width,
                buffer=buffer,
            )
        except ValueError as flaw:
            if "memory" in str(flaw):
                raise MemoryError from flaw
            if _CUT_SHORT.search(str(flaw)) or not has_end:
                raise _cut_off() from flaw
            return None
        return None if is_cmyk else cast(Pixels, pixels)

    def _check_scans(self) -> bool:
        """Raises if a scan is missing. Returns whether the picture has its end marker."""
        ended, finished = False, set()
        for marker, start, end in _segments(self.content):
            ended = marker == _EOI
            if marker == _SOS and len(scan := self.content[start:end]) > 5:
                first, last, bits = scan[-3:]
                if bits & 0xF == 0:  # This scan brings its coefficients' lowest bit.
                    finished |= {(part, k) for part in scan[1:-3:2] for k in range(first, last + 1)}
        if self._progressive and len(finished) < self._components * _COEFFICIENTS:
            raise _cut_off()
        return ended


def _segments(content: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker of the first picture, and where its segment's body starts and ends."""
    at, last = 2, len(content) - 4
    while at <= last + 2:
        marker = content[at + 1]
        if content[at] != 0xFF or marker not in _MARKERS:  # A scan's data, or stray bytes.
            if not (found := _MARKER.search(content, at)):
                return
            at = found.start()
        elif marker == _EOI or at > last:
            yield marker, at + 2, at + 2
            return
        else:
            start, at = at + 4, at + 2 + content[at + 2] * 256 + content[at + 3]
            yield marker, start, at


def _cut_off() -> ImageError:
    return ImageError("unreadable_image", "The file is cut off: a part of the picture is missing.")
