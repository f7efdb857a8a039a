"""Where attempts cannot be joined honestly, and what the log says of each retry."""

import gc
import json
import tracemalloc

import anyio
import pytest
from starlette.responses import JSONResponse

from guardmw import GuardMiddleware
from guardmw.testing import Call, RunAway, Stall, Think
from tests.dialects.blocks import sse
from tests.harness import DONE, Exchange, chunk, event, guard, sending
from tests.recovering import GOOD, ask, attempts, both_forms, in_turn, request_for
from tests.reliability.clock import virtual_time
from tests.reliability.streams import path_of, perform

pytestmark = virtual_time

DENIED = [Call("rm", {"path": "a"})]
RM = {
    "type": "function_call",
    "id": "fc",
    "call_id": "c",
    "name": "rm",
    "arguments": "{}",
    "status": "completed",
}
CHAT_RM = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "rm", "arguments": "{}"}}])
GEMINI_RM = {"functionCall": {"name": "rm", "args": {}}, "thoughtSignature": "c2ln"}
LS = {"type": "tool_use", "id": "l", "name": "ls", "input": {"path": "a"}}
SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed"}
REASONING = {"type": "reasoning", "id": "rs", "summary": []}
PLAIN = REASONING | {"content": [{"type": "reasoning_text", "text": "Hm."}]}
SIGNED, TOOL, STORED = "signed or encrypted", "has run a tool", "server keeps"


def response(*items, **members):
    head = {"id": "resp", "status": "in_progress", "output": [], **members}
    steps = [
        {"type": f"response.output_item.{step}", "output_index": index, "item": item}
        for index, item in enumerate(items)
        for step in ("added", "done")
    ]
    last = {"type": "response.completed", "response": head | {"status": "completed", "output": items}}
    return sending(sse({"type": "response.created", "response": head}, *steps, last))


def message(*blocks):
    steps = [
        step
        for index, block in enumerate([*blocks, {"type": "tool_use", "id": "t", "name": "rm", "input": {}}])
        for step in (
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_stop", "index": index},
        )
    ]
    start = {"type": "message_start", "message": {"id": "msg", "content": [], "usage": {}}}
    stop = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {}}
    return sending(sse(start, *steps, stop, {"type": "message_stop"}))


def candidates(*parts):
    events = [event({"candidates": [{"content": {"parts": [part]}}]}) for part in (*parts, GEMINI_RM)]
    return sending(*events, event({"candidates": [{"finishReason": "STOP"}]}))


def post(dialect, app, request=None, client=(), **settings):
    """For apps that leave out members which a strict client would ask for."""
    request = request or request_for(dialect)
    return guard(app, Exchange(request, path_of(dialect, request), **dict(client)), **settings)


def why_not(dialect, app, records, stream=True, **members):
    """None if the model is asked again. Otherwise the client must get what it would without RETRIES."""
    request, settings = (
        request_for(dialect, stream, **members),
        {"deny_tools": "rm", "max_repetition_bytes": 99},
    )
    exchange = post(dialect, counted := in_turn(app), request, retries=1, **settings)
    if counted.runs == 2:
        return None
    assert exchange.reasons == post(dialect, app, request, **settings).reasons != []
    [record] = records("guardmw.not_retried")
    return record.detail


@both_forms
@pytest.mark.parametrize(
    ("dialect", "members"),
    [
        ("responses", {"conversation": "conv_1"}),
        ("responses", {"previous_response_id": "resp_0"}),
        ("responses", {"store": True}),
        ("responses", {"background": True}),
        ("responses", {"input": [{"type": "mcp_approval_response", "approve": True}]}),
        ("messages", {"thread": {"type": "create"}}),
    ],
)
def test_a_request_that_the_server_keeps_is_not_sent_again(dialect, members, stream, records):
    assert STORED in why_not(dialect, attempts(DENIED), records, stream, **members)


def test_a_request_for_several_choices_is_not_sent_again(records):
    assert "several choices" in why_not("chat", attempts(DENIED), records, n=2)


@pytest.mark.parametrize(
    ("dialect", "app", "members", "why"),
    [
        ("responses", response(SEARCH, RM), {}, TOOL),
        ("responses", response(RM, SEARCH), {}, TOOL),
        ("responses", response(RM, store=True), {}, STORED),
        ("responses", response(REASONING, RM), {}, SIGNED),
        ("responses", response(PLAIN | {"encrypted_content": "c2ln"}, RM), {"store": False}, SIGNED),
        ("responses", response(REASONING, RM), {"store": False}, None),
        ("responses", response(PLAIN, RM), {}, None),
        ("messages", message({"type": "server_tool_use", "id": "s", "name": "web_search"}), {}, TOOL),
        ("messages", message({"type": "code_execution_tool_result", "tool_use_id": "s"}), {}, TOOL),
        ("messages", message(LS | {"caller": {"type": "code_execution_20250825"}}), {}, TOOL),
        ("messages", message(LS | {"caller": {"type": "direct"}}), {}, None),
        ("messages", message({"type": "redacted_thinking", "data": "c2ln"}), {}, SIGNED),
        ("messages", attempts([Think("Hm."), *DENIED]), {}, SIGNED),
        ("messages", attempts([RunAway(Think("Or not. "))]), {}, SIGNED),
        ("messages", message({"type": "thinking", "thinking": "", "signature": ""}), {}, None),
        ("gemini", candidates({"executableCode": {"code": "1"}}), {}, TOOL),
        ("gemini", candidates({"text": "Hm.", "thought": True, "thoughtSignature": "c2ln"}), {}, SIGNED),
        ("gemini", candidates({"text": "Hm.", "thought": True}), {}, None),
        ("interactions", attempts([Think("Hm."), *DENIED]), {}, SIGNED),
        ("chat", sending(chunk(reasoning_details=[{"signature": "c2ln"}]), CHAT_RM, DONE), {}, SIGNED),
        ("chat", sending(chunk(reasoning_details=[{"text": "Hm."}]), CHAT_RM, DONE), {}, None),
        ("chat", attempts(['{"a": 1}', *DENIED]), {"response_format": {"type": "json_object"}}, "JSON"),
        ("chat", attempts(["\n", *DENIED]), {"response_format": {"type": "json_object"}}, None),
    ],
)
def test_a_reply_that_is_bound_to_its_attempt_is_not_retried(dialect, app, members, why, records):
    detail = why_not(dialect, app, records, **members)
    assert why in detail if why else detail is None


def test_a_whole_reply_is_bound_only_by_what_outlasts_it(records):
    json_answer = {"response_format": {"type": "json_object"}}
    assert why_not("chat", attempts(['{"a": 1}', *DENIED]), records, False, **json_answer) is None
    assert (
        why_not("responses", JSONResponse({"output": [REASONING, RM], "store": True}), records, False) is None
    )
    assert TOOL in why_not("responses", JSONResponse({"output": [RM, SEARCH]}), records, False)


@pytest.mark.parametrize(
    ("dialect", "kind"), [("responses", "mcp"), ("messages", "mcp_toolset"), ("interactions", "mcp_server")]
)
def test_a_whole_reply_that_was_never_seen_may_have_run_an_mcp_tool(dialect, kind, records):
    request = request_for(dialect, False)
    request["tools"].append({"type": kind})
    app = in_turn(JSONResponse({"error": "error parsing tool call"}, 500))
    assert post(dialect, app, request, retries=1).status == 500 and app.runs == 1
    assert "may have run a tool" in records("guardmw.not_retried")[0].detail


def test_a_whole_reply_counts_as_held_until_the_retry_has_begun():
    async def later(scope, receive, send):
        held.append(middleware._engine.budget.total)
        await attempts(["Fine."])(scope, receive, send)

    held, first = [], attempts([" ".join(map(str, range(5000))), *DENIED])
    middleware = GuardMiddleware(in_turn(first, later), retries=1, deny_tools="rm")
    anyio.run(Exchange(request_for("chat", False)).run, middleware)
    assert held[0] > 20_000


def test_a_failed_attempts_calls_are_freed_once_the_retry_has_begun():
    async def later(scope, receive, send):
        async def measuring(message):
            await send(message)
            if b"response.output_text.done" in message.get("body", b""):
                gc.collect()
                kept.append(max(trace.size for trace in tracemalloc.take_snapshot().traces))

        await attempts(["Fine."])(scope, receive, measuring)

    kept, path = [], " ".join(map(str, range(40_000)))
    script = [Call("ls", {"path": path}), *DENIED]
    first = sending(*perform("responses", request_for("responses"), script, 9999))
    tracemalloc.start()
    try:
        post("responses", in_turn(first, later), retries=1, deny_tools="rm")
    finally:
        tracemalloc.stop()
    assert kept[0] < len(path)


@both_forms
def test_thinking_that_is_signed_over_the_note_is_left_out(stream):
    model = attempts(DENIED, [Think("List it."), "On it.", Call(*GOOD)])
    outcome = ask("messages", model, request_for("messages", stream), retries=1, deny_tools="rm")
    assert outcome.summary == ("On it.", [GOOD], "normal", []) and b"thinking" not in outcome.exchange.body


def test_thinking_is_kept_where_there_is_no_note_or_no_signature():
    second = attempts([Think("Again."), Call(*GOOD)], token_size=99)
    for first in attempts([Stall()]), message({"type": "thinking", "thinking": "", "signature": ""}):
        body = post(
            "messages", in_turn(first, second), retries=1, deny_tools="rm", first_token_timeout=0.1
        ).body
        assert b"/tmp" in body and b"Again." in body


REFUSAL = {"error": {"type": "invalid_request_error", "message": "cannot render 'my secret'"}}


@pytest.mark.parametrize(
    ("later", "settings", "outcomes"),
    [
        (attempts([Call(*GOOD)]), {}, [(2, "succeeded", None)]),
        (
            attempts([Call("ls", {})], [Call(*GOOD)]),
            {},
            [(2, "failed", "missing_member"), (3, "succeeded", None)],
        ),
        (attempts(DENIED), {}, [(2, "failed", "tool_denied"), (3, "failed", "tool_denied")]),
        (attempts(["So", Stall()]), {"total_timeout": 0.3}, [(2, "failed", "total_timeout")]),
        (
            sending(chunk(content="So"), event({"error": {"message": "busy"}})),
            {},
            [(2, "failed", "app_error")],
        ),
        (attempts(["So", Stall()]), {"client": {"leave_after": 2}}, [(2, "abandoned", None)]),
        (
            JSONResponse(REFUSAL, 400),
            {},
            [(2, "not_started", "the server answered 400: invalid_request_error")],
        ),
        (sending(b"{", 9, status=503), {}, [(2, "not_started", "the server answered 503")]),
        (
            sending(b"<html>", content_type="text/html"),
            {},
            [(2, "not_started", "the app gave no reply in the dialect")],
        ),
    ],
)
def test_each_retry_has_its_outcome_in_the_log(later, settings, outcomes, records):
    post("chat", in_turn(attempts(DENIED), later), retries=2, deny_tools="rm", stop_grace=0.01, **settings)
    assert [(one.attempt, one.outcome, one.detail) for one in records("guardmw.retry_ended")] == outcomes
    assert len(records("guardmw.retry")) == len(outcomes) and not records("guardmw.not_retried")


def test_the_servers_words_are_logged_only_with_the_arguments(records):
    app = in_turn(attempts(DENIED), JSONResponse(REFUSAL, 400))
    ask("chat", app, retries=1, deny_tools="rm", log_arguments=True)
    assert json.dumps(REFUSAL["error"]["message"]) in records("guardmw.retry_ended")[0].detail
