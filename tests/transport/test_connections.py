"""Where the transport's own connections lead, and what is left of a request afterwards."""

import gc
import socket
import weakref
from contextlib import suppress

import anyio
import httpx
import httpx2
import pytest

from guardmw.testing import Call, Crash, RunAway, ScriptedModel, Sleep, Stall
from guardmw.transport import AsyncGuardTransport, GuardTransport
from tests.harness import CHAT, DONE, chat_request, chunk, sending
from tests.servers import free_port, serve, wait_until
from tests.thinning import thinned
from tests.transport.ways import WAYS, in_every_way_at_once

pytestmark = thinned

both_libraries = pytest.mark.parametrize("library", [httpx2, httpx], ids=["httpx2", "httpx"])


@pytest.fixture(scope="module")
def own_proxy():
    """A server that is its own proxy. It answers 203 if it is asked for a whole URL, as a proxy is."""

    async def app(scope, receive, send):
        status = 203 if scope["raw_path"].startswith(b"http") else 200
        await sending(chunk("stop"), DONE, status=status)(scope, receive, send)

    with serve(app, lifespan="off", http="h11") as url:
        yield url


@both_libraries
@pytest.mark.parametrize(
    ("no_proxy", "trust_env", "is_proxied"),
    [
        ("", True, True),
        ("", False, False),
        ("127.0.0.1", True, False),
        ("wiki, *", True, False),
        ("http://127.0.0.1", True, False),
        ("https://127.0.0.1", True, True),
        ("127.0.0.0/24", True, None),  # the libraries differ
    ],
)
def test_a_request_takes_the_route_of_a_plain_client(
    own_proxy, monkeypatch, library, no_proxy, trust_env, is_proxied
):
    monkeypatch.setenv("http_proxy", own_proxy)
    monkeypatch.setenv("no_proxy", no_proxy)
    options, paths = {"base_url": own_proxy, "trust_env": trust_env}, [CHAT, "/files"]

    def statuses(**transport):
        with library.Client(**options, **transport) as client:
            return [client.post(path, json=chat_request()).status_code for path in paths]

    async def async_statuses():
        async with library.AsyncClient(**options, transport=AsyncGuardTransport()) as client:
            return [(await client.post(path, json=chat_request())).status_code for path in paths]

    plain = statuses()
    assert statuses(transport=GuardTransport()) == anyio.run(async_statuses) == plain
    assert is_proxied in (None, plain == [203, 203])


def test_clients_that_share_a_wrapped_transport_keep_their_own_trust(own_proxy, monkeypatch):
    class Wrapper(httpx2.BaseTransport):
        def handle_request(self, request):
            return transport.handle_request(request)

    monkeypatch.setenv("http_proxy", own_proxy)
    monkeypatch.setenv("no_proxy", "wiki")
    with GuardTransport() as transport:
        clients = [httpx2.Client(transport=Wrapper(), trust_env=trust) for trust in (True, False, True)]
        statuses = [client.post(own_proxy + CHAT, json=chat_request()).status_code for client in clients]
    assert statuses == [203, 200, 203]


@both_libraries
def test_without_trust_env_the_certificate_variables_are_not_read(library, own_proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with library.Client(transport=GuardTransport(), trust_env=False) as client:
        assert client.post(own_proxy + CHAT, json=chat_request()).status_code == 200


@pytest.mark.parametrize("way", [way for way in WAYS if " " not in way.mode], ids=str)
def test_tcp_keep_alive_is_on(way):
    with (
        serve(ScriptedModel("Hi", Stall())) as url,
        way.connect(url) as client,
        client.stream() as (reply, _),
    ):
        opened = reply.extensions["network_stream"].get_extra_info("socket")
        assert opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


SCRIPTS = {
    "whole": ["Hi"],
    "broken": ["Hi", Call("rm", "{"), Crash()],
    "denied": [Call("shell", {}), Stall()],
    "silent": ["Hi", Stall()],
    "endless": [RunAway("on ", Sleep(0.01))],
}


@pytest.fixture(scope="module")
def url():
    with serve(ScriptedModel(lambda request: SCRIPTS[request["model"]]), log_level="critical") as url:
        yield url


def assert_all_are_freed(requests):
    def are_freed():
        gc.collect()
        return not any(request() for request in requests.values())

    with suppress(TimeoutError):
        wait_until(are_freed, timeout=5)
    assert [name for name, request in requests.items() if request()] == []


def test_a_request_is_freed_however_its_reply_ends(url):
    in_every_way_at_once(lambda way: end_replies_and_assert_them_freed(way, url))


def end_replies_and_assert_them_freed(way, url):
    def ask(name, model, finish, base=url, stream=True, timeout=10):
        body = chat_request(model=model, stream=stream)
        request = connection.client.build_request("POST", base + CHAT, json=body, timeout=timeout)
        requests[name] = weakref.ref(request)
        try:
            finish(calls.send(connection.client, request))
        except way.library.TransportError:
            failed.append(name)

    def read_all(response):
        list(calls.chunks(response))

    def close_early(response):
        next(chunks := calls.chunks(response))
        calls.close(response)
        chunks.close()

    requests, failed = {}, []
    with way.connect(url, deny_tools="shell") as connection:
        calls = connection.calls
        ask("broken", "broken", read_all)
        ask("timed out", "silent", read_all, timeout=(10, 0.2))
        ask("no head", "silent", read_all, stream=False, timeout=(10, 0.2))
        ask("refused", "whole", read_all, base=f"http://127.0.0.1:{free_port()}")
        ask("denied", "denied", read_all)
        ask("closed early", "endless", close_early)
        ask("closed unread", "silent", calls.close)
        for model in ("broken", "silent", "endless"):
            ask(f"{model} and dropped", model, lambda response: None)
        ask("whole", "whole", read_all)
        assert failed == ["broken", "timed out", "no head", "refused"]
        assert_all_are_freed(requests)


@both_libraries
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_request_is_freed(library, backend, url):
    async def give_up(client, stream):
        request = client.build_request("POST", url + CHAT, json=chat_request(model="silent", stream=stream))
        with anyio.move_on_after(0.3) as scope:
            await client.send(request)
        assert scope.cancelled_caught
        return weakref.ref(request)

    async def main():
        async with library.AsyncClient(transport=AsyncGuardTransport()) as client:
            requests = {"in the body": await give_up(client, True), "before it": await give_up(client, False)}
            await anyio.to_thread.run_sync(assert_all_are_freed, requests)

    anyio.run(main, backend=backend)
