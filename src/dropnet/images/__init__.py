"""The one way from an image to a network's input, for training, export, tagging and serving."""

import io
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dropnet.arrays import InputSize, Pixels
from dropnet.errors import ImageError
from dropnet.files import path_text
from dropnet.images import jpeg
from dropnet.images.colour_profiles import code_points_in, in_srgb, profile_of
from dropnet.images.padding import trim_padding
from dropnet.images.png import decode_plain_png, load_png

_Encoded: TypeAlias = str | os.PathLike[str] | bytes | bytearray
ImageInput: TypeAlias = _Encoded | Image.Image | Pixels

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 512 * 2**20
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"}
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".asf"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".vob", ".ogv", ".mxf", ".dav"),
)
# Pillow knows more formats, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's code, by EXIF orientation
_ORIENTATIONS = {None: 1, 0: 1, 90: 6, 180: 3, 270: 8}  # EXIF's, by clockwise degrees
_SMALL_BYTES = 2**18
_HEADER_BYTES = 2**16
_SMALL_PIXELS = 2**19
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_BAND_PIXELS = 2**20
_SPARE_DETAIL = 4  # A JPEG that is decoded at a reduced size keeps this many times each side.
_HEIC = re.compile(rb".{4}ftyp(he[iv][cxms]|m(if|sf)1(?!.{,32}avi[fs]))", re.DOTALL)
_LEAST_PILLOW_HEIF = (1, 8, 1)  # Earlier ones bundle a libheif that a crafted file can exploit.
_NO_MEMORY = re.compile(
    "(out of|insufficient|allocate) memory|memory allocation|bad_alloc", re.IGNORECASE
)


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def source_of(image: ImageInput, given: str | None) -> str:
    """Checks a whole picture's type, and returns what its records call it."""
    check_image("image", image)
    if given is not None:
        return given
    return path_text(image) if isinstance(image, str | os.PathLike) else "image"


def check_image(name: str, image: object) -> None:
    """Raises `TypeError` or `ValueError` for what is no `ImageInput`: a caller's mistake."""
    if not isinstance(image, np.ndarray):
        if not isinstance(image, (str, os.PathLike, bytes, bytearray, Image.Image)):
            kind = type(image).__name__
            raise TypeError(f"{name} is a {kind}. Give a path, bytes, a PIL image or an array.")
    elif image.dtype != np.uint8:
        raise TypeError(f"{name} has the type {image.dtype}. Give uint8 values from 0 to 255.")
    elif image.ndim != 3 or image.shape[2] != 3:
        raise ValueError(f"{name} has the shape {image.shape}. Give [height, width, 3].")


def load_crop(image: ImageInput, size: InputSize, trim: bool = False) -> Pixels:
    """Decodes and resizes a crop. Give the model's `spec.trim_padding` as `trim`."""
    pixels = decode(image, for_size=size)
    return resize(trim_padding(pixels) if trim else pixels, size)


def resize(pixels: Pixels, size: InputSize, out: Pixels | None = None) -> Pixels:
    """Stretches the whole image to `size`, into `out` or else into a new array."""
    shape = size.width, size.height
    if pixels.shape[1::-1] != shape:
        pixels = (_halved if size.resize == "linear" else _averaged)(pixels, size)
    return cast(Pixels, cv2.resize(pixels, shape, out))


def _averaged(pixels: Pixels, size: InputSize) -> Pixels:
    """Shrinks the sides that are too long. OpenCV averages areas only if neither side grows."""
    shrunk = min(pixels.shape[1], size.width), min(pixels.shape[0], size.height)
    return cast(Pixels, cv2.resize(pixels, shrunk, interpolation=cv2.INTER_AREA))


def _halved(pixels: Pixels, size: InputSize) -> Pixels:
    """Bilinear steps to within twice `size`. Each pixel counts, so fine patterns average out."""
    down = max((pixels.shape[0] // size.height).bit_length() - 1, 0)
    across = max((pixels.shape[1] // size.width).bit_length() - 1, 0)
    for step in range(max(down, across)):
        shape = size.width << max(across - step, 0), size.height << max(down - step, 0)
        if shape != pixels.shape[1::-1]:
            pixels = cast(Pixels, cv2.resize(pixels, shape))
    return pixels


def decode(image: ImageInput, *, bgr: bool = False, for_size: InputSize | None = None) -> Pixels:
    """The image as a viewer shows it: upright, in sRGB, on white. Raises `ImageError`.

    With `for_size`, to which all of it will be shrunk, a large JPEG file may come smaller.
    """
    try:
        if isinstance(image, np.ndarray):
            _check_size(image.shape[1], image.shape[0])
            return cast(Pixels, cv2.cvtColor(image, cv2.COLOR_BGR2RGB)) if bgr else image
        if isinstance(image, Image.Image):
            return _as_shown(image)
        content = _read(image)
        if isinstance(content, bytes):
            if content.startswith(jpeg.START):
                return _decode_jpeg(jpeg.Jpeg(content), for_size)
            if (pixels := decode_plain_png(content)) is not None:
                return pixels
        with _open(content) as opened:
            if opened.format == "PNG":
                _check_size(*opened.size)
                load_png(
                    opened, content.read_bytes if isinstance(content, Path) else lambda: content
                )
            return _as_shown(opened)
    except Exception:
        with _as_image_errors():  # Entered only now, since it would slow every crop.
            raise


def rotated(pixels: Pixels, degrees: int | None) -> Pixels:
    """Turns a picture clockwise."""
    if degrees not in _ORIENTATIONS:
        raise ValueError(f"A picture can be rotated by 90, 180 or 270 degrees, not {degrees}.")
    return _upright(pixels, _ORIENTATIONS[degrees])


def count_pixels(encoded: bytes) -> int:
    """Width times height, from the header alone. Raises `ImageError`."""
    with _as_image_errors(), _open(_read(encoded)) as opened:
        return opened.width * opened.height


def _read(image: _Encoded) -> bytes | Path:
    """The content of a JPEG or a small file, and the path of any other.

    It uses the bare system calls, since a Path and a file object would cost as much again.
    """
    if isinstance(image, (bytes, bytearray)):
        _check_length(len(image))
        return bytes(image)
    status = os.stat(image)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        if not os.access(image, os.R_OK):
            raise ImageError("unreadable_image", "You have no permission to read it.")
        raise ImageError("unreadable_image", "This is a folder or a device, not a file.")
    _check_length(status.st_size)
    file = os.open(image, _READ_BYTES)
    try:
        content = os.read(file, min(status.st_size, _SMALL_BYTES))
    finally:
        os.close(file)
    if len(content) == status.st_size:
        return content
    return Path(image).read_bytes() if content.startswith(jpeg.START) else Path(image)


@contextmanager
def _open(content: bytes | Path) -> Iterator[Image.Image]:
    stream: BinaryIO = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
    with stream:
        start = stream.read(_HEADER_BYTES)
        with Image.open(
            stream, formats=_heic_format() if _HEIC.match(start) else _FORMATS
        ) as opened:
            if opened.format in ("AVIF", "PNG"):
                opened.info["nclx_profile"] = code_points_in(start.partition(b"IDAT")[0])
            yield opened


@cache
def _heic_format() -> tuple[str]:
    try:
        import pillow_heif

        version = tuple(map(int, re.findall(r"\d+", pillow_heif.__version__)))
    except ModuleNotFoundError:
        version = ()
    if version < _LEAST_PILLOW_HEIF:
        raise ImageError(
            "missing_extra",
            "HEIC files need the 'heic' extra (pillow-heif 1.8.1 or later). In your clone of "
            'dropnet, run: pip install ".[heic]"',
        )
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return ("HEIF",)


def _decode_jpeg(file: jpeg.Jpeg, for_size: InputSize | None) -> Pixels:
    """Pillow reads any metadata. It decodes only what the faster, stricter decoder passes on."""
    _check_size(file.width, file.height)
    orientation, profile = 1, None
    if file.has_metadata:
        with _open(file.content) as header:
            orientation, profile = _orientation(header), profile_of(header.info)
    reduction = 1
    if for_size and file.width * file.height > _SMALL_PIXELS:
        sides = (
            (file.height, file.width) if orientation in (5, 6, 7, 8) else (file.width, file.height)
        )
        spare = min(sides[0] // for_size.width, sides[1] // for_size.height) // _SPARE_DETAIL
        reduction = next(factor for factor in (8, 4, 2, 1) if factor <= max(spare, 1))
    pixels = file.pixels(reduction)
    if pixels is None:
        with _open(file.content) as opened:
            opened.draft(None, (file.width // reduction, file.height // reduction))
            return _as_shown(opened)
    if profile:
        for rows in _bands(*pixels.shape[:2]):
            pixels[rows] = in_srgb(Image.fromarray(pixels[rows]), profile)
    return _upright(pixels, orientation)


def _orientation(image: Image.Image) -> int:
    with suppress(SyntaxError, struct.error):  # Viewers ignore damaged EXIF too.
        return cast(int, image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _check_length(length: int) -> None:
    if length == 0:
        raise ImageError("unreadable_image", "The file is empty.")
    if length > MAX_FILE_BYTES:
        raise ImageError("image_too_large", f"The file is over {MAX_FILE_BYTES >> 20} MiB.")


def _check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise ImageError("unreadable_image", f"The image is empty: {width} x {height} pixels.")
    if width * height > MAX_PIXELS:
        raise too_many_pixels()


def too_many_pixels() -> ImageError:
    return ImageError("image_too_large", f"The image has over {MAX_PIXELS:,} pixels. Shrink it.")


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise too_many_pixels() from error
    except FileNotFoundError as error:
        raise ImageError("file_not_found", "There is no such file.") from error
    except UnidentifiedImageError as error:
        message = (
            f"This is not a whole image in a format that we read ({', '.join(_FORMATS)}, HEIC)."
        )
        raise ImageError("unreadable_image", message) from error
    except Exception as error:  # Decoders raise nearly every type on damaged data.
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(reason)):
            message = "Memory ran out while it was decoded. Try again, with fewer threads."
            raise ImageError("out_of_memory", message) from error
        raise ImageError("unreadable_image", f"The image cannot be read: {reason}") from error


def _as_shown(image: Image.Image) -> Pixels:
    _check_size(*image.size)
    image.load()  # The TIFF reader turns the image as it loads, and then removes the tag.
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ImageError("unreadable_image", "It has 32 bits a pixel. Save it with 8 or 16.")
    profile = profile_of(image.info)
    width, height = image.size
    if width * height <= _BAND_PIXELS:
        return _upright(in_srgb(image, profile), _orientation(image))
    pixels = np.empty((height, width, 3), np.uint8)
    for rows in _bands(height, width):
        pixels[rows] = in_srgb(image.crop((0, rows.start, width, rows.stop)), profile)
    return _upright(pixels, _orientation(image))


def _bands(height: int, width: int) -> list[slice]:
    """A large picture is converted in bands of rows, since each step of the conversion copies."""
    rows = max(_BAND_PIXELS // width, 1)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation in (5, 6, 7, 8):
        pixels = cast(Pixels, cv2.transpose(pixels))
    flip = _FLIPS.get(orientation)
    return pixels if flip is None else cast(Pixels, cv2.flip(pixels, flip))
