"""Runs the service in this process, so that whatever stops its start is the command's error."""

import asyncio
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import uvicorn

from dropnet.errors import DropnetError
from dropnet.serve.access import HOW_TO_OPEN, is_loopback
from dropnet.serve.connection import LimitedConnection
from dropnet.serve.log_stream import queue_the_logs
from dropnet.serve.models import ServedModels
from dropnet.serve.service import create_service
from dropnet.serve.settings import Settings

if sys.platform == "win32":
    from asyncio import ProactorEventLoop as BaseLoop  # The other one fails at 512 connections.
else:
    from uvloop import Loop as BaseLoop


class EventLoop(BaseLoop):
    """Cancels a future's timeout once that future is done.

    BentoML's timeout middleware never cancels its timer. Each request would then hold 0.6 kB for a
    minute after its reply, and memory would rise with the rate of requests.
    """

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        timer = super().call_later(delay, callback, *args, context=context)
        if len(args) == 1 and isinstance(args[0], asyncio.Future):
            args[0].add_done_callback(lambda _: timer.cancel())
        return timer


def create_server(settings: Settings, models: ServedModels) -> uvicorn.Server:
    """A server for the BentoML service's app, with our limits on connections."""
    os.environ.setdefault("OTEL_SERVICE_NAME", "dropnet")
    config = uvicorn.Config(
        create_service(settings, models=models).to_asgi(),
        http=cast(Any, partial(LimitedConnection, settings, models.metrics)),
        loop=f"{__name__}:EventLoop",
        lifespan="on",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    return uvicorn.Server(config)


def run_server(settings: Settings, host: str, port: int, log: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT, and then answers the requests in flight."""
    if not (is_loopback(host) or settings.api_keys or settings.no_api_key):
        raise DropnetError(f"Other machines could reach {host!r}. {HOW_TO_OPEN}")
    models = ServedModels(settings)
    for name, model in models.by_name.items():
        detector = ", with a detector" if model.scenes else ""
        log(f"{name}: {model.info.precision} on {model.info.device}{detector}")
        log(f"{name}: {model.pipeline.model.spec.terms_in_brief()}")
    server = create_server(settings, models)
    # The collector would otherwise go over all the libraries' objects, and stall requests.
    gc.freeze()
    gc.set_threshold(20_000)
    # After it has drained, uvicorn raises the signal again for the handler that it found.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        log(f"Listening on http://{f'[{address}]' if ':' in address else address}:{port}")
        queue_the_logs()
        with suppress(SystemExit):  # uvicorn's own status for a failed start is 3.
            server.run([listener])
    if not server.started:
        raise DropnetError("The service did not start. The cause is above.")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise DropnetError(f"Cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Only uvloop would set it.
    return listener
