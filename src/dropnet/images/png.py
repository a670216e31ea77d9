"""A fast path for the usual PNG crop: small, flawless, 8-bit RGB or grey, and without metadata.

Much of a PNG decoder's time goes into zlib. So libdeflate inflates the rows, and OpenCV gets the
same file with its rows stored uncompressed. That takes a third less time than Pillow does.
"""

import re
import struct
import zlib
from typing import cast

import cv2
import numpy as np

from dropnet.arrays import Pixels

_MOST_PIXELS = 2**19
_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(.{8})\x08([\0\x02])\0\0\0.{4}", re.DOTALL)
_END = b"\0\0\0\0IEND\xaeB`\x82"
_LAST_FILTER = 4


def decode_plain_png(content: bytes) -> Pixels | None:
    """None for any other file, and for a damaged one, about which libpng would print complaints."""
    if not (header := _HEADER.match(content)) or not content.endswith(_END):
        return None
    width, height = struct.unpack(">2I", header[1])
    if not 0 < width * height <= _MOST_PIXELS or not (packed := _image_data(content)):
        return None
    import deflate  # Here, so that a job without PNG files does not load it.

    row = 1 + width * (1 if header[2] == b"\0" else 3)  # Each starts with its filter's number.
    try:
        rows = deflate.zlib_decompress(packed, row * height)
    except deflate.DeflateError:
        return None
    if len(rows) != row * height or max(rows[::row]) > _LAST_FILTER:
        return None
    chunk = b"IDAT" + zlib.compress(rows, level=0)
    length, crc = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
    stored = np.frombuffer(b"".join([header[0], length, chunk, crc, _END]), np.uint8)
    bgr = cv2.imdecode(stored, cv2.IMREAD_COLOR)
    return None if bgr is None else cast(Pixels, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))


def _image_data(content: bytes) -> bytes:
    """The compressed rows. It is empty if a chunk is damaged, or could change how they look."""
    start, parts = 8, []
    while start < len(content) - len(_END):
        end = start + 8 + int.from_bytes(content[start : start + 4], "big")
        kind, crc = content[start + 4 : start + 8], zlib.crc32(content[start + 4 : end])
        if kind not in (b"IHDR", b"pHYs", b"IDAT") or content[end : end + 4] != crc.to_bytes(
            4, "big"
        ):
            return b""
        if kind == b"IDAT":
            parts.append(content[start + 8 : end])
        start = end + 4
    return b"".join(parts)
