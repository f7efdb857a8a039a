"""`guardmw serve` between clients and upstreams that speak unusual or broken HTTP."""

import json
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import zlib
from contextlib import contextmanager

import httpx2
import pytest

from tests.harness import ChatView, chunk, piece
from tests.servers import serve
from tests.sidecar.running import ASK, CHAT, echo, log_records, send_raw, sidecar_process, wait_for_workers

OFFER = b"host: a\r\nconnection: Upgrade, HTTP2-Settings%b\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def talk(server, *parts):
    """Send the parts one by one, and read until the sidecar closes the connection."""
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 10) as connection:
        for part in parts:
            connection.sendall(part)
            time.sleep(0.01)
        return b"".join(iter(lambda: connection.recv(65536), b""))


@contextmanager
def new_records(server):
    """A list that gets the warnings and errors which the sidecar logs meanwhile."""
    before, records = len(log_records(server)), []
    yield records
    httpx2.get(server.url + "/guardmw/health", timeout=10)  # by now the request before has been logged
    records += [record for record in log_records(server)[before:] if record["level"] != "info"]


class TestOffersToUpgrade:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with serve(echo, lifespan="off") as upstream, sidecar_process(upstream) as server:
            wait_for_workers(server, 1)
            yield server

    @pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
    @pytest.mark.parametrize("framing", [[], ["-H", "transfer-encoding: chunked"]], ids=["length", "chunked"])
    @pytest.mark.parametrize("size", [5, 3_000_000])
    @pytest.mark.parametrize("path", [CHAT, "/files"])
    def test_curl_http2_gets_its_body_through(self, server, path, size, framing):
        body = json.dumps({**ASK, "user": "u" * size}).encode()
        command = ["curl", "-q", "-sS", "--http2", "--noproxy", "*", "-m", "20", "--data-binary", "@-"]
        done = subprocess.run([*command, *framing, server.url + path], input=body, capture_output=True)
        assert done.stderr == b""
        seen = json.loads(done.stdout)
        assert (seen["size"], seen["checksum"]) == (len(body), zlib.crc32(body))
        assert not {"upgrade", "http2-settings"} & set(dict(seen["headers"]))

    @pytest.mark.parametrize("step", [7, 999])
    def test_each_request_of_a_connection_is_answered_once(self, server, step):
        first = b"POST /a?b=1 HTTP/1.1\r\n%bcontent-length: 3\r\n\r\nabc" % (OFFER % b"")
        last = b"PUT /c HTTP/1.1\r\n%bcontent-length: 5\r\n\r\nGET /" % (OFFER % b"\r\nconnection: close")
        data = first + last
        with new_records(server) as records:
            answers = talk(server, *(data[at : at + step] for at in range(0, len(data), step)))
        _, one, two = answers.split(b"HTTP/1.1 ")
        assert b'"target":"/a?b=1"' in one and b'"size":3' in one
        assert b'"method":"PUT"' in two and b'"size":5' in two
        assert records == []

    def test_a_websocket_gets_a_426(self, server):
        headers = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-key": "a" * 22 + "=="}
        with new_records(server) as records:
            response, body = send_raw(server.url, "GET", "/v1/responses", headers.items())
        assert (response.status, json.loads(body)["error"]["code"]) == (426, "websocket_not_supported")
        assert records == []

    def test_what_is_not_http_gets_a_400(self, server):
        assert talk(server, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")


class TestOddUpstreams:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        """Its upstream writes the parts of `server.script`, with pauses between them, and closes."""

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                head = list(iter(lambda: self.rfile.readline().strip().lower(), b""))
                self.rfile.read(sum(int(line[15:]) for line in head if line.startswith(b"content-length:")))
                for at, part in enumerate(server.script):
                    time.sleep(0.2 if at else 0)
                    self.wfile.write(part)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as upstream:
            threading.Thread(target=upstream.serve_forever, args=[0.01], daemon=True).start()
            with sidecar_process(f"http://127.0.0.1:{upstream.server_address[1]}") as server:
                wait_for_workers(server, 1)
                yield server
            upstream.shutdown()

    @staticmethod
    def read(server, path):
        """The body, and whether it came to its end."""
        body = b""
        try:
            with httpx2.stream("POST", server.url + path, json={**ASK, "stream": True}, timeout=10) as reply:
                for data in reply.iter_bytes():
                    body += data
        except httpx2.RemoteProtocolError:
            return body, False
        return body, True

    @pytest.mark.parametrize("rest", [b"", b"4", b"zz\r\n", b"1\r\n\n???"], ids=repr)
    @pytest.mark.parametrize("path", [CHAT, "/files"])
    def test_a_body_that_breaks_off_breaks_the_clients_after_all_that_came(self, server, path, rest):
        text, call = chunk(role="assistant", content="Hi"), piece('{"a": 1}', "ls", id="a")
        server.script = [STREAM_HEAD + chunked(text), chunked(call) + rest]
        with new_records(server) as records:
            body, is_whole = self.read(server, path)
        view = ChatView(body)
        assert (view.content, view.calls, view.finish) == ("Hi", [("ls", {"a": 1})], None)
        assert not is_whole and not view.error
        events = [record["event"] for record in records if record["event"] != "guardmw.unguarded"]
        assert events == ["guardmw.upstream_broke_off"]

    def test_a_body_that_breaks_off_in_a_call_breaks_the_clients_without_that_call(self, server):
        text, call = chunk(role="assistant", content="Hi"), piece('{"path": "/srv', "rm", id="a")
        server.script = [STREAM_HEAD + chunked(text), chunked(call)]
        with new_records(server) as records:
            assert self.read(server, CHAT) == (text, False)
        assert [record["event"] for record in records] == ["guardmw.upstream_broke_off", "guardmw.trip"]
        assert "Traceback" not in server.output()

    def test_a_body_that_breaks_off_at_once_loses_no_bytes(self, server):
        server.script = [b"HTTP/1.1 200 OK\r\ncontent-length: 999999\r\n\r\n" + b"a" * 300_000]
        body, is_whole = self.read(server, "/files")
        assert (len(body), is_whole) == (300_000, False)

    @pytest.mark.parametrize("status", [204, 304])
    def test_a_length_without_a_body(self, server, status):
        server.script = [
            b'HTTP/1.1 %d X\r\nconnection: close\r\ncontent-length: 7\r\netag: "e"\r\n\r\n' % status
        ]
        with new_records(server) as records:
            response = httpx2.get(server.url, timeout=10)
        assert (response.status_code, response.headers["etag"], records) == (status, '"e"', [])

    @pytest.mark.parametrize(
        "answer",
        [
            b"",
            b"SSH-2.0\r\n\r\n",
            STREAM_HEAD[:30],
            b"HTTP/1.1 999 Odd\r\ncontent-length: 0\r\n\r\n",
            b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
            b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nx-a: \x01\r\n\r\n",
            b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nx a: 1\r\n\r\n",
        ],
        ids=repr,
    )
    def test_a_head_that_cannot_be_forwarded_is_a_502(self, server, answer):
        server.script = [answer]
        with new_records(server) as records:
            response = httpx2.post(server.url + CHAT, json=ASK, timeout=10)
        assert response.status_code == 502
        assert [record["event"] for record in records] == ["guardmw.upstream_unreachable"]
