"""What is guarded and what is left alone, on asyncio and trio."""

import contextvars
import gzip
import json
import zlib

import anyio
import pytest
from starlette.requests import Request
from starlette.responses import Response

from guardmw import GuardMiddleware, Settings
from guardmw.testing import Arguments, Call, ScriptedModel, Sleep
from tests.harness import DONE, Exchange, chat_request, chunk, guarded, hermes, piece, sending, sending_json
from tests.reliability.clock import virtual_time

pytestmark = [pytest.mark.anyio, virtual_time]

HALF_CALL = piece('{"a": ', "rm")
IMPATIENT = {"first_token_timeout": 0.03, "idle_timeout": 0.03, "total_timeout": 0.05, "heartbeat": 0.01}


async def echo(scope, receive, send):
    request = Request(scope, receive)
    headers = {"x-length": request.headers.get("content-length", "")}
    await Response(await request.body(), headers=headers)(scope, receive, send)


@pytest.mark.parametrize(
    ("exchange", "settings"),
    [
        ({"path": "/events"}, {}),
        ({"path": "/v1/chat/completions/1"}, {}),
        ({"method": "GET"}, {}),
        ({"request": b"not json"}, {}),
        ({"request": b'{"messages": '}, {}),
        ({"request": b""}, {}),
        ({"request": {"text": "Hello"}, "path": "/rooms/1/messages"}, {}),
        ({}, {"enabled": False}),
        ({}, {"routes": "/v1/chat/completions=off"}),
        ({}, {"settings_for": lambda scope, model: Settings(enabled=False)}),
    ],
)
async def test_other_requests_are_neither_touched_nor_timed(exchange, settings):
    result = await guarded(
        sending(HALF_CALL[:9], 0.1, HALF_CALL[9:]), Exchange(**exchange), **IMPATIENT, **settings
    )
    assert (result.chunks, result.trips) == ([HALF_CALL[:9], HALF_CALL[9:], b""], [])


@pytest.mark.parametrize("response", [{"status": 429}, {"content_type": "application/x-ndjson"}])
async def test_other_responses_are_neither_touched_nor_timed(response):
    result = await guarded(sending(0.1, HALF_CALL, **response), **IMPATIENT)
    assert (result.body, result.trips) == (HALF_CALL, [])


async def test_a_stream_of_another_shape_passes_while_it_flows():
    chunks = [b'data: {"room": %d}\n\n' % number for number in range(20)]
    steps = [step for chunk in chunks for step in (chunk, 0.03)]
    result = await guarded(sending(*steps), first_token_timeout=0.4)
    assert (result.body, result.trips) == (b"".join(chunks), [])


@pytest.mark.parametrize("chunks", [[b"Plain", b" text"], [HALF_CALL[:-1] * 2, HALF_CALL[:-1]]])
async def test_what_is_not_sse_is_not_held_back(chunks):
    result = await guarded(sending(chunks[0], 0.1, chunks[1]), **IMPATIENT)
    assert (result.chunks, result.trips) == ([*chunks, b""], [])


async def test_a_compressed_request_is_guarded():
    def compressed(body, encoding=b"gzip"):
        return Exchange(body, request_headers=[(b"content-encoding", encoding)])

    body = gzip.compress(json.dumps(chat_request(user=" " * 9999)).encode())
    assert (await guarded(sending(HALF_CALL), compressed(body))).reasons == ["incomplete_call"]
    assert (await guarded(echo, compressed(body))).body == body
    assert (await guarded(echo, compressed(body), max_request_bytes=999)).status == 413


async def test_a_request_that_cannot_be_read_is_neither_rewritten_nor_sent_again():
    bodies = []

    async def app(scope, receive, send):
        bodies.append(await Request(scope, receive).body())
        await sending(piece("{}", "rm"), chunk("tool_calls"), DONE)(scope, receive, send)

    exchange = Exchange([b"(zs", b"td)"], request_headers=[(b"content-encoding", b"zstd")])
    result = await guarded(app, exchange, backend="vllm", format="hermes", retries=1, deny_tools="rm")
    assert (bodies, result.reasons) == ([b"(zstd)"], ["tool_denied"])


@pytest.mark.parametrize(
    "compress",
    [
        lambda body: gzip.compress(body[:20]) + gzip.compress(body[20:]),
        lambda body: gzip.compress(body[:20]) + gzip.compress(body[20:]) + bytes(8),
        lambda body: gzip.compress(body[:20]) + bytes(8) + gzip.compress(body[20:]),
        lambda body: gzip.compress(body) + gzip.compress(b"junk"),
        lambda body: gzip.compress(body) + b"junk",
        lambda body: gzip.compress(body)[:-8],
        zlib.compress,
        lambda body: zlib.compress(body, wbits=-15),
        bytes,
    ],
    ids=["members", "padded", "padded-between", "junk-member", "junk", "no-trailer", "zlib", "bare", "plain"],
)
async def test_a_request_is_guarded_however_an_app_might_inflate_it(compress):
    def exchange():
        body = compress(json.dumps(chat_request(user=" " * 9999)).encode())
        return Exchange(body, request_headers=[(b"content-encoding", b"gzip")])

    assert (await guarded(sending(HALF_CALL), exchange())).reasons == ["incomplete_call"]
    assert (await guarded(echo, exchange(), max_request_bytes=999)).status == 413


async def test_a_flood_of_empty_members_is_refused():
    exchange = Exchange(b"\3\0" * 5000, request_headers=[(b"content-encoding", b"deflate")])
    assert (await guarded(echo, exchange)).status == 413


async def test_a_gateways_preamble_does_not_switch_the_guard_off():
    result = await guarded(
        sending(b'data: {"queue": 1}\n\n', HALF_CALL, 5), idle_timeout=0.05, stop_grace=0.01
    )
    assert (result.reasons, b'"arguments"' in result.body) == (["idle_timeout"], False)


async def test_json_of_another_shape_keeps_its_bytes():
    result = await guarded(sending_json({"ok": True}), chat_request(stream=False))
    assert (result.body, result.headers["content-length"]) == (b'{"ok": true}', "12")


@pytest.mark.parametrize("path", ["/openai/deployments/x/chat/completions/", "/API/ask"])
async def test_routes_match_by_suffix(path):
    result = await guarded(sending(HALF_CALL), Exchange(path=path), routes="/api/ask=chat")
    assert result.reasons == ["incomplete_call"]


ODD = json.dumps(chat_request(user="isNaN \ud83d", temperature=float("nan")))


@pytest.mark.parametrize(
    "body", [ODD.encode(), ODD.encode("utf-8-sig"), ODD.encode("utf-16"), b" \n" + ODD.encode()]
)
async def test_a_request_that_python_can_read_is_guarded_whatever_its_label(body):
    exchange = Exchange([body[:1], body[1:]], request_headers=[(b"content-type", b"text/plain")])
    result = await guarded(ScriptedModel(hermes("rm", {})), exchange, format="hermes", deny_tools="rm")
    assert result.reasons == ["tool_denied"]


async def test_a_request_too_deep_to_read_is_refused():
    body = b'{"messages": [], "x": ' + b"[" * 10**5 + b"]" * 10**5 + b"}"
    result = await guarded(echo, Exchange(body))
    assert (result.status, result.reasons) == (400, ["depth"])


@pytest.mark.parametrize("body", [json.dumps(chat_request(user="x" * 10**5)).encode(), b"--form" * 999])
async def test_the_app_gets_the_whole_request(body):
    result = await guarded(echo, Exchange([body[at : at + 999] for at in range(0, len(body), 999)]))
    assert result.body == body


@pytest.mark.parametrize("declared", [[], [(b"content-length", b"5000")], [(b"content-length", b"5")]])
async def test_a_large_request_gets_413(declared):
    headers = [(b"content-type", b"application/json"), (b"x-request-id", b"abc"), *declared]
    result = await guarded(
        echo, Exchange([b"{" + b" " * 999] * 5, request_headers=headers), max_request_bytes=2000
    )
    assert (result.status, result.json["error"]["code"]) == (413, "request_bytes")
    assert [trip.request_id for trip in result.trips] == ["abc"]


async def test_the_request_cap_is_for_json_alone():
    result = await guarded(echo, Exchange([b"--form" * 999] * 2, request_headers=[]), max_request_bytes=2000)
    assert (result.status, len(result.body)) == (200, 11988)


async def test_requests_count_toward_held_bytes():
    result = await guarded(echo, chat_request(user="x" * 9999), max_held_bytes=5000)
    assert (result.status, result.reasons) == (413, ["held_bytes"])


async def test_an_encoded_response_passes_with_one_warning(records):
    packed = gzip.compress(HALF_CALL)
    app = GuardMiddleware(sending(packed, headers=[(b"content-encoding", b"gzip")]))
    assert [(await Exchange().run(app)).body for _ in range(2)] == [packed] * 2
    assert len(records("guardmw.unguarded")) == 1


async def test_a_stream_loses_its_content_length():
    app = sending(HALF_CALL, headers=[(b"content-length", b"%d" % len(HALF_CALL))])
    result = await guarded(app, ending="finish")
    assert "content-length" not in result.headers and result.chat.finish == "length"


async def test_promised_trailers_follow_an_ending():
    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers, "trailers": True})
        await send({"type": "http.response.body", "body": memoryview(stream)})
        await send({"type": "http.response.trailers", "headers": [(b"a", b"b")]})

    stream = chunk("stop") + DONE
    assert [message["headers"] for message in (await guarded(app)).others] == [[(b"a", b"b")]]
    stream = HALF_CALL
    assert [message["headers"] for message in (await guarded(app)).others] == [[]]


async def test_context_variables_and_the_scope_pass_through():
    variable = contextvars.ContextVar("variable")

    async def app(scope, receive, send):
        variable.set(scope["asgi"]["spec_version"])
        scope["route"] = "chat"
        await sending(DONE)(scope, receive, send)

    result = await guarded(app, Exchange(spec_version="2.4"))
    assert (variable.get(), result.scope["route"], result.scope["asgi"]["spec_version"]) == (
        "2.3",
        "chat",
        "2.4",
    )


async def test_the_largest_holder_trips():
    def script(request):
        return [Call("rm", '{"a": "' + "x" * request["size"]), Sleep(0.3), Arguments('"}')]

    app = GuardMiddleware(ScriptedModel(script, token_size=500), max_held_bytes=20_000, ending="finish")
    exchanges = [Exchange(chat_request(size=size)) for size in (4000, 14_000, 4000)]
    async with anyio.create_task_group() as tasks:
        for exchange in exchanges:
            tasks.start_soon(exchange.run, app)
    assert [exchange.chat.finish for exchange in exchanges] == ["tool_calls", "length", "tool_calls"]
    assert exchanges[1].chat.note["reason"] == "held_bytes" and app._engine.budget.total == 0
