"""`guardmw.instrument`: which clients it reaches, several guards at once, and what all clients share."""

import json
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import anyio
import httpx
import httpx2
import openai
import pytest

import guardmw
from guardmw import Deny, Settings, SettingsError
from guardmw.testing import Call, ScriptedModel, Stall
from guardmw.transport import GuardTransport
from tests.harness import CHAT, DONE, ChatView, chat_request, chunk, hermes, piece
from tests.servers import serve
from tests.transport.ways import Wrapping

URL = f"http://127.0.0.1{CHAT}"
SSE = {"content-type": "text/event-stream"}
both_libraries = pytest.mark.parametrize("library", [httpx2, httpx], ids=["httpx2", "httpx"])


def calls_the_model_named(request):
    name = json.loads(request.content)["model"]
    return httpx2.Response(200, headers=SSE, content=piece("{}", name, id="a") + chunk("tool_calls") + DONE)


MOCK = httpx2.MockTransport(calls_the_model_named)


def passing(client, names=("ls", "rm", "cp")):
    """Those of these tools whose calls reach the client."""
    views = [ChatView(client.post(URL, json=chat_request(model=name)).content) for name in names]
    return [name for view in views for name, _ in view.calls]


def denying(name):
    return lambda call: Deny("no") if call.name == name else None


@pytest.fixture(scope="module")
def url():
    model = ScriptedModel(Call("rm", {}))

    async def own_proxy(scope, receive, send):
        await model({**scope, "path": CHAT}, receive, send)

    with serve(own_proxy, lifespan="off", http="h11") as url:
        yield url


@both_libraries
def test_every_client_is_guarded_with_its_own_connections_until_that_is_undone(library, url):
    def is_denied(client, base=url):
        return b"tool_denied" in client.post(base + CHAT, json=chat_request()).content

    async def is_denied_async():
        async with library.AsyncClient() as client:
            return b"tool_denied" in (await client.post(url + CHAT, json=chat_request())).content

    with (
        library.Client() as earlier,
        library.Client(proxy=url) as proxied,
        library.Client(mounts={"http://": library.HTTPTransport(proxy=url)}) as mounted,
    ):
        with guardmw.instrument(deny_tools="rm"):
            assert is_denied(earlier) and is_denied(library)
            assert is_denied(proxied, "http://127.0.0.1:1") and is_denied(mounted, "http://127.0.0.1:1")
            assert anyio.run(is_denied_async) and anyio.run(is_denied_async, backend="trio")
        assert not is_denied(earlier)


def test_one_client_or_that_of_an_sdk():
    one, other, sdks = (httpx2.Client(transport=MOCK) for _ in range(3))
    handle = guardmw.instrument(one, deny_tools="rm")
    guardmw.instrument(openai.OpenAI(base_url=URL, api_key="unused", http_client=sdks), deny_tools="ls")
    assert [*map(passing, (one, other, sdks))] == [["ls", "cp"], ["ls", "rm", "cp"], ["rm", "cp"]]
    handle.uninstrument()
    assert passing(one) == passing(other)


def test_undoing_in_any_order_and_twice():
    client = httpx2.Client(transport=MOCK)
    with guardmw.instrument(deny_tools="ls") as first, guardmw.instrument(deny_tools="rm") as second:
        with guardmw.instrument(deny_tools="rm"):
            assert passing(client) == ["cp"]
        first.uninstrument()
        first.uninstrument()
        assert passing(client) == ["ls", "cp"]
        second.uninstrument()
        assert passing(client) == ["ls", "rm", "cp"]


def test_bad_input_is_named_and_guards_nothing():
    with pytest.raises(SettingsError, match="did you mean"):
        guardmw.instrument(deny_tool="rm")
    with pytest.raises(TypeError, match="not str"):
        guardmw.instrument("openai", deny_tools="rm")
    assert passing(httpx2.Client(transport=MOCK)) == ["ls", "rm", "cp"]


# Several guards


def renaming(call):
    return replace(call, name="rm") if call.name == "cp" else None


@pytest.mark.parametrize("is_hidden", [False, True], ids=["plainly", "in a wrapper"])
@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ({"deny_tools": "rm"}, {"deny_tools": "cp"}, ["ls"]),
        ({"allow_tools": "ls,rm"}, {"allow_tools": "l*,cp"}, ["ls"]),
        ({"on_call": denying("rm")}, {"on_call": denying("cp")}, ["ls"]),
        ({"deny_tools": "rm"}, {"on_call": renaming}, ["ls"]),
        ({"on_call": denying("rm")}, {"release": "stream"}, ["ls", "cp"]),
        ({"deny_tools": "rm"}, {"enabled": False}, ["ls", "cp"]),
        ({"deny_tools": "rm"}, {"routes": f"{CHAT}=off"}, ["ls", "cp"]),
        ({"deny_tools": "rm"}, {"deny_tools": "cp", "shadow": "all"}, ["ls", "cp"]),
        ({"allow_tools": "ls"}, {"settings_for": lambda *_: Settings(allow_tools="*")}, ["ls"]),
        (
            {"settings_for": lambda *_: Settings(deny_tools="rm")},
            {"settings_for": lambda *_: Settings(enabled=False)},
            ["ls", "cp"],
        ),
    ],
)
def test_no_guard_lifts_the_denial_of_another(one, other, expected, is_hidden):
    for outer, inner in ((one, other), (other, one)):
        if is_hidden and outer.get("on_call") is renaming:
            continue  # the inner guard has finished with the call by then
        transport = GuardTransport(MOCK, **inner)
        with guardmw.instrument(**outer):
            client = httpx2.Client(transport=Wrapping(transport, httpx2) if is_hidden else transport)
            assert passing(client) == expected


def test_a_request_is_guarded_once_with_the_settings_of_all(records):
    def in_text(request):
        return httpx2.Response(
            200, headers=SSE, content=chunk(content=hermes("rm", "{'a': 1}")) + chunk("stop") + DONE
        )

    calls, outer_trips, inner_trips = [], [], []
    transport = GuardTransport(
        httpx2.MockTransport(in_text), on_call=calls.append, on_trip=inner_trips.append
    )
    client = httpx2.Client(transport=transport)
    with guardmw.instrument(format="hermes", on_call=calls.append, on_trip=outer_trips.append):
        assert passing(client, ["m"]) == ["rm"] and len(calls) == len(records("guardmw.repaired")) == 1
        with guardmw.instrument(client, deny_tools="rm"):
            assert (
                passing(client, ["m"]) == [] and len(outer_trips) == len(inner_trips) == len(records()) == 1
            )


def test_an_equal_guard_in_a_wrapper_stands_aside():
    calls = []
    client = httpx2.Client(transport=Wrapping(GuardTransport(MOCK, on_call=calls.append), httpx2))
    with guardmw.instrument(on_call=calls.append):
        assert passing(client, ["ls"]) == [call.name for call in calls] == ["ls"]


# Other traffic


@pytest.mark.parametrize("piece", [b"\0", b"x"], ids=["zeros", "text"])
@pytest.mark.parametrize("path", ["/channels/1/messages", "/files"])
def test_an_upload_arrives_whole_and_is_not_kept(path, piece):
    class Counting(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
        def handle_request(self, request):
            return httpx2.Response(200, json=sum(map(len, request.stream)))

        async def handle_async_request(self, request):
            return httpx2.Response(200, json=sum([len(data) async for data in request.stream]))

    async def pieces():
        for _ in range(50):
            yield piece * 2**18

    async def upload():
        return await httpx2.AsyncClient(transport=Counting()).post(
            f"http://127.0.0.1{path}", content=pieces()
        )

    with guardmw.instrument(), ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        content = (piece * 2**18 for _ in range(50))
        replies = [
            httpx2.Client(transport=Counting()).post(f"http://127.0.0.1{path}", content=content),
            anyio.run(upload),
        ]
        assert [reply.json() for reply in replies] == [50 * 2**18] * 2
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**18


def test_a_request_that_is_sent_in_pieces_is_guarded(url):
    body = json.dumps(chat_request()).encode()
    with guardmw.instrument(deny_tools="rm"):
        assert b"tool_denied" in httpx2.post(url + CHAT, content=iter([body[:9], b"", body[9:]])).content


def test_other_traffic_keeps_its_request_and_its_body():
    def answer(request):
        requests.append(request)
        return response

    requests, response = (
        [],
        httpx2.Response(200, headers={"content-type": "image/png"}, stream=httpx2.ByteStream(b"x")),
    )
    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    with guardmw.instrument():
        assert client.send(request := client.build_request("POST", "http://127.0.0.1/a")) is response
    assert requests[0] is request


def test_a_body_that_an_inner_transport_has_read_is_guarded(url):
    class Logging(httpx2.HTTPTransport):
        def handle_request(self, request):
            (response := super().handle_request(request)).read()
            return response

    with httpx2.Client(transport=Logging()) as client, guardmw.instrument(client, deny_tools="rm"):
        assert b"tool_denied" in client.post(url + CHAT, json=chat_request()).content


# What all clients share


def post_async(url, backend, **settings):
    async def post():
        async with httpx2.AsyncClient() as client:
            guardmw.instrument(client, **settings)
            return await client.post(url + CHAT, json=chat_request())

    return anyio.run(post, backend=backend)


def post_sync(url, **settings):
    with httpx2.Client() as client, guardmw.instrument(client, **settings):
        return client.post(url + CHAT, json=chat_request())


POSTS = [post_sync, partial(post_async, backend="asyncio"), partial(post_async, backend="trio")]


def test_threads_and_event_loops_share_one_memory_budget():
    model = ScriptedModel(Call("rm", '{"a": "' + " ".join(map(str, range(12_000)))), Stall(), token_size=4000)
    with serve(model) as url, ThreadPoolExecutor() as threads:
        alone = post_sync(url, max_held_bytes="100KiB", idle_timeout=0.3)
        replies = threads.map(lambda post: post(url, max_held_bytes="100KiB", idle_timeout=2), POSTS)
        reasons = sorted(ChatView(reply.content).note["reason"] for reply in [alone, *replies])
    assert reasons == ["held_bytes", "held_bytes", "idle_timeout", "idle_timeout"]


def test_threads_and_event_loops_share_one_set_of_workers(url):
    def on_call(call):
        with_others.append(not running.acquire(blocking=False))
        time.sleep(0.15)
        running.release()

    running, with_others = threading.Lock(), []
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda post: post(url, on_call=on_call, max_workers=1), POSTS))
    assert with_others == [False] * 3 and all(ChatView(reply.content).calls for reply in replies)


def test_a_sync_client_reads_and_parses_in_its_own_thread(url, records):
    def trace(event, facts):
        threads[event] = threading.get_ident()

    threads = {}
    with guardmw.instrument(deny_tools="rm", shadow="tool_denied"), httpx2.Client() as client:
        client.post(url + CHAT, json=chat_request(), extensions={"trace": trace})
    assert threads["http11.receive_response_body.complete"] == records()[0].thread == threading.get_ident()


def test_a_hook_may_ask_a_model_itself(url):
    def on_call(call):
        return Deny("no") if passing(httpx2.Client(transport=MOCK), ["ls"]) and call.name == "rm" else None

    with guardmw.instrument(on_call=lambda call: None if call.name == "ls" else on_call(call)):
        assert ChatView(httpx2.post(url + CHAT, json=chat_request()).content).error["code"] == "tool_denied"
