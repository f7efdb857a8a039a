"""What RETRIES alone asks again about: all that ends an agent's work, though it breaks no limit."""

import json

import anyio
import pytest
from starlette.responses import JSONResponse

from guardmw import GuardMiddleware, ToolCall
from guardmw.testing import Call, Crash, Drop, OutOfTokens, RunAway, Stall, Think
from tests.harness import DONE, ChatView, Exchange, chunk, event, guard, hermes, sending
from tests.recovering import GOOD, ask, attempts, both_forms, every_dialect, in_turn, request_for
from tests.reliability.clock import Clock
from tests.reliability.readers import read, whole_calls
from tests.reliability.streams import PATHS, media_type_of, perform
from tests.thinning import thinned

pytestmark = thinned("dialect", "stream")

USER = {"role": "user", "content": "Hi"}
PAST_CALL = {"id": "c", "function": {"name": "ls", "arguments": "{}"}}
RESULT = [
    {"role": "assistant", "tool_calls": [PAST_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "a"},
]
CUT = hermes("rm", {"path": "/srv/app/cache"})[:-22]
PARSER_ERROR = "error parsing tool call: raw='/srv/app'"

# The reason, and the script of a first attempt.
CAUSES = {
    "cut_call": [CUT, OutOfTokens()],
    "idle_timeout": ["So", Stall()],
    "upstream_lost": [CUT, Crash()],
    "only_reasoning": ["<think>Now list it.</think>\n"],
    "empty_reply": [],
    "unparsed_call": ['[TOOL_CALLS]rm[ARGS]{"path": "/srv/app"}'],
    "undeclared_tool": [Call("list_files", {"path": "/srv/app"})],
    "missing_member": [Call("rm", {"depth": 1})],
    "repetition": [RunAway("Let me see. ")],
}
SETTINGS = {"idle_timeout": 0.1, "max_repetition_bytes": 256}


def reasons(records):
    return [record.reason for record in records("guardmw.retry")]


def note_after(first, request=None, **settings):
    model = attempts(first, [Call(*GOOD)])
    ask("chat", model, request, retries=1, **settings)
    return model.replies[1].request["messages"][-1]["content"].removeprefix("Hi\n\n")


def is_retried(script, request=None, dialect="chat", **settings):
    ask(dialect, model := attempts(script), request, retries=1, **settings)
    return len(model.replies) == 2


@every_dialect
@both_forms
@pytest.mark.parametrize("reason", CAUSES)
def test_each_cause_gets_a_second_attempt(dialect, stream, reason, records):
    if not stream and reason in ("idle_timeout", "upstream_lost", "repetition"):
        pytest.skip("the scripted model would send nothing")
    model = attempts(CAUSES[reason], [Call(*GOOD)])
    outcome = ask(dialect, model, request_for(dialect, stream), retries=1, **SETTINGS)
    assert outcome.summary[1:] == ([GOOD], "normal", []) and outcome.exchange.error is None
    assert reasons(records) == [reason] and "/srv" not in json.dumps(model.replies[1].request)


@pytest.mark.parametrize("reason", CAUSES)
@pytest.mark.parametrize("later", ["fails too", "is refused"])
def test_a_retry_that_does_not_help_leaves_the_reply_as_it_would_have_been(reason, later):
    single = ask("chat", attempts(CAUSES[reason]), **SETTINGS)
    app = in_turn(model := attempts(CAUSES[reason]), model if later == "fails too" else JSONResponse({}, 429))
    outcome = ask("chat", app, retries=2, **SETTINGS)
    assert outcome.summary[1:] == single.summary[1:] and outcome.text.startswith(single.text[:200])
    assert (outcome.exchange.complete, type(outcome.exchange.error)) == (
        single.exchange.complete,
        type(single.exchange.error),
    )
    assert app.runs == (3 if later == "fails too" else 2)


@every_dialect
@both_forms
@pytest.mark.parametrize("silence", ["empty_reply", "only_reasoning"])
def test_a_failed_call_stands_if_the_last_attempt_has_no_answer(dialect, stream, silence):
    def ending(first):
        model = attempts(first, CAUSES[silence])
        return ask(dialect, model, request_for(dialect, stream), retries=2, deny_tools="rm")

    [(name, _)] = ending(CAUSES["undeclared_tool"]).calls
    assert name.startswith("guardmw_error_")
    assert ending([Call("rm", {"path": "a"})]).stop == "error"


@pytest.mark.parametrize("reason", sorted(CAUSES.keys() - {"repetition"}))
def test_a_request_without_tools_has_none_of_these_faults(reason):
    assert not is_retried(CAUSES[reason], request_for("chat") | {"tools": []}, **SETTINGS)


def breaking_off(chunks, fault, dialect):
    """An app that sends these chunks, and then has this fault."""

    async def app(scope, receive, send):
        async def until_the_end(message):
            if message.get("more_body") or "status" in message or fault in ("end", "parser"):
                await send(message)

        error = {"error": {"message": PARSER_ERROR}, "type": "error", "event_type": "error"}
        last = json.dumps(error).encode() + b"\n" if dialect == "ollama" else event(error)
        await sending(*chunks, *[last] * (fault == "parser"), content_type=media_type_of(dialect))(
            scope, receive, until_the_end
        )
        if fault == "raise":
            raise ConnectionError
        while fault == "stall" and (await receive())["type"] != "http.disconnect":
            pass

    return app


def play(dialect, app, fault):
    exchange = Exchange(request_for(dialect), PATHS[dialect])
    timers = {"idle_timeout": 0.14, "first_token_timeout": 0.14} if fault == "stall" else {}
    middleware = GuardMiddleware(app, format="hermes", retries=1, max_repetition_bytes=256, **timers)
    with pytest.MonkeyPatch.context() as patch:
        Clock("asyncio", patch).run(lambda: exchange.run(middleware))  # which passes over such short waits
    assert middleware._engine.budget.total == 0
    return exchange.body


@every_dialect
@pytest.mark.parametrize("fault", ["raise", "end", "stall", "parser"])
def test_a_fault_at_every_event_of_a_first_attempt_is_recovered_from(dialect, fault):
    first, second = (
        [*perform(dialect, request_for(dialect), ["On it. ", hermes("ls", {"path": path})], 20)]
        for path in ("/srv/app/cache", "/tmp")
    )
    for at in range(1 + next(at for at, data in enumerate(first) if b"/tool" in data or b'call>"' in data)):
        for half in [[]] if fault == "parser" else [[], [first[at][:15]]]:
            app = in_turn(breaking_off([*first[:at], *half], fault, dialect), sending(*second))
            view = read(dialect, play(dialect, app, fault))
            assert (view.first.text, whole_calls(view), view.first.stop) == ("On it. ", [GOOD], "normal"), at


@pytest.mark.parametrize("reason", sorted(CAUSES.keys() - {"idle_timeout", "repetition"}))
@pytest.mark.parametrize("fault", ["raise", "end", "stall", "parser"])
def test_a_fault_at_every_event_of_the_retry_lets_no_half_call_out(reason, fault):
    alone = ask("chat", attempts(CAUSES[reason])).calls
    second = [*perform("chat", request_for("chat"), ["Now ", Call(*GOOD)], 9)]
    for at in range(len(second) + 1):
        if fault != "parser" or at < len(second):
            app = in_turn(attempts(CAUSES[reason]), breaking_off(second[:at], fault, "chat"))
            calls = ChatView(play("chat", app, fault)).calls
            is_stand_in = [name.startswith("guardmw_error") for name, _ in calls] == [True]
            assert (calls in ([], [GOOD]) or is_stand_in) if at else calls == alone


@every_dialect
@pytest.mark.parametrize("size", [0, 40])
def test_a_whole_reply_that_breaks_off_is_asked_for_again(dialect, size, records):
    async def lost(scope, receive, send):
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": document[:size], "more_body": True})
        raise ConnectionError

    [document] = perform(dialect, request := request_for(dialect, False), [Call("rm", {"path": "a"})], 9)
    outcome = ask(dialect, in_turn(lost, attempts([Call(*GOOD)])), request, retries=1)
    assert (outcome.summary, reasons(records)) == (("", [GOOD], "normal", []), ["upstream_lost"])


def test_a_server_that_is_silent_before_its_headers_is_asked_twice_more():
    async def silent(scope, receive, send):
        while (await receive())["type"] != "http.disconnect":
            pass

    app = in_turn(silent, silent, attempts([Call(*GOOD)]))
    assert ask("chat", app, retries=2, first_token_timeout=0.05).summary == ("", [GOOD], "normal", [])
    assert ask("chat", app := in_turn(silent), retries=2, first_token_timeout=0.05).exchange.status == 504
    assert app.runs == 3


ROUND = "Let me check the file first. "


@every_dialect
def test_the_client_reads_only_the_first_rounds_of_a_loop_that_is_retried(dialect):
    model = attempts([RunAway(ROUND)], ["On it.", Call(*GOOD)])
    outcome = ask(dialect, model, retries=1, max_repetition_bytes=2048)
    assert outcome.calls == [GOOD] and outcome.text.endswith("\n\nOn it.")
    assert 4 <= outcome.text.count(ROUND) <= 7


@every_dialect
@pytest.mark.parametrize("rest", [["Done."], [Call(*GOOD)], [OutOfTokens()], [RunAway(ROUND)]], ids=repr)
def test_rounds_that_were_held_go_out_unless_the_attempt_is_retried(dialect, rest):
    script, limit = ["É" + ROUND * 12, *rest], {"max_repetition_bytes": 1024}
    outcome = ask(dialect, in_turn(attempts(script), JSONResponse({}, 429)), retries=1, **limit)
    assert outcome.summary == ask(dialect, attempts(script), **limit).summary


def test_an_accident_gets_no_note():
    assert note_after(["So", Drop()]) == "Hi"


@every_dialect
@both_forms
def test_the_servers_own_parser_error_as_a_status_is_retried(dialect, stream, records):
    model, refuse = attempts([Call("rm", {})], [Call(*GOOD)]), JSONResponse({"error": PARSER_ERROR}, 500)
    outcome = ask(dialect, in_turn(refuse, model, refuse, model), request_for(dialect, stream), retries=3)
    assert outcome.summary == ("", [GOOD], "normal", [])
    assert reasons(records) == ["parser_failed", "missing_member", "parser_failed"]
    assert [reply.headers["x-guardmw-attempt"] for reply in model.replies] == ["2", "4"]
    assert "could not be parsed" in (sent := json.dumps(model.replies[0].request)) and "/srv" not in sent


def test_a_parser_that_keeps_failing_is_not_tried_again_by_the_sdks():
    exchange = ask("chat", app := in_turn(JSONResponse({"error": PARSER_ERROR}, 500)), retries=2).exchange
    assert (app.runs, exchange.status, exchange.json) == (3, 500, {"error": PARSER_ERROR})
    assert exchange.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    "app",
    [
        JSONResponse({"error": "out of memory"}, 500),
        sending(chunk(content="So"), event({"error": {"message": "overloaded"}})),
        sending(chunk(content=hermes("rm", "{]")), event({"error": {"message": "overloaded"}})),
        sending(chunk(content=CUT), chunk("content_filter"), DONE),
        sending(chunk(content=[{"type": "text", "text": "It is 4."}]), chunk("stop"), DONE),
        sending(chunk(content=hermes(*GOOD))),
    ],
    ids=["500", "error", "error after a slip", "filter", "content in parts", "a whole call and no finish"],
)
def test_other_errors_and_answers_are_left_to_the_client(app):
    guarded = guard(counted := in_turn(app), request_for("chat"), format="hermes", retries=1)
    alone = guard(app, request_for("chat"), format="hermes")
    assert (counted.runs, guarded.status, guarded.reasons) == (1, alone.status, alone.reasons)
    assert guarded.body.count(b'"name"') == alone.body.count(b'"name"')


def test_a_prompt_that_gemini_blocks_is_not_sent_again():
    app = in_turn(sending(event({"promptFeedback": {"blockReason": "SAFETY"}})))
    anyio.run(Exchange(request_for("gemini"), PATHS["gemini"]).run, GuardMiddleware(app, retries=1))
    assert app.runs == 1


@pytest.mark.parametrize("settings", [{}, {"reasoning": "split"}], ids=["kept", "split"])
@pytest.mark.parametrize(
    ("script", "retried"),
    [
        ([Think("Hm.")], True),
        ([Think("Hm."), "\n\n"], True),
        ([Think("Hm, and"), OutOfTokens()], True),
        (["<think>Hm, and", OutOfTokens()], True),
        (["<think>Hm.</think>"], True),
        (["<think>Hm.</think>Done."], False),
        (["Done. <thinking>Was that all?</thinking>"], False),
        (["[thinking] Done."], False),
        (["[THINK]Hm.[/THINK]"], True),
        ([Think("Hm."), "Done."], False),
        ([], False),
    ],
)
def test_after_a_result_only_reasoning_is_retried_and_silence_is_not(script, retried, settings):
    assert is_retried(script, request_for("chat", messages=[USER, *RESULT]), **settings) == retried


def test_silence_is_retried_after_a_users_message_or_a_note():
    assert is_retried([], request_for("chat", messages=[USER, *RESULT, USER]))
    model = attempts([Call("rm", {})], [], [Call(*GOOD)])
    assert ask("chat", model, request_for("chat", messages=[USER, *RESULT]), retries=2).calls == [GOOD]


@pytest.mark.parametrize(
    ("text", "retried"),
    [
        (f"On it.\n{hermes(*GOOD)}", True),
        (f"{'Well. ' * 20}{' '.join(map(str, range(999)))}\n{hermes(*GOOD)}", True),
        (f"A call looks like this:\n```xml\n{hermes(*GOOD)}\n```\nShall I make it?", False),
        (f"<think>{hermes(*GOOD)} would not do.</think>It is 4.", False),
        (hermes("another_programs_tool", {}), False),
    ],
    ids=["leaked", "after long prose", "quoted", "a draft", "undeclared"],
)
def test_a_call_that_is_only_quoted_has_not_leaked(text, retried):
    assert is_retried([text], format="none") == retried


def with_tools(**schemas):
    functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    return request_for("chat") | {"tools": [{"type": "function", "function": one} for one in functions]}


@pytest.mark.parametrize("settings", [{}, {"allow_tools": "declared"}])
def test_the_note_names_the_nearest_tools_that_are_allowed_and_not_the_models(settings):
    request = with_tools(bash={}, grep={}, read_files={}, read_file={}, ls={}, write_file={}, find_file={})
    note = note_after([Call("open_read_file<|im_end|>", {})], request, deny_tools="read_files", **settings)
    assert note.endswith("The nearest names are: read_file, find_file, write_file.") and "open" not in note


@both_forms
@pytest.mark.parametrize("call", [hermes, Call], ids=["raw", "structured"])
def test_another_tool_than_the_one_named_is_retried(stream, call):
    request = request_for("chat", stream, tool_choice={"type": "function", "function": {"name": "ls"}})
    assert note_after([call("rm", {"path": "a"})], request).endswith(" Call ls.")


EDIT = {"properties": {"old": {}, "new": {}}, "required": ["old", "new"]}
EDITS = {
    "$defs": {"edit": EDIT},
    "properties": {
        "edits": {"items": {"$ref": "#/$defs/edit"}},
        "last": {"anyOf": [EDIT, {"type": "null"}]},
        "either": {"anyOf": [EDIT, {"type": "object"}]},
    },
    "allOf": [{"required": ["path"]}],
}


def test_the_note_names_the_missing_members_at_any_depth():
    arguments = {"edits": [{"old": 1, "new": 2}, {"old": 1}, {"old": 1}], "last": {"new": 1}, "either": {}}
    note = note_after([Call("edit", arguments)], with_tools(edit=EDITS))
    assert "Your call to edit was incomplete: it lacks the required path, edits.new, last.old." in note


@pytest.mark.parametrize(
    "schema",
    [
        {"required": "path"},
        {"required": [1, None], "properties": [], "allOf": 1},
        {"$ref": "#", "required": []},
        {"properties": {"required": {"type": "string"}}},
    ],
)
def test_a_schema_that_is_junk_requires_nothing(schema):
    assert ask("chat", model := attempts([Call("ls", {})]), with_tools(ls=schema), retries=1).calls == [
        ("ls", {})
    ]
    assert len(model.replies) == 1


def test_a_member_with_a_default_is_not_missing():
    schema = {"properties": {"depth": {"default": 1}}, "required": ["depth"]}
    assert not is_retried([Call("ls", {})], with_tools(ls=schema))


def test_what_a_repair_or_the_hook_puts_right_is_not_retried():
    def rename(call):
        return ToolCall("sandboxed", {}, call.id, call.model, call.path, call.request_id)

    assert not is_retried([Call("LS", {"Path": "a"})])
    assert not is_retried([Call("rm", {})], on_call=rename)
