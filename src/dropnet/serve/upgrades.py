"""Answers in HTTP/1.1 when a client offers another protocol, as Java's clients do by default.

httptools stops at the head of such a request, and uvicorn would then lose its body.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningParser:
    """Reads such a request a second time, without its offer."""

    def __init__(self, connection: HttpToolsProtocol) -> None:
        self._connection = connection
        self._begin()

    def __getattr__(self, name: str) -> object:
        return getattr(self._parser, name)

    def is_at_offer(self) -> bool:
        """The connection must ignore the first reading's callbacks."""
        headers = self._connection.headers
        return self._parser.should_upgrade() and any(name == b"upgrade" for name, _ in headers)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as stop:
                if not self.is_at_offer():
                    raise
                data = self._head_without_offer() + data[stop.args[0] :]
                self._begin()

    def _begin(self) -> None:
        self._parser = httptools.HttpRequestParser(self._connection)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def _head_without_offer(self) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self._connection.url, version)]
        lines += [b"%s: %s" % pair for pair in self._connection.headers if pair[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"
