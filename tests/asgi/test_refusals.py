"""What the client gets when the server refuses a request, and what the server gets next."""

import gzip
import json
import sys
import threading

import anyio
import pytest
from starlette.middleware.errors import ServerErrorMiddleware

from guardmw import GuardMiddleware
from guardmw.core.refusals import history
from guardmw.testing import Call
from tests.conversations import MEMBERS, Server, request_with, steps_of
from tests.harness import Exchange, guard, hermes, sending
from tests.recovering import GOOD, ask, both_forms
from tests.reliability.clock import virtual_time

pytestmark = virtual_time

every_dialect = pytest.mark.parametrize("dialect", MEMBERS)

STEPS = [("user", "Look."), ("call", "a", "{}"), ("user", "Stop, look elsewhere.")]
BROKEN = request_with("chat", STEPS)
ERROR = b'{"error": {"message": "the template raised"}}'
REFUSE = sending(ERROR[:9], ERROR[9:], content_type="text/x-error", status=400, headers=[(b"x-first", b"1")])


def in_turn(*apps):
    async def app(scope, receive, send):
        app.runs += 1
        await receive()
        await apps[app.runs - 1](scope, receive, send)

    app.runs = 0
    return app


def assert_got_the_first_refusal(exchange):
    assert (exchange.status, exchange.body, exchange.complete) == (400, ERROR, True)
    assert exchange.headers == {"content-type": "text/x-error", "x-first": "1"}


@every_dialect
@both_forms
def test_the_client_gets_only_the_reply_to_the_mended_request(dialect, stream, records):
    server, request = Server(), request_with(dialect, STEPS, stream)
    assert ask(dialect, server, request, retries=1).summary == ("", [GOOD], "normal", [])
    first, second = server.asked
    assert first == request and second | {MEMBERS[dialect]: []} == request | {MEMBERS[dialect]: []}
    assert [(record.kind, record.defect) for record in records("guardmw.repaired")] == [
        ("history", "call_without_result"),
        ("history", "role_order"),
    ]


@pytest.mark.parametrize(("status", "runs"), [(422, 2), (500, 2), (401, 1), (413, 1), (429, 1), (503, 1)])
def test_only_three_statuses_count(status, runs):
    guard(server := Server(status=status), BROKEN, retries=3)
    assert len(server.asked) == runs


@pytest.mark.parametrize("settings", [{}, {"retries": 1}])
def test_a_request_that_is_taken_is_not_changed(settings):
    body = json.dumps(BROKEN, indent=1).encode()
    guard(server := Server(judge=lambda request: None), Exchange([body[:50], body[50:]]), **settings)
    assert server.bodies == [body]


def test_without_retries_a_record_names_the_defects(records):
    assert_got_the_first_refusal(guard(in_turn(REFUSE), BROKEN))
    [record] = records("guardmw.refused_history")
    assert record.detail == "call_without_result, role_order; RETRIES=1 mends such a conversation"
    assert not records("guardmw.repaired")


@pytest.mark.parametrize(
    ("request_", "settings"),
    [(request_with("chat", STEPS[:1]), {}), (BROKEN, {"shadow": "all"})],
    ids=["no defect", "shadowed"],
)
def test_other_refusals_pass(request_, settings, records):
    assert_got_the_first_refusal(guard(in_turn(REFUSE), request_, retries=1, **settings))
    assert not records("guardmw.refused_history") and not records("guardmw.repaired")


def test_a_request_that_the_server_may_have_stored_is_not_sent_again():
    request = request_with("responses", STEPS, conversation="conv_1")
    assert ask("responses", Server(status=500), request, retries=1).exchange.status == 500
    assert ask("responses", Server(status=400), request, retries=1).calls == [GOOD]


async def crash(scope, receive, send):
    raise ConnectionError


async def endless_error(scope, receive, send):
    await send({"type": "http.response.start", "status": 500, "headers": []})
    while True:
        await send({"type": "http.response.body", "body": b"x" * 999, "more_body": True})
        await anyio.sleep(0.001)


@pytest.mark.parametrize(
    "second",
    [sending(b"no", status=400), sending(b"wait", status=429), crash, endless_error],
    ids=["400", "429", "raises", "endless"],
)
def test_if_the_mended_request_fails_too_the_client_gets_the_first_refusal(second):
    exchange = guard(app := in_turn(REFUSE, second), BROKEN, retries=3, stop_grace=0.05)
    assert_got_the_first_refusal(exchange)
    assert (app.runs, exchange.trips) == (2, [])


def test_a_timeout_of_the_mended_request_is_a_timeout():
    async def silent(scope, receive, send):
        await receive()

    exchange = guard(in_turn(REFUSE, silent, silent), BROKEN, retries=1, first_token_timeout=0.1)
    assert (exchange.status, exchange.reasons) == (504, ["first_token_timeout"])


@pytest.mark.parametrize("chunks", [[b"x" * 99_999] * 4, [b"a", 1.3, b"b"]], ids=["large", "slow"])
def test_a_refusal_that_goes_on_passes_untouched(chunks):
    exchange = guard(app := in_turn(sending(*chunks, status=400)), BROKEN, retries=1)
    assert exchange.body == b"".join(chunk for chunk in chunks if isinstance(chunk, bytes))
    assert (exchange.status, exchange.complete, app.runs) == (400, True, 1) and len(exchange.chunks) > 1


def test_a_refusal_that_breaks_off_stays_broken():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 500, "headers": []})
        await send({"type": "http.response.body", "body": b"ha", "more_body": True})
        raise ConnectionError

    exchange = guard(app, BROKEN, retries=1)
    assert (exchange.status, exchange.body, exchange.complete) == (500, b"ha", False)
    assert isinstance(exchange.error, ConnectionError)


def test_a_compressed_refusal_is_read_and_passed_on_as_it_came():
    error = gzip.compress(b"This model's maximum context length is 8192 tokens.")
    app = in_turn(sending(error, status=400, headers=[(b"content-encoding", b"gzip")]))
    assert (guard(app, BROKEN, retries=1).body, app.runs) == (error, 1)


def test_a_compressed_request_is_mended():
    headers = ((b"content-encoding", b"gzip"), (b"idempotency-key", b"k"))
    exchange = Exchange(gzip.compress(json.dumps(BROKEN).encode()), request_headers=headers)
    server = Server()

    async def app(scope, receive, send):
        await (REFUSE if headers[0] in scope["headers"] else server)(scope, receive, send)

    assert guard(app, exchange, retries=1).chat.finish == "tool_calls"
    assert dict(server.headers[0]) == {"content-length": str(len(server.bodies[0])), "x-guardmw-attempt": "1"}


def test_a_retry_builds_on_the_mended_request_and_only_attempts_are_captured(tmp_path):
    server = Server([Call("rm", {})], [Call(*GOOD)])
    assert ask("chat", server, BROKEN, retries=1, deny_tools="rm", capture_dir=tmp_path).calls == [GOOD]
    _, mended, retried = map(steps_of, server.asked)
    assert retried[:-1] == mended[:-1] and "was refused" in retried[-1][-1]
    assert [file.read_text().count('"rm"') for file in tmp_path.glob("*.sse")] == [1]


def test_mending_leaves_the_event_loop(monkeypatch):
    threads, mend = [], history.mend
    monkeypatch.setattr(history, "mend", lambda *a: threads.append(threading.current_thread()) or mend(*a))
    assert ask("chat", Server(), BROKEN, retries=1).calls == [GOOD]
    assert [thread is threading.current_thread() for thread in threads] == [False]


def raising(request):
    if message := Server().judge(request):
        raise ValueError(message)


@pytest.mark.parametrize("wrap", [lambda app: app, ServerErrorMiddleware], ids=["inside", "around"])
def test_a_template_that_raises_has_refused(wrap, records):
    """Starlette makes the 500 outside its middleware, and then raises the exception again."""
    exchange = guard(wrap(Server(judge=raising)), BROKEN, retries=1)
    assert (exchange.chat.finish, exchange.error) == ("tool_calls", None)

    exchange = guard(wrap(Server(judge=raising)), BROKEN)
    assert exchange.status == (500 if wrap is ServerErrorMiddleware else None)
    assert isinstance(exchange.error, ValueError) and len(records("guardmw.refused_history")) == 1

    exchange = guard(app := in_turn(wrap(crash), wrap(crash)), BROKEN, retries=1, stop_grace=0.05)
    assert exchange.status == (500 if wrap is ServerErrorMiddleware else None)
    assert isinstance(exchange.error, ConnectionError) and app.runs == 2


def test_a_bug_in_a_mend_is_logged_and_the_refusal_passes(monkeypatch):
    monkeypatch.setattr(history, "mend", lambda *_: 1 / 0)
    assert_got_the_first_refusal(exchange := guard(in_turn(REFUSE), BROKEN, retries=1))
    assert exchange.reasons == ["internal_error"]


def test_a_mended_request_counts_toward_the_memory_budget():
    request = request_with("chat", [STEPS[0], *[("call", f"c{n}", "{}") for n in range(100)]])
    size = len(json.dumps(request))
    assert_got_the_first_refusal(guard(in_turn(REFUSE), request, retries=1, max_held_bytes=size + 1000))
    assert ask("chat", Server(), request, retries=1, max_held_bytes=4 * size).calls == [GOOD]


def test_by_default_the_guard_shares_the_apps_request_and_only_until_the_head():
    holders = []

    async def app(scope, receive, send):
        body, unshared = (await receive())["body"], object()
        holders.append(sys.getrefcount(body) - sys.getrefcount(unshared))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        holders.append(sys.getrefcount(body) - sys.getrefcount(unshared))

    body = json.dumps(BROKEN).encode()
    guard(app, Exchange([body[:9], body[9:]]))
    assert holders == [1, 0]


# BACKEND=vllm, where vLLM's flags cannot be seen

NO_PARSER = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'


def lacks_parser(request):
    return None if request.get("tool_choice") in ("none", {"type": "none"}) else NO_PARSER


@every_dialect
def test_vllm_gets_the_rewritten_request_once_it_has_refused(dialect):
    server, request = Server([hermes(*GOOD)], judge=lacks_parser), request_with(dialect, STEPS[:1])
    request |= {"chat_template_kwargs": {"enable_thinking": False}, "user": "\ud83d"}
    assert ask(dialect, server, request, backend="vllm").calls == [GOOD]
    first, second = server.asked
    assert first == request | ({"skip_special_tokens": False} if dialect == "responses" else {})
    assert {tool["function"]["name"] for tool in second["chat_template_kwargs"].pop("tools")} >= {"rm", "ls"}
    changes = {"tool_choice": "none", "skip_special_tokens": False}
    assert second == request | ({"tool_choice": {"type": "none"}} if dialect == "messages" else changes)


def test_each_request_finds_out_anew():
    server = Server(
        [hermes(*GOOD)], judge=lambda request: request["model"] == "bare" and lacks_parser(request)
    )
    app = GuardMiddleware(server, backend="vllm", format="hermes")
    for model in ("bare", "parsed", "bare"):
        anyio.run(Exchange(request_with("chat", STEPS[:1], model=model)).run, app)
    assert [request.get("tool_choice") for request in server.asked] == [None, "none", None, None, "none"]


def test_an_error_of_the_rewritten_request_is_the_one_that_counts():
    server = Server(judge=lambda request: lacks_parser(request) or "the context length is 8192")
    assert b"context length" in ask("chat", server, BROKEN, backend="vllm", retries=1).exchange.body


def test_a_request_can_be_rewritten_and_mended_and_retried():
    strict = Server().judge
    server = Server([hermes("rm", {})], [hermes(*GOOD)], judge=lambda one: lacks_parser(one) or strict(one))
    assert ask("chat", server, BROKEN, backend="vllm", retries=1, deny_tools="rm").calls == [GOOD]
    assert [request.get("tool_choice") for request in server.asked] == [None, "none", "none", "none"]


@pytest.mark.parametrize(
    ("members", "settings"),
    [
        ({"tool_choice": "required"}, {}),
        ({"tool_choice": "none"}, {}),
        ({"tools": []}, {}),
        ({}, {"format": "Qwen*=hermes"}),
        ({}, {"shadow": "all"}),
        ({}, {"backend": None}),
    ],
)
def test_vllms_refusal_passes_if_the_guard_would_not_parse(members, settings):
    server, request = Server(judge=lambda _: NO_PARSER), request_with("chat", STEPS[:1], **members)
    exchange = ask("chat", server, request, **{"backend": "vllm", **settings}).exchange
    assert (exchange.status, server.asked) == (400, [request])


def test_special_markers_are_asked_for_at_once():
    """vLLM takes a request to a model with Mistral's tokenizer even if it has no parser."""
    server, request = Server(judge=lambda _: None), request_with("chat", STEPS[:1])
    ask("chat", server, request, backend="vllm", format="mistral")
    assert server.asked == [request | {"skip_special_tokens": False}]
