"""Odd lines, headers and paths do not switch the guard off."""

import json

import pytest

from guardmw import Settings, SettingsError
from tests.dialects.apis import CHAT, Calls, Says, each_api, either_form, wire
from tests.harness import event, guard, sending
from tests.reliability.clock import virtual_time
from tests.thinning import thinned

pytestmark = [thinned, virtual_time]

RM = Calls("rm", '{"path": "/secret"}')
QUEUED = event({"status": "queued"})
IMPATIENT = {"stop_grace": 0.01, "heartbeat": None}
LINES = [b"ping\n\n", b"ping\n", b"   \n\n", b"status: queued\n\n", b"\r\n", b"{queued}\n\n", b"\xff\xfe\n\n"]


def is_denied(result):
    return (result.reasons, b"secret" in result.body, result.complete) == (["tool_denied"], False, True)


def with_headers(app, *headers):
    async def relabelled(scope, receive, send):
        await app(
            scope, receive, lambda sent: send({**sent, "headers": headers} if "status" in sent else sent)
        )

    return relabelled


@each_api()
@pytest.mark.parametrize("position", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("line", [*LINES, QUEUED, b"data: hello\n\n"], ids=repr)
def test_an_odd_line_is_forwarded_and_guarding_goes_on(api, line, position):
    steps = api.stream(Says("Hi."), RM)
    steps.insert(position, line)
    result = guard(sending(*steps), api.exchange(), deny_tools="rm")
    assert is_denied(result) and result.body.startswith(wire(steps[: position + 2]))


@each_api()
@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_odd_lines_in_any_chunking(api, size):
    def chunked(part):
        body = wire([b"ping\n\n", b" \n\n", *api.stream(part)])
        return body, sending(*(body[start : start + size] for start in range(0, len(body), size)))

    body, app = chunked(Says("Hi."))
    assert guard(app, api.exchange()).body == body
    assert is_denied(guard(chunked(RM)[1], api.exchange(), deny_tools="rm"))


@each_api()
@pytest.mark.parametrize("size", [4096, 10**6])
def test_a_vendor_event_and_then_a_large_one(api, size):
    body = wire([QUEUED, event({"sources": "abc " * 50_000}), *api.stream(RM)])
    app = sending(*(body[start : start + size] for start in range(0, len(body), size)))
    assert is_denied(guard(app, api.exchange(), deny_tools="rm"))
    result = guard(app, api.exchange(), deny_tools="rm", max_event_bytes=50_000)
    assert (result.reasons, b"secret" in result.body) == (["event_bytes"], False)


@each_api()
@pytest.mark.parametrize("timer", ["first_token_timeout", "total_timeout"])
@pytest.mark.parametrize("first", [QUEUED, b"ping\n\n"], ids=["status", "line"])
def test_timers_run_after_an_odd_beginning(api, first, timer):
    result = guard(sending(first, 1), api.exchange(), **{timer: 0.05}, **IMPATIENT)
    assert (result.reasons, result.complete, timer.encode() in result.body) == ([timer], True, True)


def waiting(api, timer, statuses):
    """A reply that sends these statuses, 0.02 s apart, in the stretch that `timer` covers."""
    steps = api.stream(Says("One", 0, "two"))
    position = 0 if timer == "first_token_timeout" else steps.index(0)
    steps[position:position] = [step for status in statuses for step in (event({"queue": status}), 0.02)]
    return sending(*steps)


@each_api()
@pytest.mark.parametrize("timer", ["first_token_timeout", "idle_timeout"])
def test_an_unknown_event_that_repeats_is_not_progress(api, timer):
    result = guard(waiting(api, timer, [7] * 40), api.exchange(), **{timer: 0.1}, **IMPATIENT)
    assert (result.reasons, result.body.count(b"queue") < 40) == ([timer], True)


@each_api()
@pytest.mark.parametrize("timer", ["first_token_timeout", "idle_timeout"])
def test_an_unknown_event_that_changes_is_progress(api, timer):
    result = guard(waiting(api, timer, range(20)), api.exchange(), **{timer: 0.3}, **IMPATIENT)
    assert (result.reasons, b"two" in result.body) == ([], True)


@each_api()
def test_the_total_timer_ends_unknown_events_that_change(api):
    app = waiting(api, "first_token_timeout", range(40))
    result = guard(app, api.exchange(), total_timeout=0.1, **IMPATIENT)
    assert (result.reasons, result.body.count(b"queue") < 40) == (["total_timeout"], True)


@each_api()
def test_an_unknown_event_is_not_the_first_token(api):
    result = guard(sending(QUEUED, 0.1, *api.stream(Says("Hi."))), api.exchange(), idle_timeout=0.05)
    assert result.reasons == []


LABELS = {
    "none": [],
    "json": [(b"content-type", b"application/json")],
    "sse": [(b"content-type", b"text/event-stream")],
    "text": [(b"content-type", b"text/plain; charset=utf-8")],
    "ndjson": [(b"content-type", b"application/x-ndjson")],
}


@each_api()
@either_form
@pytest.mark.parametrize("headers", LABELS.values(), ids=LABELS)
def test_the_body_decides_and_not_the_content_type(api, stream, headers):
    def ask(part):
        app = with_headers(api.app(part, stream=stream), *headers)
        return guard(app, api.exchange(stream), deny_tools="rm")

    assert is_denied(ask(RM))
    healthy = ask(Says("Hi."))
    body = wire(api.stream(Says("Hi."))) if stream else json.dumps(api.whole(Says("Hi."))).encode()
    assert (healthy.body, healthy.headers.get("content-type", "").encode()) == (
        body,
        dict(headers).get(b"content-type", b""),
    )


@each_api()
@either_form
def test_the_body_decides_and_not_the_request(api, stream):
    app = with_headers(api.app(RM, stream=stream))
    assert is_denied(guard(app, api.exchange(not stream), deny_tools="rm"))


@each_api()
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_a_whole_reply_may_begin_with_padding(api, content_type):
    app = sending(b"", b"\n", b" \n\n", json.dumps(api.whole(RM)).encode(), content_type=content_type)
    assert is_denied(guard(app, api.exchange(stream=False), deny_tools="rm"))


@either_form
@pytest.mark.parametrize("encoding", [b"none", b"identity", b"None", b""])
def test_an_encoding_that_is_none_is_not_compression(stream, encoding):
    header = (b"content-encoding", encoding)
    app = with_headers(CHAT.app(RM, stream=stream), *LABELS["sse" if stream else "json"], header)
    assert is_denied(guard(app, CHAT.exchange(stream), deny_tools="rm"))
    exchange = CHAT.exchange(stream)
    exchange.request_headers += (header,)
    assert is_denied(guard(CHAT.app(RM, stream=stream), exchange, deny_tools="rm"))


@each_api()
@either_form
@pytest.mark.parametrize("tail", ["\n", "/\n", "#x", "#/other", "/#"], ids=repr)
def test_a_path_that_a_router_takes_for_the_route_is_guarded_or_refused(api, stream, tail):
    result = guard(api.app(RM, stream=stream), api.exchange(stream, api.path + tail), deny_tools="rm")
    assert is_denied(result) or (400 <= result.status < 500 and b"secret" not in result.body)


@pytest.mark.parametrize(
    ("routes", "path", "guarded"),
    [
        ("/agents/{id}/ask=chat", "/agents/7/ask", True),
        ("/agents/{id}/ask=chat", "/api/agents/a.b-c/ask/", True),
        ("/agents/{id}/ask=chat", "/agents/ask", False),
        ("/agents/{id}/ask=chat", "/agents/7/8/ask", False),
        ("/agents/{id}/ask=chat", "/agents/7/asked", False),
        ("/ask/{model}=chat", "/ask/small", True),
        ("/agents/*/ask=chat", "/agents/7/ask", True),
        ("/v*/ask=chat", "/v2/ask", True),
        ("/v*/ask=chat", "/w2/ask", False),
        ("/v1.0/{id}=chat", "/v1x0/7", False),
        ("/drafts/{id}/chat/completions=off", "/drafts/7/chat/completions", False),
        ("/drafts/{id}/chat/completions=off", "/v1/chat/completions", True),
    ],
)
def test_a_route_may_hold_names_and_stars(routes, path, guarded):
    result = guard(CHAT.app(RM), CHAT.exchange(path=path), routes=routes, deny_tools="rm")
    assert (result.reasons, b"secret" in result.body) == ((["tool_denied"], False) if guarded else ([], True))


@pytest.mark.parametrize("setting", ["allow_tools", "deny_tools"])
@pytest.mark.parametrize("value", ["m*=shell", "ls,qwen=rm", ["m*=shell"]], ids=str)
def test_a_policy_by_model_is_refused(setting, value):
    with pytest.raises(SettingsError, match=f"GUARDMW_{setting.upper()}"):
        Settings(**{setting: value})
