"""Tags a camera or a network stream for as long as it runs."""

import errno
import logging
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
import certifi
import cv2
import msgspec
from av.container import InputContainer

from dropnet.arrays import Pixels
from dropnet.errors import DropnetError
from dropnet.files import journal_path, writing
from dropnet.results import Result, json_lines, results_of
from dropnet.scenes.addresses import is_camera, public_name, with_password
from dropnet.scenes.rendering import Renderer
from dropnet.scenes.video import Frame, best_stream, packets
from dropnet.scenes.video_tagger import VideoTagger

# No playlists and no SDP files: they would have FFmpeg open addresses that the user did not name.
_OPTIONS = {
    "format_whitelist": "rtsp,mpjpeg,mjpeg,jpeg_pipe,mpegts,flv,matroska,mov,h264,hevc",
    "protocol_whitelist": "rtsp,rtsps,rtp,udp,http,https,httpproxy,tcp,tls",
    "analyzeduration": "500000",  # microseconds
}
_TIMEOUT = 10.0  # seconds without a picture
_KEY_FRAME_TIMEOUT = 60.0  # Some cameras send few key frames, and the first picture needs one.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0  # before a new try to connect
# A camera without TCP answers with status 461, or with UDP all the same.
_TCP_REFUSED = (errno.EPROTONOSUPPORT, av.error.tag_to_code(b"INDA"))
_CERTIFICATE_ADVICE = (
    "TLS failed, as it does if the certificate is self-signed, expired or for another name. Set "
    "SSL_CERT_FILE to a certificate that you trust, or add --insecure to trust whoever answers"
)
_RECORD_START = b'{"source":'
_log = logging.getLogger("dropnet")

_Pictures = Iterator[tuple[av.VideoFrame, Renderer]]


class LiveFrames:
    """Yields the newest frame each time, so that a slow reader drops frames and never lags.

    It yields None when the connection is lost, and connects again until `stop` is called. If the
    first connection fails, it raises `DropnetError`. A frame's time is its arrival's Unix time.
    """

    def __init__(
        self, address: str, fps: float, *, rotate: int | None = None, insecure: bool = False
    ) -> None:
        self.name = public_name(address)
        self._address, self._step, self._verifies = with_password(address), 1 / fps, not insecure
        self._rotate = rotate
        # No daemon: a thread that is inside FFmpeg as Python exits can crash the process.
        self._reader = threading.Thread(target=self._read, name="dropnet-live")
        self._changed = threading.Condition()
        self._newest: Frame | None = None
        self._is_lost = False
        self._error: Exception | None = None
        self._stopped = False  # A plain flag, since a signal handler must take no lock.
        self.received = self.taken = 0

    def stop(self, *_: object) -> None:
        """Ends the frames. It can be a signal's handler."""
        self._stopped = True

    def has_closed(self, timeout: float) -> bool:
        """Waits for the reader to end after `stop`. A silent camera holds it until its time-out."""
        self._reader.join(timeout)
        return not self._reader.is_alive()

    def __iter__(self) -> Iterator[Frame | None]:
        if sys.platform == "darwin" and is_camera(self._address):
            _open_camera(self._address).release()  # Only the main thread can ask for permission.
        self._reader.start()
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
        while self._is_wanted():
            before, cause = self.received, "it has ended"
            try:
                for picture, renderer in self._pictures():
                    if not self._is_wanted():
                        return
                    if self.received == before and before:
                        _log.warning("%s is back.", self.name)
                    self.received += 1
                    arrival = round(epoch + time.monotonic(), 3)
                    with self._changed:
                        self._newest = Frame(self.received, arrival, 0, picture, renderer)
                        self._changed.notify()
            except av.ExitError:
                cause = "no picture has come in time"
            except (av.FFmpegError, OSError, ValueError) as error:
                # FFmpeg's whole message would quote the address, and with it the password.
                cause = str(error.strerror if isinstance(error, av.FFmpegError) else error)
            if self._stopped:
                return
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

    def _is_wanted(self) -> bool:
        """Python waits for the reader as it exits, also if nobody has called `stop`."""
        return not self._stopped and threading.main_thread().is_alive()

    def _pictures(self) -> _Pictures:
        if is_camera(self._address):
            return _from_camera(self._address, self._rotate)
        return _from_stream(self._address, self._rotate, self._verifies)


def tag_live(frames: Iterable[Frame | None], tagger: VideoTagger) -> Iterator[list[Result]]:
    """Yields, for each frame, the records of the tracks that have settled or ended in it."""
    for frame in frames:
        if frame is None:
            tagger.finish()
        else:
            tagger.step(frame.pixels(), frame.number, frame.time)
        yield results_of([*(batch for batch, _ in tagger.ended("ended")), *tagger.newly_settled()])
    tagger.finish()
    yield results_of(batch for batch, _ in tagger.ended("ended"))


@contextmanager
def appending(output: str | Path) -> Iterator[Callable[[list[Result]], None]]:
    """Yields a function that adds records to a JSON Lines file at once."""
    path = Path(output)
    if path.suffix.lower() != ".jsonl":
        raise DropnetError(f"A live stream never ends, so its output must end in .jsonl: {path}")
    if journal_path(path).exists():
        raise DropnetError(f"{path} holds the results of a job on files. Choose another output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), path.open("a+b", buffering=0) as file:
        _end_with_whole_line(file)

        def write(results: list[Result]) -> None:
            lines = json_lines(results)
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                _end_with_whole_line(file)
                raise

        yield write


def _end_with_whole_line(file: BinaryIO) -> None:
    """Removes a record that a full disk or a kill has cut off. Any other last line is kept."""
    if not file.seek(0, os.SEEK_END):
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"\n") + 1
        last = content[start:].rstrip(b"\0")  # as a power cut leaves them
    try:
        msgspec.json.decode(last, type=msgspec.Raw)
    except msgspec.DecodeError:
        if _RECORD_START.startswith(last[: len(_RECORD_START)]):
            if start < file.tell():
                file.truncate(start)
            return
    file.write(b"\n")


def _from_stream(address: str, rotate: int | None, verifies: bool) -> _Pictures:
    with _connected(address, verifies) as container:
        if container.format.name == "jpeg_pipe" and container.size:
            raise ValueError("it is one picture. Give the address of the camera's stream")
        if container.duration and container.format.name != "rtsp":
            raise ValueError("it is a recording, and not live. Download it, and tag the file")
        stream = best_stream(container)
        renderer = Renderer(stream.sample_aspect_ratio, rotate)
        deadline = time.monotonic() + _KEY_FRAME_TIMEOUT

        def own_packets() -> Iterator[Any]:
            for packet in container.demux():  # PyAV's time-out starts again with sound too.
                if time.monotonic() > deadline:
                    raise ValueError("no picture has come in time")
                if packet.stream is stream:
                    yield packet

        for packet in packets(dropwhile(lambda packet: not packet.is_keyframe, own_packets())):
            with suppress(av.FFmpegError):  # The stream goes on after a damaged frame.
                for picture in stream.decode(packet):
                    renderer.check(picture)
                    yield picture, renderer
                    deadline = time.monotonic() + _TIMEOUT


def _connected(address: str, verifies: bool) -> InputContainer:
    scheme, _, rest = address.partition("://")
    scheme = scheme.lower()
    # PyAV's wheels look for the authorities' certificates where only Red Hat keeps them.
    trusted = os.environ.get("SSL_CERT_FILE") or certifi.where()

    def connect(transport: str) -> InputContainer:
        own = {"rtsp_transport": transport, "tls_verify": str(int(verifies)), "ca_file": trusted}
        return av.open(
            f"{scheme}://{rest}",
            container_options=_OPTIONS | own,
            timeout=_TIMEOUT,
            metadata_errors="replace",
        )

    try:
        return connect("tcp")  # UDP loses packets, which smears the picture.
    except av.FFmpegError as error:
        if scheme == "rtsp" and error.errno in _TCP_REFUSED:
            return connect("udp")
        if verifies and scheme in ("rtsps", "https") and error.errno == errno.EIO:
            raise ValueError(_CERTIFICATE_ADVICE) from None
        raise


def _open_camera(address: str) -> cv2.VideoCapture:
    """Through OpenCV, since PyAV's wheels do not open cameras on every system."""
    number = address.lower().removeprefix("camera:")
    return cv2.VideoCapture(int(number) if number.isdecimal() else address)


def _from_camera(address: str, rotate: int | None) -> _Pictures:
    camera, renderer = _open_camera(address), Renderer(rotate=rotate)
    try:
        while (read := camera.read())[0]:
            yield av.VideoFrame.from_ndarray(cast(Pixels, read[1]), format="bgr24"), renderer
        raise ValueError("the camera is missing, busy or unplugged")
    finally:
        camera.release()
