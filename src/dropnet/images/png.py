"""A fast path for the usual PNG crop, and what Pillow overlooks in the other PNG files.

The usual crop is small, flawless, 8-bit RGB or grey, and without metadata. Much of a decoder's time
goes into zlib. So libdeflate inflates the rows, and OpenCV gets the same file with its rows stored
uncompressed. That takes a third less time than Pillow does.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import cast

import cv2
import numpy as np
from PIL import Image

from dropnet.arrays import Pixels

_MOST_PIXELS = 2**19
_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(.{8})\x08([\0\x02])\0\0\0.{4}", re.DOTALL)
_END = b"\0\0\0\0IEND\xaeB`\x82"
_LAST_FILTER = 4
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
# Where each pass of an interlaced image starts, and its steps: x, y, across, down.
_ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
_ADAM7 += [(0, 1, 1, 2)]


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


def load_png(image: Image.Image, read_file: Callable[[], bytes]) -> None:
    """Loads an opened PNG. Raises `ValueError` if it lacks rows, which Pillow would leave black."""
    image.load()
    width, height = image.size
    last_rows = np.asarray(image.crop((0, max(height - 2, 0), width, height)))
    if not all(row.any() for row in last_rows) and _lacks_rows(read_file()):
        raise ValueError("it is cut off")
    # Pillow keeps 8 bits of 16, and so cannot tell which pixels have the transparent colour.
    if image.mode == "RGB" and "transparency" in image.info and (content := read_file())[24] == 16:
        bgra = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        del image.info["transparency"]
        image.putalpha(Image.fromarray(cast(Pixels, bgra)[..., 3].astype(np.uint8)))


def _lacks_rows(content: bytes) -> bool:
    width, height, depth, colour, interlaced = struct.unpack_from(">2I2B2xB", content, 16)
    missing, inflater = 0, zlib.decompressobj()
    for x, y, across, down in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if bits := len(range(x, width, across)) * depth * _CHANNELS[colour]:
            missing += len(range(y, height, down)) * (1 + (bits + 7) // 8)
    packed = b"".join(body for kind, body, _ in _chunks(content) if kind == b"IDAT")
    for start in range(0, len(packed), 2**12):  # In pieces, so that the rows are never held twice.
        if (missing := missing - len(inflater.decompress(packed[start : start + 2**12]))) <= 0:
            return False
    return True


def _image_data(content: bytes) -> bytes:
    """The compressed rows. It is empty if a chunk is damaged, or could change how they look."""
    parts = []
    for kind, body, crc in _chunks(content):
        if kind not in (b"IHDR", b"pHYs", b"IDAT") or crc != zlib.crc32(body, zlib.crc32(kind)):
            return b""
        if kind == b"IDAT":
            parts.append(body)
    return b"".join(parts)


def _chunks(content: bytes) -> Iterator[tuple[bytes, bytes, int]]:
    """Yields each chunk's kind, body and checksum, up to the last 12 bytes, which end the file."""
    start = 8
    while start < len(content) - len(_END):
        end = start + 8 + int.from_bytes(content[start : start + 4], "big")
        crc = int.from_bytes(content[end : end + 4], "big")
        yield content[start + 4 : start + 8], content[start + 8 : end], crc
        start = end + 4
