"""The sidecar as a faithful proxy."""

import asyncio
import json
import os
import re
import zlib

import aiohttp
import anyio
import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse

from guardmw.testing import ScriptedModel, Stall
from tests.servers import free_port, serve
from tests.sidecar.running import (
    ASK,
    CHAT,
    create_app,
    echo,
    send_raw,
    sidecar,
)


@pytest.fixture(scope="module")
def echo_url():
    with sidecar(echo) as url:
        yield url


class TestForwarding:
    @pytest.mark.parametrize(
        "target",
        [
            "/",
            "/health",
            "/metrics",
            "/v1/models/org%2Fname?b=2&a=1&a=%20+%7e&flag",
            "/a/../b/./c//",
            "//127.0.0.1:1/path",
            "/@127.0.0.1:1/",
            "/%zz%0A",
        ],
    )
    def test_the_target_arrives_as_it_was_sent(self, echo_url, target):
        assert json.loads(send_raw(echo_url, "GET", target)[1])["target"] == target

    @pytest.mark.parametrize(
        ("method", "target"), [("GET", "{other}/"), ("GET", "@{host}/"), ("CONNECT", "{host}")]
    )
    def test_no_target_chooses_another_host(self, echo_url, method, target):
        visits = []

        async def other_server(scope, receive, send):
            visits.append(scope)

        with serve(other_server, lifespan="off") as other:
            response, _ = send_raw(echo_url, method, target.format(other=other, host=other[len("http://") :]))
        # httptools reduces an absolute target to its path, where h11 passes it on.
        assert response.status in (200, 400)
        assert not visits

    def test_the_upstreams_own_path_is_a_prefix(self):
        with sidecar(echo, prefix="/team%20a/") as url:
            assert httpx2.get(f"{url}/v1/models?x=1").json()["target"] == "/team%20a/v1/models?x=1"

    def test_request_headers(self, echo_url):
        kept = [["authorization", "Bearer k"], ["cookie", "a=1; b"], ["x-tag", "1"], ["x-tag", "2"]]
        dropped = [("connection", "X-Hop"), ("x-hop", "1"), ("te", "trailers"), ("proxy-authorization", "p")]
        replaced = [("accept-encoding", "br"), ("x-forwarded-for", "client.test")]
        host, *rest, via = json.loads(send_raw(echo_url, "GET", "/", kept + dropped + replaced)[1])["headers"]
        assert re.fullmatch(r"127\.0\.0\.1:\d+", host[1])
        assert rest[:-1] == [*kept, ["accept-encoding", "identity"]]
        assert via == ["via", "1.1 guardmw"]
        assert rest[-1][1].startswith("client.test, ")

    @pytest.mark.parametrize("chunked", [False, True])
    @pytest.mark.parametrize(("method", "path"), [("PUT", "/v1/files"), ("DELETE", "/x"), ("POST", CHAT)])
    def test_a_large_body_arrives_whole(self, echo_url, method, path, chunked):
        body = json.dumps({**ASK, "padding": os.urandom(1 << 20).hex()}).encode()
        content = iter([body[:5], body[5:]]) if chunked else body
        headers = {"content-type": "application/json", "expect": "100-continue"}
        seen = httpx2.request(method, echo_url + path, content=content, headers=headers).json()
        assert (seen["method"], seen["size"], seen["checksum"]) == (method, len(body), zlib.crc32(body))

    def test_head_keeps_its_length(self):
        with sidecar(PlainTextResponse("hello")) as url:
            response, body = send_raw(url, "HEAD", "/")
        assert (response.status, response.headers["content-length"], body) == (200, "5", b"")

    def test_status_and_response_headers(self):
        reply = PlainTextResponse("slow down", 429, {"retry-after": "3", "connection": "x-hop", "x-hop": "1"})
        reply.set_cookie("a", "1")
        reply.set_cookie("b", "2" * 10_000)
        with sidecar(reply) as url:
            response = httpx2.post(url + CHAT, json=ASK)
        assert (response.status_code, response.text, response.headers["retry-after"]) == (
            429,
            "slow down",
            "3",
        )
        assert [cookie[:3] for cookie in response.headers.get_list("set-cookie")] == ["a=1", "b=2"]
        assert "x-hop" not in response.headers

    def test_one_clients_cookie_never_goes_out_for_another(self):
        async def app(scope, receive, send):
            response = JSONResponse(Request(scope).cookies)
            response.set_cookie("session", "first")
            await response(scope, receive, send)

        # By name, because a jar would ignore cookies from a bare address.
        with (
            serve(app, lifespan="off") as upstream,
            serve(create_app(upstream.replace("127.0.0.1", "localhost"))) as url,
        ):
            assert [httpx2.get(url).json() for _ in range(2)] == [{}, {}]

    @pytest.mark.parametrize(
        ("location", "expected"),
        [
            ("http://{host}/base/v1/x?y", "/v1/x?y"),
            ("/base/v1/x", "/v1/x"),
            ("http://127.0.0.1:1/base/x", "http://127.0.0.1:1/base/x"),
        ],
    )
    def test_a_redirect_is_not_followed_and_leads_back_through_the_guard(self, location, expected):
        async def app(scope, receive, send):
            headers = {"location": location.format(host=Request(scope).headers["host"])}
            await Response(status_code=307, headers=headers)(scope, receive, send)

        with sidecar(app, prefix="/base") as url:
            response = httpx2.get(url)
        assert (response.status_code, response.headers["location"]) == (307, expected)

    def test_proxy_variables_are_ignored(self, monkeypatch):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        with sidecar(echo) as url:
            assert send_raw(url, "GET", "/")[0].status == 200

    def test_a_body_that_breaks_off_is_not_passed_off_as_whole(self):
        async def chunks():
            yield b"half"
            await anyio.sleep(0.05)
            raise RuntimeError("the upstream died")

        with sidecar(StreamingResponse(chunks())) as url, pytest.raises(httpx2.RemoteProtocolError):
            httpx2.get(f"{url}/v1/files/1/content")

    def test_there_is_no_ceiling_on_connections(self):
        model = ScriptedModel(Stall())

        async def open_streams(url):
            connector = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(connector=connector) as session, asyncio.timeout(30):
                streams = [session.post(url + CHAT, json={**ASK, "stream": True}) for _ in range(150)]
                for response in await asyncio.gather(*streams):
                    response.close()

        with sidecar(model) as url:
            asyncio.run(open_streams(url))
            assert [reply.wait().stopped for reply in model.replies] == [True] * 150
