"""Every cap and timeout under real uvicorn, with the real SDK, for each way of producing a stream."""

import json
import socket
import time
from collections.abc import AsyncIterable
from contextlib import contextmanager
from itertools import count
from threading import Event

import anyio
import openai
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse as FastAPIEvents
from sse_starlette import EventSourceResponse

from examples import gateway
from guardmw import GuardMiddleware
from guardmw.testing import Arguments, Call, RunAway, ScriptedModel, Sleep, Stall
from tests.harness import CHAT, chat_request, hermes, piece
from tests.servers import serve, wait_until
from tests.thinning import thinned

PACE = 0.005
OPENING = hermes("rm", {"path": "/srv/app"})[:-15]
ENDLESS = [OPENING, RunAway("/cache")]

# For each reason: the settings, the script, and the most events that the trip itself can need.
TRIPS = {
    "tool_call_bytes": ({"max_tool_call_bytes": 100}, ENDLESS, 35),
    "depth": ({"max_depth": 20}, [Call("rm", '{"a":'), RunAway(Arguments("["))], 25),
    "whitespace": ({"max_whitespace_run": 20}, [Call("rm", "{"), RunAway(Arguments(" "))], 25),
    "held_bytes": ({"max_held_bytes": 500}, ENDLESS, 100),
    "event_bytes": ({"max_event_bytes": 500}, [OPENING, Sleep(0), Call("x" * 500), Stall()], 20),
    "tool_calls": ({"max_tool_calls": 3, "release": "reply"}, [RunAway(Call("ls", {}))], 12),
    "first_token_timeout": ({"first_token_timeout": 0.3}, [Stall()], 1),
    "idle_timeout": ({"idle_timeout": 0.3}, [OPENING, Stall()], 20),
    "total_timeout": ({"total_timeout": 0.3}, ENDLESS, 0.3 / PACE),
    "parse_timeout": ({"parse_timeout": "0.001ms", "offload": "thread"}, ENDLESS, 2),
    "parse_budget": ({"parse_budget": "0.2ms"}, [Call("rm", '{"a": "'), RunAway(Arguments("abcd"))], 200),
}
A_FEW = 15


def responding(respond):
    @contextmanager
    def producer(model, monkeypatch):
        app = FastAPI()

        @app.post(CHAT)
        async def chat(request: Request):
            return respond(model.events(await request.json()))

        yield app

    return producer


@contextmanager
def proxying(model, monkeypatch):
    with serve(model) as upstream:
        monkeypatch.setenv("UPSTREAM_URL", f"{upstream}/v1")
        app = FastAPI(lifespan=gateway.lifespan)  # the example's routes, with this test's settings
        app.include_router(gateway.app.router)
        yield app


@pytest.fixture(
    params=[
        pytest.param(
            responding(lambda events: StreamingResponse(events, media_type="text/event-stream")), id="plain"
        ),
        pytest.param(responding(lambda events: EventSourceResponse(events, ping=0.05)), id="sse-starlette"),
        pytest.param(proxying, id="gateway"),
    ]
)
def guarding(request, monkeypatch):
    @contextmanager
    def run(model, **settings):
        with request.param(model, monkeypatch) as app:
            app.add_middleware(GuardMiddleware, format="hermes", **settings)
            with serve(app) as url:
                yield url

    return run


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=20)


def assert_ends(url, reason):
    chunks = []
    with client_of(url) as client:
        try:
            chunks += client.chat.completions.create(**chat_request())
        except openai.APIError as error:
            assert error.code == reason == "tool_calls"
        else:
            assert (chunks[-1].choices[0].finish_reason, chunks[-1].guardmw["reason"]) == ("length", reason)
    assert not any(chunk.choices[0].delta.tool_calls or chunk.choices[0].delta.content for chunk in chunks)


@pytest.mark.parametrize("reason", TRIPS)
@thinned
def test_a_trip_ends_the_stream_and_stops_the_model(guarding, reason, records, caplog):
    settings, script, events = TRIPS[reason]
    model = ScriptedModel(*script, pace=PACE)
    with guarding(model, ending="finish", **settings) as url:
        assert_ends(url, reason)
        assert model.replies[0].wait().stopped
    assert model.replies[0].pulled <= events + A_FEW
    assert [record.reason for record in records()] == [reason]
    assert "Exception in ASGI" not in caplog.text


def test_a_healthy_call_arrives_after_keep_alives(guarding):
    model = ScriptedModel("Sure. ", OPENING, Sleep(0.3), '"}}</tool_call>')
    request = {key: value for key, value in chat_request().items() if key != "stream"}
    with guarding(model, heartbeat=0.02) as url, client_of(url) as client:  # noqa: SIM117
        with client.chat.completions.stream(**request) as stream:
            choice = stream.get_final_completion().choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Sure. ", "tool_calls")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"path": "/srv/app"}']


def test_a_client_that_leaves_while_a_call_is_held_stops_the_model(guarding, records):
    model = ScriptedModel(*ENDLESS, pace=PACE)
    with guarding(model) as url, client_of(url) as client:
        with client.chat.completions.create(**chat_request()):
            wait_until(lambda: model.replies and model.replies[0].pulled > 30)
        pulled = model.replies[0].pulled
        assert model.replies[0].wait().stopped
    assert model.replies[0].pulled <= pulled + A_FEW and records() == []


def test_a_client_that_stops_reading_stops_the_model(guarding, records):
    model = ScriptedModel(RunAway("".join(map(str, range(9999)))), token_size=10**5)
    body = json.dumps(chat_request()).encode()
    with guarding(model, send_timeout=0.3) as url, socket.socket() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 512)  # keeps the kernel's buffers small
        connection.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        connection.sendall(
            b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
        )
        assert wait_until(lambda: model.replies)[0].wait(20).stopped
    assert [record.reason for record in records()] == ["send_timeout"]


def test_a_large_request_is_refused(guarding):
    model = ScriptedModel("Hi")
    with guarding(model, max_request_bytes=100) as url, client_of(url) as client:  # noqa: SIM117
        with pytest.raises(openai.APIStatusError) as raised:
            client.chat.completions.create(**chat_request())
    assert (raised.value.status_code, raised.value.code, model.replies) == (413, "request_bytes", [])


@pytest.mark.parametrize("reason", ["tool_call_bytes", "idle_timeout"])
def test_by_default_a_stand_in_or_an_error_stops_the_model_too(guarding, reason):
    settings, script, events = TRIPS[reason]
    model = ScriptedModel(*script, pace=PACE)
    with guarding(model, **settings) as url, client_of(url) as client:
        stream = client.chat.completions.create(**chat_request())
        if reason == "idle_timeout":
            with pytest.raises(openai.APIError, match=reason):
                list(stream)
        else:
            (call,) = (call for chunk in stream for call in chunk.choices[0].delta.tool_calls or ())
            assert call.function.name.startswith("guardmw_error_")
        assert model.replies[0].wait().stopped
    assert model.replies[0].pulled <= events + A_FEW


class TestProducersThatCannotAlwaysBeClosed:
    @staticmethod
    def events(pulled):
        yield piece('{"a": "', "rm")
        for number in count():
            pulled.append(number)
            yield piece("abcd")

    @staticmethod
    def check(app, pulled, caplog, reason="tool_call_bytes", **settings):
        app.add_middleware(GuardMiddleware, max_tool_call_bytes=100, ending="finish", **settings)
        with serve(app) as url:
            assert_ends(url, reason)
            time.sleep(0.2)
            seen = len(pulled)
            time.sleep(0.1)
            assert len(pulled) == seen < 25 + A_FEW
        assert "Exception in ASGI" not in caplog.text

    def test_a_sync_generator(self, caplog):
        app, pulled = FastAPI(), []
        app.post(CHAT)(lambda: StreamingResponse(self.events(pulled), media_type="text/event-stream"))
        self.check(app, pulled, caplog)

    def test_a_blocked_sync_generator_does_not_delay_the_ending(self, caplog):
        app, released = FastAPI(), Event()

        def blocked():
            yield piece("{", "rm")
            assert released.wait(30)

        app.post(CHAT)(lambda: StreamingResponse(blocked(), media_type="text/event-stream"))
        with serve(GuardMiddleware(app, idle_timeout=0.1, ending="finish")) as url:
            assert_ends(url, "idle_timeout")
            released.set()

    def test_fastapis_own_sse(self, caplog):
        app, pulled = FastAPI(), []

        @app.post(CHAT, response_class=FastAPIEvents)
        async def chat() -> AsyncIterable[dict]:
            for event in self.events(pulled):
                await anyio.sleep(PACE)
                yield json.loads(event.removeprefix(b"data: "))

        self.check(app, pulled, caplog)
