"""Tags a camera or a network stream for as long as it runs."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import cast

import av
import cv2

from dropnet.arrays import Pixels
from dropnet.errors import DropnetError
from dropnet.files import journal_path, writing
from dropnet.results import Result, json_lines
from dropnet.scenes.rendering import Renderer
from dropnet.scenes.video import Frame, best_stream, packets
from dropnet.scenes.video_tagger import VideoTagger

# No playlists: they would have FFmpeg open addresses that the user did not name.
_OPTIONS = {
    "format_whitelist": "rtsp,sdp,rtp,mpjpeg,mjpeg,mpegts,flv,matroska,mov,h264,hevc",
    "protocol_whitelist": "rtsp,rtsps,rtp,http,https,tcp,tls",
    "rtsp_transport": "tcp",  # UDP loses packets, which smears the picture.
    "analyzeduration": "500000",  # microseconds
    "fflags": "nobuffer",  # The frames that FFmpeg reads to learn the format are stale by then.
}
_TIMEOUT = 10.0  # seconds without data
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0  # before a new try to connect
_SECRET = re.compile(r"(?<=[/?&;_])(pass\w*|pwd|token|secret|key|auth\w*)=[^&;/]*", re.IGNORECASE)
_log = logging.getLogger("dropnet")


def public_name(address: str) -> str:
    """The address without the parts that may hold a password."""
    scheme, slashes, rest = address.partition("://")
    if not slashes:
        return address
    # A password may hold any of @ ? # and /, so all goes up to the last @ before the query.
    before_query = re.split(r"\?[\w.-]+=(?![^/]*@[^&]*/)", _SECRET.sub(r"\1=***", rest))[0]
    return f"{scheme}://" + re.split("[?#]", before_query.rpartition("@")[2])[0]


class LiveFrames:
    """Yields the newest frame each time, so that a slow reader drops frames and never lags.

    It yields None when the connection is lost, and connects again until `stop` is called. If the
    first connection fails, it raises `DropnetError`. A frame's time is its arrival's Unix time.
    """

    def __init__(self, address: str, fps: float) -> None:
        self.name = public_name(address)
        self._address, self._step = address, 1 / fps
        self._changed = threading.Condition()
        self._newest: Frame | None = None
        self._is_lost = False
        self._error: Exception | None = None
        self._stopped = False  # A plain flag, since a signal handler must take no lock.
        self.received = self.taken = 0

    def stop(self, *_: object) -> None:
        """Ends the frames. It can be a signal's handler."""
        self._stopped = True

    def __iter__(self) -> Iterator[Frame | None]:
        threading.Thread(target=self._read, name="dropnet-live", daemon=True).start()
        due = time.monotonic()
        try:
            while not self._stopped:
                time.sleep(min(max(due - time.monotonic(), 0), 0.2))
                if time.monotonic() < due:
                    continue
                with self._changed:
                    self._changed.wait_for(lambda: self._newest or self._is_lost, timeout=0.2)
                    frame, self._newest = self._newest, None
                    is_lost, self._is_lost = self._is_lost, False
                if is_lost:
                    yield None
                if frame:
                    due = max(due + self._step, time.monotonic())
                    self.taken += 1
                    yield frame
            if self._error:
                raise self._error
        finally:
            self.stop()

    def _read(self) -> None:
        try:
            self._read_and_reconnect()
        except Exception as error:  # The consumer raises it.
            self._error = error
        self.stop()

    def _read_and_reconnect(self) -> None:
        epoch = time.time() - time.monotonic()  # Times never go back, even if the clock is set.
        pause = _FIRST_PAUSE
        while not self._stopped:
            before, cause = self.received, "it has ended"
            try:
                for picture, renderer in _pictures(self._address):
                    if self._stopped:
                        return
                    if self.received == before and before:
                        _log.warning("%s is back.", self.name)
                    self.received += 1
                    arrival = round(epoch + time.monotonic(), 3)
                    with self._changed:
                        self._newest = Frame(self.received, arrival, 0, picture, renderer)
                        self._changed.notify()
            except av.ExitError:
                cause = f"nothing has come for {_TIMEOUT:g} seconds"
            except (av.FFmpegError, OSError, ValueError) as error:
                # FFmpeg's whole message would quote the address, and with it the password.
                cause = str(error.strerror if isinstance(error, av.FFmpegError) else error)
            if not self.received:
                raise DropnetError(f"{self.name} gives no video: {cause}.")
            if self.received > before:
                _log.warning("Lost %s (%s). Connecting again.", self.name, cause)
                pause = _FIRST_PAUSE
                with self._changed:
                    self._newest, self._is_lost = None, True
                    self._changed.notify()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def tag_live(frames: Iterable[Frame | None], tagger: VideoTagger) -> Iterator[list[Result]]:
    """Yields, for each frame, the records of the tracks that have settled or ended in it."""
    for frame in frames:
        if frame is None:
            tagger.finish()
        else:
            tagger.step(frame.pixels(), frame.number, frame.time)
        yield [*(result for result, _ in tagger.ended("ended")), *tagger.newly_settled()]
    tagger.finish()
    yield [result for result, _ in tagger.ended("ended")]


@contextmanager
def appending(output: str | Path) -> Iterator[Callable[[list[Result]], None]]:
    """Yields a function that adds records to a JSON Lines file at once."""
    path = Path(output)
    if path.suffix.lower() != ".jsonl":
        raise DropnetError(f"A live stream never ends, so its output must end in .jsonl: {path}")
    if journal_path(path).exists():
        raise DropnetError(f"{path} holds the results of a job on files. Choose another output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            file.write(b"" if file.read(1) == b"\n" else b"\n")  # after a line that was cut off

        def write(results: list[Result]) -> None:
            file.write(json_lines(results))
            file.flush()

        yield write


def _pictures(address: str) -> Iterator[tuple[av.VideoFrame, Renderer]]:
    return _from_stream(address) if "://" in address else _from_camera(address)


def _from_stream(address: str) -> Iterator[tuple[av.VideoFrame, Renderer]]:
    scheme, _, rest = address.partition("://")
    url = f"{scheme.lower()}://{rest}"
    with av.open(
        url, container_options=_OPTIONS, timeout=_TIMEOUT, metadata_errors="replace"
    ) as container:
        if container.duration and container.format.name != "rtsp":
            raise ValueError("it is a recording, and not live. Download it, and tag the file")
        stream = best_stream(container)
        renderer = Renderer(stream.sample_aspect_ratio)
        from_key_frame = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        for packet in packets(from_key_frame):
            with suppress(av.FFmpegError):  # The stream goes on after a damaged frame.
                for picture in stream.decode(packet):
                    renderer.check(picture)
                    yield picture, renderer


def _from_camera(address: str) -> Iterator[tuple[av.VideoFrame, Renderer]]:
    """Through OpenCV, since PyAV's wheels do not open cameras on every system."""
    number = address.removeprefix("camera:")
    camera, renderer = cv2.VideoCapture(int(number) if number.isdecimal() else address), Renderer()
    try:
        while (read := camera.read())[0]:
            yield av.VideoFrame.from_ndarray(cast(Pixels, read[1]), format="bgr24"), renderer
        raise ValueError("the camera is missing, busy or unplugged")
    finally:
        camera.release()
