"""Reads a video file's frames, and notices when some are damaged or missing."""

import math
import struct
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from dropnet.arrays import Pixels
from dropnet.errors import ImageError
from dropnet.images import MAX_PIXELS
from dropnet.scenes.rendering import Renderer

# FFmpeg also knows playlists, which would have it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dhav,h264,hevc"
_DEFAULT_RATE = 25
_MISSING_SECONDS = 1
_SEEK_LEAD = 1  # seconds. A frame may be stored after the key frame that is shown after it.
_MOST_GAPS = 0.1  # With gaps after more of its frames, a video has a variable rate.
_PIPED_AVI_FRAMES = 2**30  # what a writer states if it cannot go back to the header
_TS_PACKET_SIZES = (188, 192, 204)
_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le


@dataclass(frozen=True)
class Frame:
    number: int  # from 1
    time: float  # seconds from the start, to the millisecond
    progress: float  # below 1
    _decoded: av.VideoFrame
    _renderer: Renderer

    def pixels(self) -> Pixels:
        """The frame in RGB, as a player shows it."""
        return self._renderer(self._decoded)

    def stored_size(self) -> tuple[int, int]:
        return self._renderer.stored_size(self._decoded)


class _Clock:
    """Gives the frames rising times. Their stamps rule, and durations fill in between them."""

    def __init__(self) -> None:
        self._last = self._last_stamped = -math.inf
        self._due = 0.0

    def time_of(self, stamp: float | None, duration: float) -> float:
        # Stamps go back where recordings were joined.
        time = max(stamp, 0) if stamp is not None and stamp > self._last_stamped else self._due
        self._last_stamped = self._last_stamped if stamp is None else time
        self._last, self._due = max(time, self._last + 0.001), time + duration
        return self._last


class _Gaps:
    """Counts the places where a frame comes later than the one before it ends."""

    def __init__(self, step: float) -> None:
        self.count = self.first = 0
        self._step = step
        self._due: float | None = None

    def add(self, number: int, time: float | None, duration: float) -> None:
        if time is not None and self._due is not None:
            late = time - self._due
            if late > 0.75 * self._step:
                self.count, self.first = self.count + 1, self.first if self.count else number
            elif -_MISSING_SECONDS < late < -0.75 * self._step:
                # In MPEG, FFmpeg guesses most times, and sets a wrong guess right soon after.
                self.count = max(self.count - 1, 0)
        self._due = None if time is None else time + duration


class Video:
    """Yields the frames that can be read. Afterwards `error` tells if those were not all."""

    def __init__(self, path: str, rotate: int | None = None) -> None:
        self._path, self._rotate = path, rotate
        self._end = 0.0  # the last time in any of the file's streams
        self._has_broken_packet = False
        self.error: ImageError | None = None

    def __iter__(self) -> Iterator[Frame]:
        frames = 0
        try:
            with _opened(self._path) as (container, stream):
                for frame in self._frames(container, stream):
                    frames += 1
                    yield frame
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            self.error = ImageError("damaged_video", f"The video cannot be read: {cause}.")
        if not frames:
            message = self.error.message if self.error else "The video has no frames."
            self.error = ImageError("unreadable_video", message)

    def _frames(self, container: InputContainer, stream: av.VideoStream) -> Iterator[Frame]:
        step, length = 1 / float(stream.guessed_rate or _DEFAULT_RATE), _stated_length(stream)
        renderer = Renderer(stream.sample_aspect_ratio, self._rotate)
        number, due, clock, gaps = 0, 0.0, _Clock(), _Gaps(step)
        for packet in packets(self._own_packets(container, stream)):
            try:
                decoded = stream.decode(packet)
            except av.FFmpegError:  # Some decoders call damage "Operation not permitted".
                number, decoded = number + 1, []
                self._damaged(f"Frame {number:,} cannot be read.")
            for picture in decoded:
                renderer.check(picture)
                stated = _time_of(picture, stream)
                duration = float(picture.duration * (stream.time_base or 0))
                time = clock.time_of(stated, duration or step)
                number, due = number + 1, time + max(duration, step)
                gaps.add(number, stated, max(duration, step))
                if picture.is_corrupt:
                    self._damaged(f"A part of frame {number:,} is damaged.")
                progress = min(time / length, 0.999) if length else 0
                yield Frame(number, round(time, 3), progress, picture, renderer)
        if self._may_have_lost_frames(stream) and 0 < gaps.count <= max(_MOST_GAPS * number, 1):
            self._damaged(f"Frames are missing before frame {gaps.first:,}, or recording paused.")
        # Most containers state only the length of their longest stream, which may be the sound.
        end = due if container.format.name.startswith(("mov", "avi")) else max(due, self._end)
        if end < length - _MISSING_SECONDS - step:
            self._damaged(f"It is cut off after {due:.1f} of its {length:.1f} seconds.")
        elif _ends_early(container.format.name, Path(self._path)):
            self._damaged(f"It is cut off after {due:.1f} seconds.")

    def _own_packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[Any]:
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                self._end = max(self._end, end)
            if packet.stream is stream:
                self._has_broken_packet |= packet.is_corrupt
                yield packet

    def _may_have_lost_frames(self, stream: av.VideoStream) -> bool:
        """Whether a gap in the times can be frames that FFmpeg skipped, and not just a pause."""
        container, codec = stream.container.format.name, stream.codec_context.name
        if container == "mpegts":  # Its packets are numbered, so a loss shows.
            return self._has_broken_packet
        return container == "asf" or (container == "mpeg" and codec in ("mpeg1video", "mpeg2video"))

    def _damaged(self, message: str) -> None:
        self.error = self.error or ImageError("damaged_video", message)


def frame_at(path: str, number: int, time: float) -> Pixels:
    """Returns the frame that `Video` gave this number and time. Raises `ImageError`."""
    with suppress(av.FFmpegError, OSError, ValueError), _opened(path) as (container, stream):
        if stream.time_base and _has_true_times(stream):
            start = int(max(time - _SEEK_LEAD, 0) / stream.time_base)
            container.seek((stream.start_time or 0) + start, stream=stream)
            decoded = map(stream.decode, packets(container.demux(stream)))
            for picture in chain.from_iterable(decoded):
                stated = _time_of(picture, stream)
                if stated is None or round(stated, 3) > time:
                    break
                if round(stated, 3) == time:
                    return Renderer(stream.sample_aspect_ratio)(picture)
    video = Video(path)
    for frame in video:
        if frame.number == number:
            return frame.pixels()
    raise video.error or no_such_frame(number)


def no_such_frame(number: int) -> ImageError:
    return ImageError("frame_not_found", f"The video has no frame {number:,}.")


def best_stream(container: InputContainer) -> av.VideoStream:
    """The main video stream, held to the limit on pixels. Raises `ValueError`."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise ValueError("it holds no pictures in a format that we read")
    if stream.width * stream.height > MAX_PIXELS:
        raise ValueError(f"its frames have over {MAX_PIXELS:,} pixels")
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # Later ones may be larger.
    return stream


def packets(demuxed: Iterable[Any]) -> Iterator[Any]:
    """Yields the packets, and then None, which makes the decoder give up the frames it holds."""
    with suppress(IndexError):  # PyAV's, at the end of a file in which a stream began midway.
        yield from (packet for packet in demuxed if packet.size)
    yield None


@contextmanager
def _opened(path: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not Path(path).is_file():
        raise ValueError("there is no such file")
    options = {"format_whitelist": _CONTAINERS}
    # An open file, since FFmpeg takes some names for URLs.
    with (
        Path(path).open("rb") as file,
        av.open(file, "r", container_options=options, metadata_errors="replace") as container,
    ):
        yield container, best_stream(container)


def _has_true_times(stream: av.VideoStream) -> bool:
    """Whether a seek can go by the frames' times.

    In MPEG's and Dahua's streams the clock jumps wherever recordings were joined. AVI stores no
    times, so FFmpeg's are wrong where frames are stored out of order. A bare stream has none.
    """
    name = stream.container.format.name
    is_reordered_avi = name == "avi" and stream.has_b_frames
    return name not in ("mpeg", "mpegts", "dhav", "h264", "hevc") and not is_reordered_avi


def _time_of(picture: av.VideoFrame, stream: av.VideoStream) -> float | None:
    if picture.pts is None or not stream.time_base:
        return None
    return float((picture.pts - (stream.start_time or 0)) * stream.time_base)


def _stated_length(stream: av.VideoStream) -> float:
    """The seconds that the file claims to last, or 0."""
    name, unit = stream.container.format.name, stream.time_base or 0
    if name == "avi":
        return float(stream.frames * unit) if stream.frames < _PIPED_AVI_FRAMES else 0
    if stream.duration:
        return float(stream.duration * unit)
    return (getattr(stream.container, "duration", None) or 0) / float(av.time_base)


def _ends_early(container: str, path: Path) -> bool:
    """Looks for a cut in the kinds of file for which FFmpeg reports none."""
    if container == "mpegts":
        return all(path.stat().st_size % size for size in _TS_PACKET_SIZES)
    return container == "asf" and _is_cut_asf(path)


def _is_cut_asf(path: Path) -> bool:
    """Compares the file with the size in its header. FFmpeg then states no length, and no more."""
    with path.open("rb") as file:
        _, found, fields = file.read(2**20).partition(_ASF_FILE_PROPERTIES)
    if not found or len(fields) < 76:
        return False
    size, flags = struct.unpack_from("<24xQ40xI", fields)
    is_broadcast = flags & 1  # It was written as a stream, and the size means nothing.
    return not is_broadcast and bool(path.stat().st_size < size)
