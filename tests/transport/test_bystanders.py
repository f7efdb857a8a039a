"""What a program does besides asking a model goes on as it did before `instrument()`."""

import gc
import io
import json
import sys
import threading
import tracemalloc
import warnings
from contextlib import ExitStack

import anyio
import httpx
import httpx2
import pytest

import guardmw
from guardmw.testing import RunAway, ScriptedModel, Sleep
from tests.harness import CHAT, DONE, ChatView, chat_request, chunk, piece
from tests.servers import serve

HOST = "http://127.0.0.1"
JSON = {"content-type": "application/json"}
CALL = piece("{}", "rm", id="a") + chunk("tool_calls") + DONE


class Measuring(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Reads each body `times` times, as a transport that tries again does, and answers with the sizes."""

    def __init__(self, times=1):
        self.times = range(times)

    def handle_request(self, request):
        return httpx2.Response(200, json=[sum(map(len, request.stream)) for _ in self.times])

    async def handle_async_request(self, request):
        sizes = [sum([len(data) async for data in request.stream]) for _ in self.times]
        return httpx2.Response(200, json=sizes)


def calling(request):
    return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=CALL)


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO, lambda data: iter([data[:1], data[1:]])])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/channels/1/messages", {"text": "x" * 2**21}),
        ("/import/messages", {"messages": [{"model": "T"}] * 99}),
        ("/api/chat", {"model": 7, "messages": [], "text": "x" * 999}),
        ("/surveys/1/responses", {"answers": [1] * 600_000}),
        ("/courses/1/completions", {"prompt": None, "users": [1] * 999}),
    ],
)
def test_the_limits_are_for_a_models_requests_alone(path, body, wrap, records):
    data, model = json.dumps(body).encode(), json.dumps(chat_request(prompt="x" * 2**21, input="a")).encode()
    client = httpx2.Client(transport=Measuring(), base_url=HOST, headers=JSON)
    with guardmw.instrument(max_request_bytes=500):
        assert client.post(path, content=wrap(data)).json() == [len(data)] and not records()
        assert client.post(path, content=wrap(model)).status_code == 413


def test_another_apis_json_is_not_copied():
    data, client = b'{"text": "%b"}' % (b"x" * 2**24), httpx2.Client(transport=Measuring())
    with guardmw.instrument(), ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for content in data, io.BytesIO(data):
            assert client.post(f"{HOST}/messages", content=content).json() == [len(data)]
        assert tracemalloc.get_traced_memory()[1] < 2**22


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_request_is_guarded_though_it_is_no_strict_json(encoding, wrap):
    data = f"\n {json.dumps(chat_request(temperature=float('nan')))}".encode(encoding)
    client = httpx2.Client(transport=httpx2.MockTransport(calling))
    with guardmw.instrument(deny_tools="rm"):
        assert ChatView(client.post(HOST + CHAT, content=wrap(data)).content).error["code"] == "tool_denied"


def test_a_transport_may_send_an_upload_twice():
    async def post():
        return await httpx2.AsyncClient(transport=Measuring(2)).post(url, files=files)

    url, files = f"{HOST}/v3/example.org/messages", {"attachment": b"x" * 1000}
    with guardmw.instrument():
        for reply in httpx2.Client(transport=Measuring(2)).post(url, files=files), anyio.run(post):
            assert reply.json() == [int(reply.request.headers["content-length"])] * 2


def test_an_async_callback_may_post_to_a_chat_room_with_a_sync_client():
    async def on_trip(trip):
        sizes.extend(httpx2.Client(transport=Measuring()).post(f"{HOST}/1/messages", content=b"{}").json())

    sizes = []
    with guardmw.instrument(deny_tools="rm", on_trip=on_trip):
        httpx2.Client(transport=httpx2.MockTransport(calling)).post(HOST + CHAT, json=chat_request())
    assert sizes == [2]


def test_another_apis_stream_is_closed_when_its_reader_stops():
    class Events(httpx2.AsyncByteStream):
        async def __aiter__(self):
            while True:
                yield b"data: 1\n\n"

    async def read_one():
        response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=Events())
        client = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: response))
        async with client.stream("POST", f"{HOST}/mcp", json={}) as reply:
            await anext(chunks := reply.aiter_raw())
            await chunks.aclose()
        gc.collect()

    with guardmw.instrument(), warnings.catch_warnings(record=True, action="always") as caught:
        anyio.run(read_one, backend="trio")
    assert not [warning for warning in caught if "Events" in str(warning.message)]


@pytest.mark.parametrize("where", ["transport", "body", "settings_for"])
@pytest.mark.parametrize("backend", [None, "asyncio", "trio"])
def test_an_exception_that_is_no_error_reaches_the_caller(where, backend):
    class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
        def __iter__(self):
            yield sys.exit(3)

        async def __aiter__(self):
            yield sys.exit(3)

    def answer(request):
        return sys.exit(3) if where == "transport" else httpx2.Response(200, stream=Body())

    async def post():
        with pytest.raises(SystemExit):
            await httpx2.AsyncClient(transport=mock).post(HOST + CHAT, json=chat_request())

    mock, settings_for = httpx2.MockTransport(answer), lambda *_: sys.exit(3) if where != "body" else None
    with guardmw.instrument(total_timeout=3, settings_for=None if where == "transport" else settings_for):
        if backend:
            anyio.run(post, backend=backend)
        else:
            with pytest.raises(SystemExit):
                httpx2.Client(transport=mock).post(HOST + CHAT, json=chat_request())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_reader_that_drops_its_iterator_stops_the_model(no_collector):
    model = ScriptedModel(RunAway("on ", Sleep(0.01)))
    with serve(model) as url, httpx.Client() as client, guardmw.instrument(client, shadow="repetition"):
        response = client.send(client.build_request("POST", url + CHAT, json=chat_request()), stream=True)
        next(response.iter_raw())
        assert model.replies[0].wait().stopped


@pytest.mark.parametrize("retries", [0, 1])
def test_a_large_request_is_freed_without_the_garbage_collector(no_collector, retries):
    async def post():
        await httpx2.AsyncClient(transport=mock).post(HOST + CHAT, json=body)

    mock = httpx2.MockTransport(calling)
    body = chat_request(messages=[{"role": "user", "content": "x" * 2**22}])
    with guardmw.instrument(retries=retries), ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(3):
            httpx2.Client(transport=mock).post(HOST + CHAT, json=body)
            anyio.run(post)
        assert tracemalloc.get_traced_memory()[0] < 3 * 2**22  # an idle worker may still have the last


@pytest.mark.parametrize("thread", ["guardmw transport", "guardmw upstream"])
def test_a_thread_that_cannot_start_fails_one_request_alone(monkeypatch, thread):
    def start_unless_named(self):
        if self.name == thread:
            raise RuntimeError("can't start new thread")
        start(self)

    start, client = threading.Thread.start, httpx2.Client(transport=httpx2.MockTransport(calling))
    monkeypatch.setattr("guardmw.transport._loop._loops", {})
    with guardmw.instrument():
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
            patch.setattr(threading.Thread, "start", start_unless_named)
            client.post(HOST + CHAT, json=chat_request())
        assert client.post(HOST + CHAT, json=chat_request()).content.endswith(DONE)
