"""The transport against a real server, in each library, sync and async."""

import asyncio
import contextvars
import gc
import gzip
import json
import os
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import anyio
import httpx
import httpx2
import pytest
from starlette.responses import Response

from guardmw import Deny, Settings, SettingsError
from guardmw.testing import Arguments, Call, Crash, Drop, RunAway, ScriptedModel, Sleep, Stall
from guardmw.transport import AsyncGuardTransport, GuardTransport
from tests.asgi.custom_parsers import Commands
from tests.harness import (
    CHAT,
    DONE,
    ChatView,
    chat_request,
    chunk,
    hermes,
    piece,
    sending,
    sending_json,
    tool,
)
from tests.recovering import attempts
from tests.reliability.streams import PATHS, request_in
from tests.servers import ROOT, free_port, serve, wait_until
from tests.thinning import thinned
from tests.transport.ways import WAYS, in_every_way_at_once

pytestmark = thinned

PROSE = [chunk(role="assistant"), chunk(content="Hi"), chunk("stop"), DONE]
WHOLE = chat_request(stream=False)


@pytest.fixture(params=WAYS, ids=str)
def way(request):
    return request.param


@contextmanager
def connecting(way):
    """Yield a function that serves an app until the block ends, and gives a guarded client of the app."""

    def connect(app, **options):
        url = stack.enter_context(serve(app, lifespan="off", log_level="critical"))
        return stack.enter_context(way.connect(url, **options))

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def connect(way):
    with connecting(way) as connect:
        yield connect


def at_once(test):
    """Make one test of all the ways, for a `test(connect, way)` that waits for a real timer."""

    def check(way):
        with connecting(way) as connect:
            test(connect, way)

    return lambda: in_every_way_at_once(check)


def compressing(app):
    async def compressed(scope, receive, send):
        deflater = zlib.compressobj(wbits=31)

        async def compress(message):
            if message["type"] == "http.response.start":
                headers = [pair for pair in message["headers"] if pair[0] != b"content-length"]
                return await send({**message, "headers": [*headers, (b"content-encoding", b"gzip")]})
            mode = zlib.Z_SYNC_FLUSH if message.get("more_body") else zlib.Z_FINISH
            await send(
                {**message, "body": deflater.compress(message.get("body", b"")) + deflater.flush(mode)}
            )

        await app(scope, receive, compress)

    return compressed


def test_a_healthy_reply_and_its_request_are_unchanged(connect):
    model = ScriptedModel("Hello there.")
    response, body = connect(model, format="hermes").post(headers={"X-Team": "tides"}, params={"a": "1"})
    [asked] = model.replies
    assert (asked.request, asked.headers["x-team"]) == (chat_request(), "tides")
    assert (response.status_code, response.reason_phrase, response.http_version) == (200, "OK", "HTTP/1.1")
    assert response.headers["cache-control"] == "no-cache"

    async def unguarded():
        return b"".join([event async for event in model.events(chat_request())])

    assert body == anyio.run(unguarded)


def test_text_arrives_before_the_reply_ends_and_leaving_stops_the_upstream(connect, records):
    model = ScriptedModel("Hi", Stall())
    with connect(model).stream() as (_, chunks):
        assert any(b'"Hi"' in data for data in chunks)
    assert model.replies[0].wait().stopped and not records()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("wrap", [lambda app: app, compressing], ids=["plain", "gzip"])
def test_a_raw_call_is_parsed_and_repaired(connect, records, stream, wrap):
    client = connect(wrap(ScriptedModel(hermes("rm", "{'a': 1,}"))), format="hermes", repair="on")
    response, body = client.post(chat_request(stream=stream))
    assert (ChatView(body) if stream else ChatView.of(json.loads(body))).calls == [("rm", {"a": 1})]
    assert "content-encoding" not in response.headers and len(records("guardmw.repaired")) == 1


@pytest.mark.parametrize(
    ("steps", "settings", "reason"),
    [
        (
            [Call("rm", '{"a": "'), RunAway(Arguments("on "))],
            {"max_tool_call_bytes": 99, "ending": "finish"},
            "tool_call_bytes",
        ),
        (["Hi", Call("rm", '{"a": "'), Stall()], {"idle_timeout": 0.1}, "idle_timeout"),
        ([Call("rm", {}), Stall()], {"deny_tools": "rm"}, "tool_denied"),
    ],
)
def test_a_trip_ends_the_reply_and_closes_the_upstream(connect, records, steps, settings, reason):
    model, trips = ScriptedModel(*steps), []
    view = ChatView(connect(model, on_trip=trips.append, **settings).post()[1])
    assert (view.entries, view.note["reason"]) == ([], reason)
    assert [trip.reason for trip in trips] == [record.reason for record in records()] == [reason]
    assert model.replies[0].wait().stopped


@at_once
def test_a_trip_before_the_head_is_an_http_error_and_closes_the_upstream(connect, way):
    model = ScriptedModel(Stall())
    response, body = connect(model, total_timeout=0.8, ending="finish").post(WHOLE)
    assert (response.status_code, json.loads(body)["guardmw"]["reason"]) == (504, "total_timeout")
    assert response.headers["x-should-retry"] == "false" and model.replies[0].wait().stopped


@at_once
def test_a_connection_is_used_again_and_can_still_be_closed(connect, way):
    model, ports = attempts(["Hi"], ["Hi", Stall()]), []

    async def app(scope, receive, send):
        ports.append(scope["client"][1])
        await model(scope, receive, send)

    client = connect(app, idle_timeout=0.6, ending="finish")
    assert [ChatView(client.post()[1]).finish for _ in range(2)] == ["stop", "length"]
    assert ports[0] == ports[1] and model.replies[1].wait().stopped


def test_a_call_that_the_upstream_cuts_is_withheld(connect):
    view = ChatView(connect(ScriptedModel(Call("rm", '{"path": "/srv'), Drop())).post()[1])
    assert (view.entries, view.note["reason"]) == ([], "incomplete_call")


def test_geminis_error_comes_again_as_bare_json(connect):
    model = ScriptedModel("Hi", Call("rm", {}), Stall())
    with connect(model, deny_tools="rm").stream(request_in("gemini"), PATHS["gemini"]) as (_, chunks):
        *_, framed, bare = chunks
    assert framed.endswith(b"data: %b\n" % bare) and json.loads(bare)["error"]["code"] == 400
    assert model.replies[0].wait().stopped


def test_the_model_is_asked_again(connect):
    model = attempts(["On it. ", Call("rm", {}), Stall()], ["On it. ", Call("ls", {})])
    view = ChatView(connect(model, deny_tools="rm", retries=1).post()[1])
    assert (view.content, view.calls) == ("On it. ", [("ls", {})])
    assert model.replies[0].wait().stopped and model.replies[1].headers["x-guardmw-attempt"] == "2"
    assert "was refused" in model.replies[1].request["messages"][-1]["content"]


@pytest.mark.parametrize("loss", [Crash(), Stall()], ids=["broken", "silent"])
def test_a_lost_upstream_is_asked_again(connect, records, loss):
    model = attempts(["On it. ", Call("rm", "{"), loss], ["On it. ", Call("ls", {})])
    view = ChatView(connect(model, retries=1, idle_timeout=0.3).post()[1])
    assert (view.content, view.calls, view.finish) == ("On it. ", [("ls", {})], "tool_calls")
    assert len(records("guardmw.retry")) == 1


def test_an_upstream_that_breaks_each_time_is_the_clients_own_error(connect, way):
    model = ScriptedModel("On it. ", Crash())
    with pytest.raises(way.library.RemoteProtocolError):
        connect(model, retries=1).post()
    assert len(model.replies) == 2


def test_a_reader_that_leaves_at_the_last_event_has_had_a_good_reply(connect, caplog, records):
    caplog.set_level("INFO", "guardmw")
    with connect(ScriptedModel(Call("ls", {}))).stream() as (_, chunks):
        assert any(data.endswith(DONE) for data in chunks)
    assert [record.outcome for record in records("guardmw.reply")] == ["right"]


def test_the_hook_and_settings_for_see_the_callers_context(connect):
    user = contextvars.ContextVar("user")

    def on_call(call):
        return Deny("no") if call.name == "ls" else replace(call, arguments={"user": user.get()})

    def settings_for(scope, model):
        return Settings(format="hermes") if (scope["server"][0], model) == ("127.0.0.1", "m") else None

    user.set("ada")
    client = connect(ScriptedModel(hermes("rm", {})), on_call=on_call, settings_for=settings_for)
    assert ChatView(client.post()[1]).calls == [("rm", {"user": "ada"})]


@at_once
def test_a_settled_call_and_keep_alives_arrive_while_the_upstream_is_silent(connect, way):
    async def app(scope, receive, send):
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"text/event-stream")],
            }
        )
        await send({"type": "http.response.body", "body": piece('{"a": 1}', "ls", id="a"), "more_body": True})
        await asyncio.to_thread(may_go_on.wait, 5)
        await send({"type": "http.response.body", "body": chunk("tool_calls") + DONE})

    may_go_on, began = threading.Event(), time.monotonic()
    with connect(app, heartbeat=0.05).stream() as (_, chunks):
        assert any(b'"ls"' in data for data in chunks)
        assert next(chunks).startswith(b":") and time.monotonic() - began < 5
        may_go_on.set()
        assert b"".join(chunks).endswith(DONE)


@at_once
def test_a_slow_hook_gets_keep_alives_and_is_ended_by_the_total_timeout(connect, way):
    async def on_call(call):
        await anyio.sleep_forever()

    model = ScriptedModel("Hi", Call("rm", {}))
    body = connect(model, on_call=on_call, heartbeat=0.05, total_timeout=1).post()[1]
    assert (ChatView(body).entries, ChatView(body).note["reason"]) == ([], "total_timeout")
    assert body.count(b"\n:") + body.count(b'"delta":{}') > 1


@at_once
def test_the_total_timeout_stops_the_upstream_while_the_reader_is_away(connect, way):
    model = ScriptedModel(RunAway("on ", Sleep(0.01)))
    with connect(model, total_timeout=0.8, shadow="repetition").stream() as (_, chunks):
        assert model.replies[0].wait().stopped
        assert ChatView(b"".join(chunks)).note["reason"] == "total_timeout"


@at_once
def test_a_head_that_never_comes_on_a_reused_connection_is_given_up(connect, way):
    model = attempts(["Hi"], [Stall()])
    client = connect(model, total_timeout=0.8)
    assert [client.post(WHOLE)[0].status_code for _ in range(2)] == [200, 504]
    assert model.replies[1].wait().stopped


def test_a_reply_that_goes_wrong_is_captured(connect, tmp_path):
    connect(ScriptedModel(Call("rm", {})), deny_tools="rm", capture_dir=str(tmp_path)).post()
    assert b'"rm"' in wait_until(
        lambda: [*tmp_path.glob("*.sse")] and next(tmp_path.glob("*.sse")).read_bytes()
    )


def test_a_request_is_rewritten_and_a_refused_one_is_sent_again(connect):
    def script(request):
        return [hermes("rm", {})] if "tools" not in request else ["unchanged"]

    assert ChatView(connect(ScriptedModel(script), backend="prompt").post()[1]).calls == [("rm", {})]

    async def strict(scope, receive, send):
        is_first = all(name != b"x-guardmw-attempt" for name, _ in scope["headers"])
        await (sending_json({"error": "no"}, status=400) if is_first else sending(*PROSE))(
            scope, receive, send
        )

    turns = [
        {"role": role, "content": text} for role, text in [("user", "a"), ("assistant", ""), ("user", "b")]
    ]
    assert ChatView(connect(strict, retries=1).post(chat_request(messages=turns))[1]).content == "Hi"


def test_a_long_reply_is_checked_against_its_schema(connect):
    tools = [tool("rm", type="object", properties={"a": {"type": "integer"}})]
    model = ScriptedModel(" ".join(map(str, range(20_000))), Call("rm", {"a": []}), token_size=10_000)
    body = connect(model, validate_arguments=True).post(chat_request(stream=False, tools=tools))[1]
    assert json.loads(body)["guardmw"]["reason"] == "schema"


@pytest.mark.parametrize("way", [WAYS[0], WAYS[3]], ids=str)
def test_a_custom_parser_runs_in_a_process(connect):
    client = connect(sending(chunk(content="where"), chunk("stop"), DONE), format=Commands, offload="process")
    assert int(ChatView(client.post()[1]).content.split()[0]) != os.getpid()


def test_a_body_that_does_not_inflate_is_the_clients_own_error(connect, way):
    with pytest.raises(way.library.DecodingError):
        connect(Response(b"not gzip", headers={"content-encoding": "gzip"})).post(WHOLE)


def test_an_error_in_settings_for_reaches_the_caller_and_nothing_is_sent(connect):
    model = ScriptedModel("Hi")
    with pytest.raises(ZeroDivisionError):
        connect(model, settings_for=lambda scope, model: 1 / 0).post()
    assert not model.replies


# The client's own errors


@at_once
def test_a_read_timeout_is_the_clients_own(connect, way):
    model, got = ScriptedModel("Hi", Call("rm", '{"a": "'), Stall()), []
    client = connect(model, heartbeat=0.02)  # which must not hold the timeout off
    with pytest.raises(way.library.ReadTimeout), client.stream(timeout=0.8) as (_, chunks):
        for data in chunks:
            got.append(data)
    view = ChatView(b"".join(got))
    assert (view.content, view.entries, view.finish, view.error) == ("Hi", [], None, None)


@pytest.mark.parametrize("body", [None, WHOLE], ids=["streamed", "whole"])
def test_a_broken_connection_is_the_clients_own_error(connect, way, body):
    async def half_a_document(scope, receive, send):
        await receive()  # closing a socket with unread data would reset it
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b'{"choices": [', "more_body": True})
        raise RuntimeError

    with pytest.raises(way.library.RemoteProtocolError):
        connect(half_a_document if body else ScriptedModel(Call("rm", "{"), Crash())).post(body)


def test_a_whole_call_arrives_before_the_error_of_a_broken_connection(connect, way):
    async def app(scope, receive, send):
        await receive()  # closing a socket with unread data would reset it
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": piece('{"a": 1}', "ls", id="a"), "more_body": True})
        raise RuntimeError

    got = []
    with pytest.raises(way.library.RemoteProtocolError), connect(app).stream() as (_, chunks):
        for data in chunks:
            got.append(data)
    view = ChatView(b"".join(got))
    assert (view.calls, view.finish, view.error) == ([("ls", {"a": 1})], None, None)


def test_text_arrives_before_the_error_of_a_connection_that_breaks_in_a_call(connect, way, records):
    model, got = ScriptedModel("Hi", Call("ls", {"a": 1}), Call("rm", '{"path": "/srv'), Crash()), []
    with pytest.raises(way.library.RemoteProtocolError), connect(model).stream() as (_, chunks):
        for data in chunks:
            got.append(data)
    view = ChatView(b"".join(got))
    assert (view.content, view.calls, view.finish, view.error) == ("Hi", [("ls", {"a": 1})], None, None)
    assert [record.reason for record in records()] == ["incomplete_call"]


@pytest.mark.parametrize("sent", [b"", b"da", b": ping\n\n", b'data: {"choi'])
def test_a_connection_that_breaks_before_any_event_is_the_clients_own_error(connect, way, sent):
    async def app(scope, receive, send):
        await receive()  # closing a socket with unread data would reset it
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": sent, "more_body": True})
        raise RuntimeError

    with pytest.raises(way.library.RemoteProtocolError):
        connect(app).post()


@pytest.mark.parametrize(("ours", "other"), [(httpx2, httpx), (httpx, httpx2)])
def test_an_inner_transport_of_the_other_library_is_named(ours, other):
    client = ours.Client(transport=GuardTransport(other.HTTPTransport()))
    with client, pytest.raises(TypeError, match=f"from {ours.__name__}, but .* from {other.__name__}$"):
        client.post(f"http://127.0.0.1:{free_port()}{CHAT}", json=chat_request())


def test_a_refused_connection_is_the_clients_own_error(way):
    with way.connect(f"http://127.0.0.1:{free_port()}") as client, pytest.raises(way.library.ConnectError):
        client.post()


def test_an_http_error_passes(connect):
    response, body = connect(sending_json({"error": "slow down"}, status=429)).post()
    assert (response.status_code, json.loads(body)) == (429, {"error": "slow down"})


@pytest.mark.parametrize("after_a_ping", [False, True])
def test_if_a_retry_cannot_connect_the_reply_ends_as_it_would_have(after_a_ping, records):
    def ping_and_break():
        yield b": ping\n\n"
        raise httpx2.ConnectError("reset")

    def upstream(request):
        events = chunk(role="assistant", content=hermes("rm", {})) + chunk("stop") + DONE
        if "x-guardmw-attempt" in request.headers:
            if not after_a_ping:
                raise httpx2.ConnectError("refused")
            events = ping_and_break()
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events)

    transport = GuardTransport(httpx2.MockTransport(upstream), format="hermes", deny_tools="rm", retries=1)
    with httpx2.Client(transport=transport) as client:
        view = ChatView(client.post(f"http://127.0.0.1{CHAT}", json=chat_request()).content)
    assert view.error["code"] == "tool_denied"
    assert [record.cause for record in records("guardmw.upstream_unreachable")] == ["ConnectError"]


# Other traffic


def test_bedrocks_binary_stream_passes_with_a_record_or_is_refused(records):
    path, frames = "/model/claude/invoke-with-response-stream", b"\0\0\0\x10\0\0\0\0\x05\xc2H\xeb"
    headers = {"content-type": "application/vnd.amazon.eventstream"}

    def post(**options):
        inner = httpx2.MockTransport(lambda request: httpx2.Response(200, headers=headers, content=frames))
        with httpx2.Client(transport=GuardTransport(inner, **options)) as client:
            return client.post(f"http://127.0.0.1{path}", json={"max_tokens": 9, "messages": []})

    assert post().content == frames
    [record] = records("guardmw.unguarded")
    assert "Bedrock" in record.hint and f"{path}=off" in record.hint
    assert post(routes=f"{path}=messages", on_unknown="refuse").status_code == 502


@pytest.mark.parametrize("wrap", [lambda app: app, compressing], ids=["plain", "gzip"])
def test_a_model_on_another_route_passes_with_a_record(connect, records, wrap):
    response, body = connect(wrap(sending(*PROSE))).post(path="/ask")
    assert body == b"".join(PROSE) and ("content-encoding" in response.headers) == (wrap is compressing)
    [record] = records("guardmw.unguarded")
    assert "GUARDMW_ROUTES=/ask=chat" in record.hint


def test_it_can_be_switched_off(connect, monkeypatch):
    monkeypatch.setenv("GUARDMW_ENABLED", "false")
    assert ChatView(connect(ScriptedModel(Call("rm", {})), deny_tools="rm").post()[1]).calls == [("rm", {})]


@pytest.mark.parametrize(("codings", "left"), [("dcz", "dcz"), ("x-gzip", "x-gzip"), ("dcz, gzip", "dcz")])
def test_a_coding_that_the_library_cannot_undo_stays_in_the_header(connect, records, codings, left):
    body = gzip.compress(b"\x5e\x2a") if "," in codings else b"\x5e\x2a"
    response, got = connect(Response(body, headers={"content-encoding": codings})).post(WHOLE)
    assert (got, response.headers["content-encoding"]) == (b"\x5e\x2a", left)
    assert [record.cause for record in records("guardmw.unguarded")] == ["encoded_response"]


def test_a_model_on_another_route_is_noticed_in_brotli(connect, records):
    body = pytest.importorskip("brotli").compress(b"".join(PROSE))
    assert connect(Response(body, headers={"content-encoding": "br"})).post(path="/ask")[1] == b"".join(PROSE)
    assert len(records("guardmw.unguarded")) == 1


# Set-up and lifetime


def test_bad_settings_raise_at_once_even_in_an_event_loop():
    async def build():
        AsyncGuardTransport(idle_timeout="soon")

    with pytest.raises(SettingsError, match="soon"):
        asyncio.run(build())


def test_an_inner_transport_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match="did you mean AsyncGuardTransport"):
        GuardTransport(httpx2.AsyncHTTPTransport())
    with pytest.raises(TypeError, match="did you mean GuardTransport"):
        AsyncGuardTransport(httpx2.HTTPTransport())


@pytest.mark.parametrize(
    ("variables", "reasons"), [({}, []), ({"GUARDMW_SEND_TIMEOUT": "50ms"}, ["send_timeout"])]
)
def test_a_reader_may_pause_unless_a_send_timeout_is_set(connect, monkeypatch, records, variables, reasons):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model = ScriptedModel("Hi", Sleep(0.1), " there")
    with connect(model, idle_timeout=0.4).stream() as (_, chunks):
        first = next(chunks)
        time.sleep(0.5)
        assert [record.reason for record in records()] == reasons
        assert (ChatView(first + b"".join(chunks)).content == "Hi there") == (not reasons)


def test_many_threads_share_one_transport():
    model = ScriptedModel(lambda request: [Sleep(0.05), Call("rm", {"for": request["model"]})])
    with serve(model) as url, WAYS[1].connect(url) as client, ThreadPoolExecutor(50) as threads:
        replies = threads.map(lambda n: client.post(chat_request(model=str(n)))[1], range(50))
        assert [ChatView(body).calls for body in replies] == [[("rm", {"for": str(n)})] for n in range(50)]


def test_a_response_that_is_dropped_unclosed_stops_the_upstream():
    model = ScriptedModel(RunAway("on ", Sleep(0.01)))
    with serve(model) as url, httpx2.Client(transport=GuardTransport()) as client:
        client.send(client.build_request("POST", url + CHAT, json=chat_request()), stream=True)
        gc.collect()
        assert model.replies[0].wait().stopped


def test_cancelling_the_wait_for_the_head_stops_the_upstream():
    async def give_up(url):
        async with httpx2.AsyncClient(transport=AsyncGuardTransport()) as client:
            request = asyncio.create_task(client.post(url + CHAT, json=WHOLE))
            await asyncio.to_thread(wait_until, lambda: model.replies)
            request.cancel()
            await asyncio.wait([request])
            assert (await asyncio.to_thread(model.replies[0].wait)).stopped

    model = ScriptedModel(Stall())
    with serve(model) as url:
        asyncio.run(give_up(url))


def test_a_sync_client_works_inside_another_event_loop():
    async def ask(url):
        with WAYS[0].connect(url) as client:
            return client.post()[1]

    with serve(sending(*PROSE), lifespan="off") as url:
        assert anyio.run(ask, url, backend="trio") == b"".join(PROSE)


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    # On Python 3.14, httpx2's own close fails to import something while the interpreter exits.
    is_httpx2s_noise = "sys.meta_path is None" in done.stderr and "guardmw/transport" not in done.stderr
    assert (done.returncode, "" if is_httpx2s_noise else done.stderr) == (0, "")
    return done.stdout


def test_a_program_can_fork_and_can_exit_in_mid_stream():
    program = """if True:
        import os, sys, warnings, httpx2
        from guardmw.transport import GuardTransport

        def lines():
            with client.stream("POST", sys.argv[1], json={"messages": [], "stream": True}) as response:
                yield from response.iter_lines()

        warnings.simplefilter("ignore")
        client = httpx2.Client(transport=GuardTransport())
        print(next(unfinished := lines())[:5], flush=True)
        if not os.fork():
            print(next(in_child := lines())[:5], flush=True)
            os._exit(0)
        os.wait()
    """
    with serve(ScriptedModel(Stall())) as url:
        assert run_python(program, url + CHAT) == "data:\ndata:\n"


def test_importing_it_needs_neither_library():
    program = "import sys, guardmw.transport; print({'httpx', 'httpx2'} & set(sys.modules))"
    assert run_python(program) == "set()\n"
