"""A request's images, held to its limits on images and pixels as they arrive."""

import asyncio
import base64
import binascii
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from dropnet.errors import ImageError
from dropnet.images import MAX_PIXELS, count_pixels, jpeg, too_many_pixels
from dropnet.images.boxes import Box, as_boxes
from dropnet.results import Reason
from dropnet.runners.batching import BATCH_SIZE
from dropnet.scenes.scene import SceneTagger
from dropnet.serve.schemas import MAX_NAME_LENGTH, ApiError
from dropnet.serve.settings import Limits

Sent = TypeVar("Sent")

# Reading a header takes microseconds, but a damaged one may be scanned to the end of its file.
_MOST_BYTES_ON_THE_LOOP = 16 * 2**10
_DATA_URL = re.compile(rb"data:[^,]{0,100};base64,")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(slots=True)
class Upload:
    """One encoded image of a request."""

    source: str
    content: bytes = b""
    pixels: int = 0  # That will be decoded: none if the header is unreadable or claims too many.
    error: Reason | None = None
    boxes: list[Box] | None = None  # None if the image is itself the crop
    box_ids: list[str] | None = None
    scenes: SceneTagger | None = None  # which finds its boxes

    @property
    def crops(self) -> int:
        """Its weight in the queue. Running the detector counts as a whole batch."""
        return BATCH_SIZE if self.scenes else len(self.boxes or ()) or 1


class Uploads:
    """Collects a request's images, and raises `ApiError` as soon as they pass a limit."""

    def __init__(self, limits: Limits) -> None:
        self.images: list[Upload] = []
        self._limits = limits
        self._pixels = 0

    async def add_files(self, files: Sequence[tuple[str, bytes]]) -> None:
        """`files` holds names, which may be empty, and contents."""
        size = sum(len(content) for _, content in files if not _is_small_jpeg(content))
        await self._add(self._add_files, files, size)

    async def add_base64(self, texts: Sequence[str]) -> None:
        await self._add(self._add_base64, texts, sum(map(len, texts)))

    def add_boxes(
        self,
        lists: Sequence[Sequence[Sequence[float]]] | None,
        ids: Sequence[Sequence[str | int]] | None,
    ) -> None:
        """Gives each image its list of boxes and of ids. A box's pixels count like an image's."""
        if ids is not None and list(map(len, ids)) != list(map(len, lists or ())):
            raise ApiError("invalid_boxes", "Give one id for each box, or no ids.")
        if lists is None:
            return
        if len(lists) != len(self.images):
            raise ApiError(
                "invalid_boxes",
                f"There are boxes for {len(lists)} images, in a request with {len(self.images)}. "
                "The option box is for one image, and JSON's boxes has a list for each image.",
            )
        self.check_boxes(sum(map(len, lists)))
        for index, (upload, corners) in enumerate(zip(self.images, lists, strict=True)):
            try:
                boxes = as_boxes(corners)
            except ValueError as error:
                raise ApiError("invalid_boxes", f"{error}.") from None
            in_boxes = sum(min(box.area, upload.pixels) for box in boxes)
            self._pixels += in_boxes
            self._check_pixels(self._pixels)
            names = list(map(str, ids[index])) if ids else []
            if any(len(name) > MAX_NAME_LENGTH for name in names):
                raise ApiError("invalid_boxes", f"An id may have {MAX_NAME_LENGTH} characters.")
            pixels = upload.pixels + in_boxes
            self.images[index] = replace(upload, boxes=boxes, box_ids=names, pixels=pixels)

    def check_boxes(self, boxes: int) -> None:
        if boxes > self._limits.max_boxes:
            message = f"A request may hold {self._limits.max_boxes:,} boxes. Split it."
            raise ApiError("too_many_boxes", message)

    async def check_start(self, start: bytes) -> None:
        """Refuses a lone image by its first bytes, before the rest is sent."""
        with suppress(ImageError):  # Some formats cannot be opened from a part of the file.
            pixels = await asyncio.to_thread(count_pixels, start)
            if pixels > MAX_PIXELS:
                error = too_many_pixels()
                raise ApiError(error.code, error.message)
            self._check_pixels(pixels)

    def check_count(self, images: int) -> None:
        if images > self._limits.max_images:
            message = f"A request may hold {self._limits.max_images:,} images. Split it."
            raise ApiError("too_many_images", message)

    def _check_pixels(self, pixels: int) -> None:
        if pixels > self._limits.max_pixels:
            raise ApiError(
                "too_many_pixels",
                f"A request's images and boxes may have {self._limits.max_pixels:,} pixels in all. "
                "Shrink them, or split the request.",
            )

    def _next_source(self) -> str:
        return f"images[{len(self.images)}]"

    async def _add(
        self, add: Callable[[Sequence[Sent]], None], sent: Sequence[Sent], size: int
    ) -> None:
        self.check_count(len(self.images) + len(sent))
        if size <= _MOST_BYTES_ON_THE_LOOP:
            add(sent)
        else:
            await asyncio.to_thread(add, sent)

    def _add_files(self, files: Sequence[tuple[str, bytes]]) -> None:
        for name, content in files:
            pixels = _pixels_to_decode(content)
            self._pixels += pixels
            self._check_pixels(self._pixels)
            self.images.append(Upload(name or self._next_source(), content, pixels))

    def _add_base64(self, texts: Sequence[str]) -> None:
        for text in texts:
            try:
                content = _from_base64(text)
            except binascii.Error:
                message = "This is not base64. Send the file's content: no URL or path is opened."
                error = Reason("invalid_base64", message)
                self.images.append(Upload(self._next_source(), error=error))
            else:
                self._add_files([("", content)])


def _is_small_jpeg(content: bytes) -> bool:
    """Whether it is the usual crop, whose header takes less time than a change of thread."""
    return len(content) <= _MOST_BYTES_ON_THE_LOOP and content.startswith(jpeg.START)


def _pixels_to_decode(content: bytes) -> int:
    try:
        header = jpeg.Jpeg(content) if content.startswith(jpeg.START) else None
        pixels = header.width * header.height if header else count_pixels(content)
    except ImageError:  # Decoding gives it its error record.
        return 0
    return pixels if pixels <= MAX_PIXELS else 0


def _from_base64(text: str) -> bytes:
    """Decodes base64, also if it is wrapped in lines, unpadded, URL-safe or a data URL."""
    letters = text.encode(errors="replace").translate(_FROM_URL_SAFE, b" \t\r\n")
    if prefix := _DATA_URL.match(letters):
        letters = letters[prefix.end() :]
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
