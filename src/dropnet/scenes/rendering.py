"""Turns a decoded frame into what a player shows, with FFmpeg's filters."""

import threading
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, cast

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from dropnet.arrays import Pixels
from dropnet.images import rotated

_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020 and the two kinds of P3
# This intent keeps the colours up to HDR's reference white. "perceptual" darkens them all.
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
_MOST_STRETCH = 4
_CONVERTING = threading.Lock()


class _Format(NamedTuple):
    width: int
    height: int
    pixels: str
    matrix: int
    range: int
    transfer: int
    primaries: int

    @classmethod
    def of(cls, f: av.VideoFrame) -> "_Format":
        colours = f.colorspace, f.color_range, f.color_trc, f.color_primaries
        return cls(f.width, f.height, f.format.name, *colours)


class Renderer:
    """Gives a stream's frames deinterlaced, in standard range, with square pixels, and upright.

    Each frame is rendered from itself alone, so any thread may render any of them. `rotate` turns
    them further, by clockwise degrees.
    """

    def __init__(self, pixel_aspect: Fraction | None = None, rotate: int | None = None) -> None:
        self._rotate = rotate
        is_sound = pixel_aspect and 1 / _MOST_STRETCH <= pixel_aspect <= _MOST_STRETCH
        self._stretch = float(pixel_aspect) if pixel_aspect and is_sound else 1.0
        self._checked: _Format | None = None

    def __call__(self, picture: av.VideoFrame) -> Pixels:
        rgb = _in_rgb(picture)
        if self._stretch != 1:
            size = max(round(picture.width * self._stretch), 1), picture.height
            rgb = cast(Pixels, cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC))
        return rotated(np.ascontiguousarray(_upright(rgb, picture)), self._rotate)

    def check(self, picture: av.VideoFrame) -> None:
        """Raises `ValueError` for a frame that cannot be rendered. It tries each format once."""
        if _Format.of(picture) != self._checked:
            try:
                _in_rgb(picture)
            except (av.FFmpegError, OSError) as error:
                raise ValueError("FFmpeg cannot turn its colours into RGB") from error
            self._checked = _Format.of(picture)

    def stored_size(self, picture: av.VideoFrame) -> tuple[int, int]:
        """The width and height of the upright frame, before its pixels are made square."""
        height, width = _upright(
            np.empty((picture.height, picture.width, 0), np.uint8), picture
        ).shape[:2]
        return (height, width) if self._rotate in (90, 270) else (width, height)


def _in_rgb(picture: av.VideoFrame) -> Pixels:
    form = _Format.of(picture)
    if picture.interlaced_frame:
        graph = _graph(form, "estdif", "mode=frame")
        graph.vpush(picture)
        graph.vpush(None)
        picture = graph.vpull()
    if form.transfer in _HDR_TRANSFERS or form.primaries in _WIDE_PRIMARIES:
        with _CONVERTING:
            graph = _converter(_Format.of(picture))
            graph.vpush(picture)
            picture = graph.vpull()
    return picture.to_ndarray(format="rgb24").astype(np.uint8, copy=False)


@lru_cache(maxsize=2)  # FFmpeg takes seconds to make its table of colours.
def _converter(form: _Format) -> av.filter.Graph:
    return _graph(form, "scale", _TO_SDR, "rgb24")


def _graph(form: _Format, name: str, options: str, output: str | None = None) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = (
        f"video_size={form.width}x{form.height}:pix_fmt={form.pixels}:time_base=1/1000"
        f":colorspace={form.matrix}:range={form.range}"
    )
    filters = [graph.add("buffer", source), graph.add(name, options)]
    filters += [graph.add("format", output)] if output else []
    graph.link_nodes(*filters, graph.add("buffersink")).configure()
    return graph


def _upright(rgb: Pixels, picture: av.VideoFrame) -> Pixels:
    """Turns and mirrors it. PyAV's `rotation` takes a mirror image for half a turn."""
    # In PyAV 17, `picture.side_data` makes a cycle, which would keep the frame in memory.
    matrix = SideDataContainer(picture).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return rgb
    # A player shows the point (x, y) at (ax + cy, bx + dy).
    a, b, _, c, d, *_ = memoryview(bytes(matrix)).cast("i")
    if abs(b) > abs(a):
        rgb, a, d = rgb.swapaxes(0, 1), c, b
    return rgb[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
