"""Writes the service's logs from a thread, so that a pipe that nobody reads stalls no request."""

import atexit
import io
import logging
import os
import sys
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import TextIO

MOST_WAITING_LINES = 10_000
_SECONDS_TO_DRAIN = 2


def queue_the_logs() -> None:
    """Puts a `QueuedStream` before standard error, and before the root logger's streams."""
    sys.stderr = QueuedStream(sys.stderr)
    for handler in logging.root.handlers:
        if type(handler) is logging.StreamHandler:
            handler.setStream(QueuedStream(handler.stream))


class QueuedStream(io.TextIOBase):
    """Never waits. It drops the lines that it has no room for, and later says how many."""

    def __init__(self, stream: TextIO) -> None:
        # A thread that waited inside the stream's own buffer would keep Python from exiting.
        self._file = stream.fileno()
        self._waiting: SimpleQueue[str | None] = SimpleQueue()
        self._dropped = 0
        writer = Thread(target=self._write_waiting, name="log", daemon=True)
        writer.start()
        atexit.register(writer.join, _SECONDS_TO_DRAIN)
        atexit.register(self._waiting.put, None)  # The last to be registered runs first.

    def fileno(self) -> int:
        return self._file

    def write(self, text: str) -> int:
        if self._waiting.qsize() >= MOST_WAITING_LINES:
            self._dropped += text.count("\n")
            return len(text)
        if self._dropped:
            self._waiting.put(f"Nobody read the log, and {self._dropped:,} lines were dropped.\n")
            self._dropped = 0
        self._waiting.put(text)
        return len(text)

    def _write_waiting(self) -> None:
        for text in iter(self._waiting.get, None):
            unwritten = text.encode(errors="backslashreplace")
            with suppress(OSError):  # A full disk must not end the log.
                while unwritten:
                    unwritten = unwritten[os.write(self._file, unwritten) :]
