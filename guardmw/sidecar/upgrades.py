"""Declines a request's offer of another protocol, such as the `Upgrade: h2c` of `curl --http2`."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningProtocol(HttpToolsProtocol):
    """httptools takes such a request's body for the new protocol, so the request is parsed again, plain."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as stop:
                data = self._start_again() + data[stop.args[0] :] if self._has_offer() else b""
            except httptools.HttpParserError:
                self.logger.warning(message := "Invalid HTTP request received.")
                self.send_400_response(message)
                return

    def on_headers_complete(self) -> None:
        if not self._has_offer():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._has_offer():
            super().on_message_complete()

    def _has_offer(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _start_again(self) -> bytes:
        """Return the request's head without its offer, for a new parser."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)  # after `Connection: close` the old one reads no more
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
        return b"\r\n".join([*lines, b"", b""])
