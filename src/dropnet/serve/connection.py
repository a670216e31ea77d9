"""Limits on a connection outside a request's body, where uvicorn has none."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from dropnet.serve.refusal import Refusal, busy
from dropnet.serve.settings import Limits
from dropnet.serve.upgrades import DecliningParser

MAX_HEAD_BYTES = 64 * 2**10
_MOST_PIPELINED = 32
_STALLED_SECONDS = 1


class LimitedConnection(HttpToolsProtocol):
    """Drops a client that is slow to send a request's head, or to read an answer."""

    def __init__(self, limits: Limits, refuse: Callable[[Refusal], Response], **given: Any) -> None:
        super().__init__(**given)
        self.ws_protocol_class = None
        self.parser = self._declining = DecliningParser(self)  # type: ignore[assignment]
        self._limits = limits
        self._refuse = refuse
        self._deadline: asyncio.TimerHandle | None = None
        self._bytes_outside_body = 0
        self._waiting_since: float | None = None  # For the client, in any part of a request.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._limits.max_connections and not self._drop_stalled():
            self.app = self._answer_busy
        self._waiting_since = time.monotonic()
        self._keep_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        """In parts, since one read may hold the whole of a head that is too long."""
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._bytes_outside_body
            if not room:
                message = f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes."
                return self._close_with(Refusal("head_too_large", message))
            part, data = data[:room], data[room:]
            self._bytes_outside_body += len(part)
            super().data_received(part)
            if len(self.pipeline) > _MOST_PIPELINED:
                self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own is plain text."""
        message = "This is not valid HTTP. Use http://, and percent-encode the URL."
        self._close_with(Refusal("invalid_http", message))

    def on_headers_complete(self) -> None:
        if self._declining.is_at_offer():
            return
        super().on_headers_complete()
        self._bytes_outside_body = 0
        self._keep_deadline()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._bytes_outside_body = 0

    def on_message_complete(self) -> None:
        if self._declining.is_at_offer():
            return
        super().on_message_complete()
        if not self.cycle.response_complete:
            self._waiting_since = None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._waiting_since = time.monotonic()
        self._keep_deadline()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._keep_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._keep_deadline()

    def _close_with(self, refusal: Refusal) -> None:
        answer = self._refuse(refusal)
        answer.headers["Connection"] = "close"
        headers = b"".join(b"%s: %s\r\n" % header for header in answer.raw_headers)
        self.transport.write(STATUS_LINE[answer.status_code] + headers + b"\r\n" + answer.body)
        self.transport.close()

    def _keep_deadline(self) -> None:
        """It runs unless a request is being handled. Bytes that trickle in do not extend it."""
        handling = self.cycle and not self.cycle.response_complete and not self.flow.write_paused
        if handling and self._deadline:
            self._deadline.cancel()
            self._deadline = None
        elif not handling and not self._deadline:
            self._deadline = self.loop.call_later(self._limits.head_seconds, self.transport.abort)

    def _drop_stalled(self) -> bool:
        """Makes room, so that idle and slow clients cannot lock the others out."""
        slowest, longest = None, time.monotonic() - _STALLED_SECONDS
        for other in self.connections:
            if isinstance(other, LimitedConnection) and (other._waiting_since or longest) < longest:
                slowest, longest = other, other._waiting_since or longest
        if slowest:
            slowest._waiting_since = None
            slowest.transport.abort()
        return slowest is not None

    async def _answer_busy(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._refuse(busy("connections"))
        answer.headers["Connection"] = "close"
        await answer(scope, receive, send)
