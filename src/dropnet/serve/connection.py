"""What uvicorn has no settings for: declining an upgrade, and `dropnet serve`'s connection limits.

This extends uvicorn's HTTP protocol, and so uses its inner state.
"""

import asyncio
import time
from typing import Any

import httptools
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from dropnet.serve.metrics import Metrics
from dropnet.serve.request_log import REQUEST_ID, RequestRecord
from dropnet.serve.schemas import ApiError, busy
from dropnet.serve.settings import Settings

MAX_HEAD_BYTES = 64 * 2**10
_MOST_PIPELINED = 32
_STALLED_SECONDS = 1


class DecliningConnection(HttpToolsProtocol):
    """Reads requests with a `DecliningParser`."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self.parser = self._declining = DecliningParser(self)  # type: ignore[assignment]

    def on_headers_complete(self) -> None:
        if not self._declining.is_at_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._declining.is_at_upgrade():
            super().on_message_complete()


class LimitedConnection(DecliningConnection):
    """Drops a client that is slow to send a request's headers, or to read an answer."""

    def __init__(self, settings: Settings, metrics: Metrics, **given: Any) -> None:
        super().__init__(**given)
        self.ws_protocol_class = None
        self._limits, self._log = settings.limits, settings.request_log
        self._metrics = metrics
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
        """Parses in parts, since one read may hold all of some headers that are too long."""
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._bytes_outside_body
            if not room:
                message = f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes."
                return self._close_with(ApiError("head_too_large", message))
            part, data = data[:room], data[room:]
            self._bytes_outside_body += len(part)
            super().data_received(part)
            if len(self.pipeline) > _MOST_PIPELINED:
                self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        """Answers in JSON, where uvicorn would in plain text."""
        message = "This is not valid HTTP. Use http://, and percent-encode the URL."
        self._close_with(ApiError("invalid_http", message))

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._bytes_outside_body = 0
        self._keep_deadline()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._bytes_outside_body = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not (self._declining.is_at_upgrade() or self.cycle.response_complete):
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

    def _last_response(self, error: ApiError, wanted_id: str = "") -> Response:
        """Logs and answers a request that never reaches the app."""
        record = RequestRecord.begin(wanted_id, self.client)
        record.status, record.error = error.status, error.code
        record.finish(self._metrics, self._log)
        response = error.response()
        response.headers.update({"Connection": "close", REQUEST_ID: record.request_id})
        return response

    def _close_with(self, error: ApiError) -> None:
        answer = self._last_response(error)
        headers = b"".join(b"%s: %s\r\n" % header for header in answer.raw_headers)
        self.transport.write(STATUS_LINE[answer.status_code] + headers + b"\r\n" + answer.body)
        self.transport.close()

    def _keep_deadline(self) -> None:
        """Runs the timer unless a request is being handled. Trickling bytes do not reset it."""
        handling = self.cycle and not self.cycle.response_complete and not self.flow.write_paused
        if handling and self._deadline:
            self._deadline.cancel()
            self._deadline = None
        elif not handling and not self._deadline:
            self._deadline = self.loop.call_later(self._limits.head_seconds, self.transport.abort)

    def _drop_stalled(self) -> bool:
        """Closes the longest-stalled connection, so that idle clients cannot lock others out."""
        slowest, longest = None, time.monotonic() - _STALLED_SECONDS
        for other in self.connections:
            if isinstance(other, LimitedConnection) and (other._waiting_since or longest) < longest:
                slowest, longest = other, other._waiting_since or longest
        if slowest:
            slowest._waiting_since = None
            slowest.transport.abort()
        return slowest is not None

    async def _answer_busy(self, scope: Scope, receive: Receive, send: Send) -> None:
        wanted_id = Headers(scope=scope).get(REQUEST_ID, "")
        await self._last_response(busy("connections"), wanted_id)(scope, receive, send)


class DecliningParser:
    """Stays with HTTP/1.1 when a request has an Upgrade header, as Java's clients send by default.

    httptools stops after the headers of such a request, and uvicorn would then lose its body. So
    this parses the request a second time, without that header.
    """

    def __init__(self, connection: HttpToolsProtocol) -> None:
        self._connection = connection
        self._begin()

    def __getattr__(self, name: str) -> object:
        return getattr(self._parser, name)

    def is_at_upgrade(self) -> bool:
        """True during the first parse, whose callbacks the connection must ignore."""
        connection = self._connection
        asks = self._parser.should_upgrade() and b"upgrade" in dict(connection.headers)
        return asks and not connection._should_upgrade()  # A bento's own app may have WebSockets.

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as stop:
                if not self.is_at_upgrade():
                    raise
                data = self._headers_without_upgrade() + data[stop.args[0] :]
                self._begin()

    def _begin(self) -> None:
        self._parser = httptools.HttpRequestParser(self._connection)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def _headers_without_upgrade(self) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self._connection.url, version)]
        lines += [b"%s: %s" % pair for pair in self._connection.headers if pair[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"
