"""Runs the service in this process, so that whatever stops its start is the command's error."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from dropnet.errors import DropnetError
from dropnet.serve.access import HOW_TO_OPEN, is_loopback
from dropnet.serve.service import create_service
from dropnet.serve.settings import Settings


def run_server(settings: Settings, host: str, port: int, log: Callable[[str], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in flight are answered."""
    if not (is_loopback(host) or settings.api_key or settings.no_api_key):
        raise DropnetError(f"Other machines could reach {host!r}. {HOW_TO_OPEN}")
    service = create_service(settings)
    app = service.to_asgi()
    for name, tagger in service.inner.models.taggers.items():
        log(f"{name}: {tagger.precision} on {tagger.device}")

    config = uvicorn.Config(
        app,
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    server = uvicorn.Server(config)
    # After it has drained, uvicorn raises the signal again for the handler that it found.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        log(f"Listening on http://{f'[{address}]' if ':' in address else address}:{port}")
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
