"""Who may call: whoever has the API key, or without one, programs on this machine."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Container
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dropnet.serve.refusal import Refusal
from dropnet.serve.settings import Settings

HOW_TO_OPEN = "Set DROPNET_API_KEY, or let anyone in with --no-api-key (DROPNET_NO_API_KEY=1)."


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AccessControl:
    """Runs before routing, so that a path is closed unless it is listed as public."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        public_paths: Container[str],
        refuse: Callable[[Refusal], Response],
    ) -> None:
        self._app = app
        self._settings = settings
        self._public_paths = public_paths
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._public_paths:
            try:
                if self._settings.api_key:
                    _check_key(Headers(scope=scope), self._settings.api_key)
                elif not self._settings.no_api_key:
                    _check_local(Headers(scope=scope), scope["server"][0])
            except Refusal as refusal:
                app = self._refuse(refusal)
        await app(scope, receive, send)


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        raise Refusal(
            "invalid_api_key", "The API key is missing or wrong. Send Authorization: Bearer KEY."
        )


def _check_local(headers: Headers, own_address: str) -> None:
    # `bentoml serve` binds the address itself, so each request is checked. A foreign Host or Origin
    # means a proxy, or a web site that reaches loopback through the operator's browser.
    host = headers.get("host", "localhost")
    name = re.sub(r":\d+$", "", host).strip("[]")
    origin = headers.get("origin", f"//{host}").partition("//")[2]
    if not (is_loopback(own_address) and is_loopback(name) and origin == host):
        raise Refusal(
            "not_local", f"Without an API key, the service answers only localhost. {HOW_TO_OPEN}"
        )
