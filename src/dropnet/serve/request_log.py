"""Gives each request an id, and writes one line of JSON about it to standard error."""

import asyncio
import random
import re
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime, timezone

import msgspec
from opentelemetry import trace
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dropnet.serve.metrics import Metrics
from dropnet.serve.schemas import ApiError

REQUEST_ID = "X-Request-ID"
CLIENT_GONE = 499  # nginx's status for a request whose client hung up
_SOUND_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_MAX_PATH_LENGTH = 200


class RequestRecord(msgspec.Struct, omit_defaults=True):
    """A line of the log. It holds no body, query, file name or header but the request's id."""

    time: datetime
    request_id: str
    client: str | None = None
    method: str | None = None
    path: str | None = None
    status: int | None = None
    duration_ms: float | None = None
    error: str | None = None
    key_number: int | None = None  # from 1, in the order in which the keys were given
    model: str | None = None
    model_hash: str | None = None
    images: int | None = None
    trace_id: str | None = None

    @classmethod
    def begin(cls, wanted_id: str, client: tuple[str, int] | None) -> "RequestRecord":
        # An id is no secret, and a system call would hand the GIL to another thread.
        request_id = wanted_id if _SOUND_ID.fullmatch(wanted_id) else random.randbytes(16).hex()
        return cls(datetime.now(timezone.utc), request_id, client[0] if client else None)

    def age(self) -> float:
        """Seconds since the request's headers came."""
        return (datetime.now(timezone.utc) - self.time).total_seconds()

    def finish(self, metrics: Metrics, log: bool) -> None:
        """Counts the request in the metrics, and with `log` writes its line."""
        if self.error:
            metrics.errors.labels(self.error).inc()
        elif self.model and self.status == 200 and self.duration_ms is not None:
            metrics.latency.labels(self.model).observe(self.duration_ms / 1000)
        if log:
            sys.stderr.write(msgspec.json.encode(self).decode() + "\n")


current_request: ContextVar[RequestRecord] = ContextVar("current_request")


def note_error(error: ApiError) -> None:
    """Records that the current request ends with this error."""
    # Its frames hold the request's images, in a cycle that only a collection would free.
    error.__traceback__ = error.__context__ = None
    if record := current_request.get(None):
        record.error = error.code


def error_response(error: ApiError) -> Response:
    note_error(error)
    return error.response()


class RequestLog:
    """ASGI middleware that keeps a `RequestRecord` for each request, and echoes its id."""

    def __init__(self, app: ASGIApp, metrics: Callable[[], Metrics], log: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        record = RequestRecord.begin(Headers(scope=scope).get(REQUEST_ID, ""), scope.get("client"))
        record.method, record.path = scope["method"], scope["path"][:_MAX_PATH_LENGTH]
        span = trace.get_current_span()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                header = b"x-request-id", record.request_id.encode()
                message = {**message, "headers": [*message.get("headers", ()), header]}
                if span.is_recording():  # It ends with the response.
                    _link(span, record)
            await send(message)

        token = current_request.set(record)
        try:
            await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:
            record.status = record.status or 504  # BentoML's timeout answers further out.
            raise
        finally:
            current_request.reset(token)
            record.duration_ms = round(1000 * (time.perf_counter() - started), 2)
            record.finish(self._metrics(), self._log)


def _link(span: trace.Span, record: RequestRecord) -> None:
    """Lets the log's line and the trace be found from each other."""
    record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
    for name in ("request_id", "model", "model_hash", "images", "error"):
        if (value := getattr(record, name)) is not None:
            span.set_attribute(f"dropnet.{name}", value)
