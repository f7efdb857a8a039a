"""Upstream connections are reused, and no request is sent twice."""

import socketserver
import threading
import time
from contextlib import contextmanager

import httpx2
import pytest
from starlette.responses import Response

from guardmw.testing import ScriptedModel
from tests.harness import DONE, chunk
from tests.servers import serve
from tests.sidecar.running import ASK, CHAT, create_app, sidecar

STREAM = chunk(content="Hi") + chunk("stop") + DONE
STREAMED = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    b"%x\r\n%b\r\n0\r\n\r\n" % (len(STREAM), STREAM)
)


@contextmanager
def sidecar_before(converse):
    """`converse(read_request, write)` serves one connection. Yields a client and the requests so far."""
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            converse(self.read_request, self.wfile.write)

        def read_request(self):
            lines = []
            while line := self.rfile.readline().strip().lower():
                lines.append(line)
            lengths = [int(line.split()[1]) for line in lines if line.startswith(b"content-length")]
            self.rfile.read(sum(lengths))
            requests.extend(lines[:1])
            return bool(lines)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as upstream:
        threading.Thread(target=upstream.serve_forever, args=[0.01], daemon=True).start()
        try:
            app = create_app(f"http://127.0.0.1:{upstream.server_address[1]}")
            with serve(app) as url, httpx2.Client(base_url=url) as client:
                yield client, requests
        finally:
            upstream.shutdown()


@pytest.mark.parametrize("stream", [True, False])
def test_requests_share_a_connection(stream, monkeypatch):
    monkeypatch.setattr("guardmw.sidecar.connections._IDLE_SECONDS", 60)
    ports, model = set(), ScriptedModel("Hello")

    async def app(scope, receive, send):
        ports.add(scope["client"][1])
        await model(scope, receive, send)

    with sidecar(app) as url, httpx2.Client(base_url=url) as client:
        statuses = [client.post(CHAT, json={**ASK, "stream": stream}).status_code for _ in range(10)]
    assert statuses == [200] * 10
    assert len(ports) == 1


def test_a_server_that_closes_just_after_each_stream_loses_no_request(monkeypatch):
    """As llama.cpp does."""
    monkeypatch.setattr("guardmw.sidecar.connections._TRIAL_SECONDS", 0.5)  # for a busy machine

    def converse(read_request, write):
        read_request()
        write(STREAMED)
        time.sleep(0.02)

    with sidecar_before(converse) as (client, requests):
        bodies = [client.post(CHAT, json={**ASK, "stream": True}).content for _ in range(4)]
    assert bodies == [STREAM] * 4
    assert len(requests) == 4


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
def test_a_request_whose_connection_dies_is_not_sent_again(method, monkeypatch):
    monkeypatch.setattr("guardmw.sidecar.connections._IDLE_SECONDS", 60)

    def converse(read_request, write):
        read_request()
        write(STREAMED)
        read_request()

    with sidecar_before(converse) as (client, requests):
        responses = [client.request(method, CHAT, json={**ASK, "stream": True}) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 502, 200]
    assert len(requests) == 3


def test_no_connection_is_reused_after_a_servers_failure():
    ports = []

    async def app(scope, receive, send):
        ports.append(scope["client"][1])
        await Response(status_code=int(scope["path"][1:]))(scope, receive, send)

    with sidecar(app) as url, httpx2.Client(base_url=url) as client:
        statuses = [client.get(f"/{status}").status_code for status in (200, 200, 500, 200)]
    assert statuses == [200, 200, 500, 200]
    assert ports[3] != ports[2]
