"""Model traffic that passes unguarded is reported, and `ON_UNKNOWN=refuse` ends what cannot be read."""

import gzip
import json

import anyio
import pytest
from prometheus_client import REGISTRY
from starlette.middleware.gzip import GZipMiddleware

from guardmw import GuardMiddleware, Settings, SettingsError
from guardmw.testing import Replay, ScriptedModel
from guardmw.wire import http
from tests.dialects.apis import CHAT, Calls, Says, each_api, either_form, payloads, wire
from tests.harness import DATA, Exchange, event, guard, hermes, sending, sending_json

RM = Calls("rm", '{"path": "/secret"}')
FOREIGN = event({"vendor": {"run": "/secret"}})
HARMLESS = [b": ping\n\n", b'event: ping\ndata: {"type": "ping"}\n\n', b"ping\n\n", b"retry: 500\n\n"]
SHAPES = ["wrapped events", "ndjson", "utf-16 events", "utf-16 document", "wrapped document"]


@pytest.fixture
def reports(records):
    return lambda: [(record.path, record.cause) for record in records("guardmw.unguarded")]


def unreadable(api, shape):
    """A reply with a call that the guard cannot read: its body, its app, and the request for it."""
    events, document = payloads(wire(api.stream(RM))), api.whole(RM)
    body, content_type = {
        "wrapped events": (wire(event({"chunk": data}) for data in events), "text/event-stream"),
        "ndjson": ("".join(json.dumps(data) + "\n" for data in events).encode(), "application/x-ndjson"),
        "utf-16 events": (wire(api.stream(RM)).decode().encode("utf-16"), "text/event-stream"),
        "utf-16 document": (json.dumps(document).encode("utf-16"), "application/json"),
        "wrapped document": (json.dumps({"result": document}).encode(), "application/json"),
    }[shape]
    return body, sending(body, content_type=content_type), api.exchange("document" not in shape)


def run_all(app, exchanges, **settings):
    """Put several requests to one middleware."""
    middleware = GuardMiddleware(app, **settings)

    async def run():
        for exchange in exchanges:
            assert (await exchange.run(middleware)).complete

    anyio.run(run)


def counted(name, **labels):
    return REGISTRY.get_sample_value(f"guardmw_{name}_total", labels) or 0


@each_api()
@either_form
def test_a_known_dialect_on_another_route_is_reported_with_the_route_to_add(api, stream, records, reports):
    app = api.app(RM, stream=stream)
    result = guard(app, api.exchange(stream, "/invocations"), deny_tools="rm", on_unknown="refuse")
    assert result.body == anyio.run(api.exchange(stream).run, app).body
    assert (reports(), result.trips) == ([("/invocations", "unknown_route")], [])
    route = f"/invocations={api.name}"
    assert route in records("guardmw.unguarded")[0].hint
    result = guard(app, api.exchange(stream, "/invocations"), deny_tools="rm", routes=route)
    assert result.reasons == ["tool_denied"]


@each_api()
def test_another_route_is_recognised_in_any_chunking_and_never_delayed(api, reports):
    chunks = [bytes([byte]) for byte in wire([b": hello\n\n", *api.stream(Says("Hi."))])]
    assert guard(sending(*chunks), api.exchange(path="/ask")).chunks == [*chunks, b""]
    assert reports() == [("/ask", "unknown_route")]


@pytest.mark.parametrize(
    ("events", "headers"),
    [
        (
            [{"type": "start"}, {"type": "start-step"}, {"type": "text-start", "id": "t"}],
            [(b"x-vercel-ai-ui-message-stream", b"v1")],
        ),
        ([{"type": "RUN_STARTED", "threadId": "t", "runId": "r"}], []),
    ],
    ids=["vercel", "ag-ui"],
)
def test_an_agent_back_end_is_reported(events, headers, reports):
    steps = [event(data) for data in events]
    result = guard(sending(*steps, headers=headers), Exchange({"messages": []}, "/api/agent"))
    assert (result.body, reports()) == (wire(steps), [("/api/agent", "unknown_route")])


@pytest.mark.parametrize(
    ("app", "exchange", "settings"),
    [
        (sending(event({"price": 3})), {"path": "/ticker"}, {}),
        (sending_json({"choices": ["red", "green"]}), {"path": "/polls"}, {}),
        (sending_json({"ok": True}), {"path": "/rooms/1/messages", "request": {"text": "Hi"}}, {}),
        (sending_json({"detail": "Slow down"}, status=429), {}, {}),
        (CHAT.app(RM), {"path": "/saved/1", "method": "GET"}, {}),
        (CHAT.app(RM), {}, {"routes": "/v1/chat/completions=off"}),
        (CHAT.app(RM), {"path": "/ask"}, {"routes": "/ask=off"}),
        (CHAT.app(RM), {"path": "/ask"}, {"enabled": False}),
        (CHAT.app(RM), {}, {"settings_for": lambda scope, model: Settings(enabled=False)}),
    ],
    ids=["sse", "json", "a chat app", "429", "get", "off", "another off", "disabled", "disabled for one"],
)
def test_other_traffic_and_what_the_operator_exempts_are_not_reported(app, exchange, settings, reports):
    result = guard(app, Exchange(**exchange), **settings)
    assert (result.complete, result.trips, reports()) == (True, [], [])


@pytest.mark.parametrize("path", sorted((DATA / "captures").glob("*.sse")), ids=lambda path: path.stem)
def test_real_servers_replies_are_neither_reported_nor_refused(path, reports):
    saved = json.loads(path.with_suffix(".json").read_text())
    app = ScriptedModel(Replay(path.read_bytes()))
    result = guard(app, Exchange(saved["request"], saved["path"]), on_unknown="refuse")
    assert (result.body, result.trips, reports()) == (path.read_bytes(), [], [])


@each_api()
@either_form
@pytest.mark.parametrize("body", [b"model=m&q=Hi", b'{"question": "Hi"}'], ids=["form", "json"])
def test_a_models_reply_to_an_unreadable_request_is_reported(api, stream, body, reports):
    result = guard(api.app(RM, stream=stream), Exchange(body, api.path))
    assert (b"/secret" in result.body, reports()) == (True, [(api.path, "unknown_request")])


@each_api()
@pytest.mark.parametrize("shape", SHAPES)
def test_an_unreadable_reply_passes_and_is_reported(api, shape, reports, records, caplog):
    body, app, exchange = unreadable(api, shape)
    result = guard(app, exchange)
    assert (result.body, result.trips, reports()) == (body, [], [(api.path, "unknown_reply")])
    assert records("guardmw.unguarded")[0].hint and "secret" not in caplog.text


@each_api()
@pytest.mark.parametrize("shape", SHAPES)
def test_an_unreadable_reply_is_refused_on_request(api, shape):
    _, app, exchange = unreadable(api, shape)
    result = guard(app, exchange, on_unknown="refuse")
    assert (result.reasons, b"secret" in result.body.replace(b"\0", b"")) == (["unknown_reply"], False)
    assert api.read(result).finish == "error"
    assert result.status == 502 or "document" not in shape


@each_api()
@pytest.mark.parametrize("position", [0, 1], ids=["first", "second"])
def test_an_unreadable_event_passes_and_is_reported(api, position, reports):
    steps = api.stream(Says("Hi."))
    steps[position:position] = [FOREIGN, FOREIGN]
    result = guard(sending(*steps), api.exchange())
    assert (result.body, result.trips, reports()) == (wire(steps), [], [(api.path, "unknown_event")])


@each_api()
def test_an_unreadable_event_is_refused_on_request(api):
    steps = api.stream(Says("One", 0, "two"))
    steps[steps.index(0)] = FOREIGN
    result = guard(sending(*steps), api.exchange(), on_unknown="refuse")
    assert (result.reasons, api.read(result).finish) == (["unknown_reply"], "error")
    assert [word in result.body for word in (b"One", b"secret", b"two")] == [True, False, False]


@each_api()
def test_a_shadowed_refusal_is_only_logged(api):
    body, app, exchange = unreadable(api, "wrapped events")
    result = guard(app, exchange, on_unknown="refuse", shadow="unknown_reply")
    assert result.body == body
    assert [(trip.reason, trip.enforced) for trip in result.trips] == [("unknown_reply", False)]


@each_api()
@pytest.mark.parametrize("settings", [{}, {"on_unknown": "refuse"}], ids=["pass", "refuse"])
@pytest.mark.parametrize("line", HARMLESS, ids=repr)
def test_comments_pings_and_plain_lines_are_neither_reported_nor_refused(api, line, settings, reports):
    steps = [step for real in api.stream(Says("Hi.")) for step in (line, real)]
    result = guard(sending(*steps), api.exchange(), **settings)
    assert (result.body, result.trips, reports()) == (wire(steps), [], [])


def test_an_error_status_is_never_refused():
    result = guard(sending(b"<h1>Busy</h1>", content_type="text/html", status=503), on_unknown="refuse")
    assert (result.status, result.body, result.trips) == (503, b"<h1>Busy</h1>", [])


def test_on_unknown_takes_two_words():
    assert Settings().on_unknown == "pass"
    with pytest.raises(SettingsError, match="GUARDMW_ON_UNKNOWN"):
        Settings(on_unknown="block")


def test_a_compressed_reply_is_reported_or_refused(reports):
    body = gzip.compress(wire(CHAT.stream(RM)))
    app = sending(body, headers=[(b"content-encoding", b"gzip")])
    assert (guard(app).body, reports()) == (body, [(CHAT.path, "encoded_response")])
    result = guard(app, on_unknown="refuse")
    assert (result.status, result.reasons) == (502, ["unknown_reply"])
    assert "content-encoding" not in result.headers


@each_api()
@either_form
@pytest.mark.parametrize("encoding", [b"zstd", b"br", b"gzip"])
def test_the_reply_to_a_request_that_cannot_be_inflated_is_guarded(api, stream, encoding, reports):
    def ask(**settings):
        exchange = Exchange(b"(packed)", api.path, request_headers=[(b"content-encoding", encoding)])
        return guard(api.app(RM, stream=stream), exchange, **settings)

    denied = ask(deny_tools="rm")
    assert (denied.reasons, b"/secret" in denied.body) == (["tool_denied"], False)
    assert reports() == [(api.path, "encoded_request")]
    allowed = ask(allow_tools="declared", on_unknown="refuse")
    assert (allowed.reasons, b"/secret" in allowed.body) == ([], True)


def test_each_path_and_cause_is_logged_once_and_counted_every_time(reports):
    before = counted("unguarded", cause="unknown_route"), counted("unguarded", cause="unknown_request")
    exchanges = [Exchange(path=path) for path in ("/a", "/b", "/a", "/a")] + [Exchange(b"?"), Exchange(b"?")]
    run_all(CHAT.app(RM), exchanges, metrics=True)
    assert reports() == [("/a", "unknown_route"), ("/b", "unknown_route"), (CHAT.path, "unknown_request")]
    after = counted("unguarded", cause="unknown_route"), counted("unguarded", cause="unknown_request")
    assert after == (before[0] + 4, before[1] + 2)


def test_clients_cannot_flood_the_log_with_paths(records):
    run_all(CHAT.app(Says("Hi.")), (Exchange(path=f"/ask/{n}") for n in range(3000)))
    assert 0 < len(records("guardmw.unguarded")) < 3000


def test_a_path_cannot_forge_or_swell_a_log_line(records):
    guard(CHAT.app(Says("Hi.")), Exchange(path="/ask\n\x1b[2J" * 999))
    (record,) = records("guardmw.unguarded")
    assert record.getMessage().isprintable() and len(record.getMessage()) < 3000


@pytest.mark.parametrize(
    ("app", "cause", "streams"),
    [
        (sending(FOREIGN, FOREIGN), "unknown_reply", 0),
        (sending_json({"result": "Hi."}), "unknown_reply", 0),
        (sending(gzip.compress(b"?"), headers=[(b"content-encoding", b"gzip")]), "encoded_response", 0),
        (sending(FOREIGN, FOREIGN, *CHAT.stream(Says("Hi."))), "unknown_event", 1),
    ],
    ids=["events", "document", "compressed", "partly"],
)
def test_a_reply_that_passed_wholly_unguarded_is_not_counted_as_guarded(app, cause, streams):
    before = counted("streams", dialect="chat", profile=""), counted("unguarded", cause=cause)
    guard(app, metrics=True)
    after = counted("streams", dialect="chat", profile=""), counted("unguarded", cause=cause)
    assert after == (before[0] + streams, before[1] + 1)
    assert REGISTRY.get_sample_value("guardmw_active_streams") == 0


def test_a_background_response_that_does_not_stream_is_reported_or_refused(records):
    def ask(tools=({"type": "function", "name": "rm"},), **settings):
        app = sending_json({"id": "r", "object": "response", "status": "queued", "output": []})
        return guard(
            app, Exchange({"input": "Hi", "background": True, "tools": tools}, "/v1/responses"), **settings
        )

    assert (ask(tools=[], on_unknown="refuse").status, ask().status) == (200, 200)
    [record] = records("guardmw.unguarded")
    assert "background" in record.hint
    refused = ask(on_unknown="refuse")
    assert (refused.status, refused.reasons) == (400, ["unknown_reply"])


def test_compression_counts_in_any_of_several_headers():
    headers = [(b"content-encoding", b"identity"), (b"Content-Encoding", b"GZIP")]
    assert http.compression(headers) == "gzip"


def test_a_middleware_that_compresses_inside_the_guard_does_not_lift_it():
    exchange = CHAT.exchange(stream=False)
    exchange.request_headers = [*exchange.request_headers, (b"accept-encoding", b"gzip, br")]
    result = guard(GZipMiddleware(CHAT.app(RM, stream=False), minimum_size=1), exchange, deny_tools="rm")
    assert (result.status, result.reasons) == (400, ["tool_denied"])


def test_an_unreadable_request_gets_every_profiles_denials_and_no_call_from_text(tmp_path):
    body, headers = b"\x28\xb5\x2f\xfd", [(b"content-encoding", b"zstd")]
    (config := tmp_path / "guardmw.toml").write_text('[models.m]\ndeny_tools = ["rm"]\n')
    denied = guard(CHAT.app(RM), Exchange([body], request_headers=headers), config=config)
    assert denied.reasons == ["tool_denied"]
    text = hermes("ls", {"path": "/"})
    view = guard(CHAT.app(Says(text)), Exchange([body], request_headers=headers), format="hermes").chat
    assert (view.content, view.calls) == (text, [])


def test_an_error_spells_out_a_names_control_characters():
    error = CHAT.ask(Calls("rm\x1b[2J", "{}"), deny_tools="rm*").chat.error
    assert error["message"].isprintable() and "rm\\x1b" in error["message"]


@pytest.mark.parametrize(
    ("api", "content_type", "body"),
    [
        ("Bedrock", "application/vnd.amazon.eventstream", b"\0\0\0\x10\0\0\0\0"),
        ("Bedrock", "application/json", b'{"metrics":{"latencyMs":7},"output":{"message":{"content":[]}}}'),
        ("Cohere", "text/event-stream", event({"id": "a1", "type": "message-start", "delta": {}})),
        (
            "Cohere",
            "application/json",
            b'{"id":"a1","message":{"tool_calls":[]},"finish_reason":"TOOL_CALL"}',
        ),
    ],
)
def test_an_api_that_has_no_dialect_is_named_in_a_record(api, content_type, body, records):
    result = guard(sending(body, content_type=content_type), CHAT.exchange(True, "/invocations"))
    [record] = records("guardmw.unguarded")
    assert result.body == body
    assert api in record.hint and "/invocations=off" in record.hint


@pytest.mark.parametrize(("path", "is_reported"), [("/v1/responses", True), ("/room/7/messages", False)])
def test_responses_over_a_websocket_is_reported(path, is_reported, reports):
    reached = []

    async def app(scope, receive, send):
        reached.append(scope["path"])

    anyio.run(GuardMiddleware(app), {"type": "websocket", "path": path, "headers": []}, None, None)
    assert (reached, reports()) == ([path], [(path, "unknown_request")] * is_reported)
