"""Under ENDING=auto a model's mistake goes back to the agent, as a call to a tool that nobody has."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardmw import Deny, GuardMiddleware
from guardmw.testing import Arguments, Call, OutOfTokens, RunAway, ScriptedModel
from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Calls, Item, Says, each_api, either_form
from tests.harness import DONE, Exchange, chunk, event, guard, hermes, piece, sending, sending_json, tool
from tests.recovering import GOOD, ask, attempts, both_forms, every_dialect, request_for
from tests.reliability.streams import PATHS, history_member
from tests.thinning import thinned

pytestmark = thinned("dialect", "stream")

BROKEN, CUT = '{"path": "/srv/"secret""}', '{"path": "/srv/secret'
CUT_IN_TEXT = hermes("rm", CUT)[: -len("}</tool_call>")]
DEEP = {"path": [[[["secret"]]]]}
LONG = {"path": " ".join(f"secret{number}" for number in range(300))}

# The script, the settings, the trip, and how the reply stops.
MISTAKES = {
    "malformed in the text": ([hermes("rm", BROKEN)], {}, "invalid_arguments", "normal"),
    "cut in the text": ([CUT_IN_TEXT, OutOfTokens()], {}, "incomplete_call", "cut"),
    "unfinished in the text": ([CUT_IN_TEXT], {}, "incomplete_call", "normal"),
    "too large in the text": ([hermes("rm", LONG)], {"max_tool_call_bytes": 500}, "tool_call_bytes", "cut"),
    "too large": ([Call("rm", LONG)], {"max_tool_call_bytes": 500}, "tool_call_bytes", "cut"),
    "too deep": ([Call("rm", DEEP)], {"max_depth": 3}, "depth", "cut"),
    "against the schema": (
        [Call("rm", {"file": "secret"})],
        {"validate_arguments": True},
        "schema",
        "normal",
    ),
}


def stand_in(calls, tool="rm"):
    [(name, arguments)] = calls
    assert re.fullmatch(r"guardmw_error_[a-z_]{1,50}", name)
    assert arguments.keys() == {"tool", "error"} and arguments["tool"] == tool
    assert "secret" not in arguments["error"]
    return name


def after_turns(dialect, names):
    """A request whose history has a call of each of these names, with its result."""
    request, history = request_for(dialect), []
    for number, name in enumerate(names):
        id, function = f"c{number}", {"name": name, "arguments": "{}"}
        history += {
            "chat": [
                {"role": "assistant", "tool_calls": [{"id": id, "function": function}]},
                {"role": "tool", "tool_call_id": id, "content": "No."},
            ],
            "ollama": [
                {"role": "assistant", "tool_calls": [{"function": function}]},
                {"role": "tool", "content": "No."},
            ],
            "responses": [
                {"type": "function_call", "call_id": id, **function},
                {"type": "function_call_output", "call_id": id, "output": "No."},
            ],
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": name, "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "No."}]},
            ],
            "interactions": [
                {"type": "function_call", "id": id, "name": name, "arguments": {}},
                {"type": "function_result", "call_id": id, "result": "No."},
            ],
            "gemini": [
                {"role": "model", "parts": [{"functionCall": {"name": name}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": name, "response": {}}}]},
            ],
        }[dialect]
    return request | {history_member(dialect): history}


@every_dialect
@both_forms
@pytest.mark.parametrize(("script", "options", "reason", "stop"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_handed_back_with_a_true_finish(dialect, stream, script, options, reason, stop):
    outcome = ask(dialect, attempts(["On it. ", *script]), request_for(dialect, stream), **options)
    stand_in(outcome.calls)
    assert (outcome.stop, outcome.exchange.reasons) == (stop, [reason])
    assert outcome.text.startswith("On it.") and f'"reason":"{reason}"'.encode() in outcome.exchange.body
    assert "handed back" in outcome.exchange.trips[0].detail


@each_api()
@pytest.mark.parametrize("repair", ["off", "on"])
@pytest.mark.parametrize(
    ("arguments", "finish", "name"),
    [
        (BROKEN, "calls", "invalid_syntax"),
        (CUT, "cut", "call_was_cut_write_less"),
        (CUT, "calls", "unfinished"),
    ],
)
def test_a_stand_in_takes_the_id_and_says_what_to_do(api, repair, arguments, finish, name):
    result = api.ask(Calls("rm", arguments, id="call_7"), finish=finish, repair=repair)
    seen = api.read(result)
    assert name in stand_in(seen.calls) and (seen.ids, seen.finish) == (["call_7"], finish)
    assert b"secret" not in result.body


@every_dialect
@both_forms
def test_an_undeclared_tool_is_handed_back_without_its_name(dialect, stream):
    model = attempts([Call("secret_tool", {"path": "secret"})])
    outcome = ask(dialect, model, request_for(dialect, stream), allow_tools="declared")
    assert "no_such_tool" in stand_in(outcome.calls, tool=None) and outcome.stop == "normal"


@every_dialect
def test_a_call_that_goes_in_circles_is_handed_back(dialect):
    outcome = ask(dialect, attempts([Call("rm", {})]), after_turns(dialect, ["rm"] * 2), max_repeated_turns=2)
    assert "something_else" in stand_in(outcome.calls)


def test_a_loop_is_handed_back_only_if_it_is_inside_a_call():
    assert "repeating" in stand_in(ask("chat", attempts([Call("rm", CUT), RunAway(Arguments("ab"))])).calls)
    assert ask("chat", attempts([RunAway("ab")])).summary[1:] == ([], "cut", ["repetition"])


@every_dialect
@both_forms
def test_the_other_calls_and_the_usage_go_out_around_a_stand_in(dialect, stream):
    script = [Call(*GOOD), Call("rm", {"file": "secret"}), Call("ls", {"path": "/"})]
    request = request_for(dialect, stream, stream_options={"include_usage": True})
    outcome = ask(dialect, attempts(script), request, validate_arguments=True)
    first, middle, last = outcome.calls
    assert (first, last, outcome.stop) == (GOOD, ("ls", {"path": "/"}), "normal") and stand_in([middle])
    assert outcome.usage == ask(dialect, attempts(script), request).usage


@each_api()
def test_several_mistakes_are_one_trip(api, records):
    result = api.ask(Calls("rm", BROKEN), Calls("ls", BROKEN, id="call_2"))
    assert [arguments["tool"] for _, arguments in api.read(result).calls] == ["rm", "ls"]
    assert (len(result.trips), len(records("guardmw.withheld_call"))) == (1, 1)


@each_api()
@pytest.mark.parametrize("fault", [Calls("rm", BROKEN, id="call_2"), Says(hermes("rm", BROKEN))])
def test_under_release_reply_only_the_stand_in_goes(api, fault):
    stand_in(api.read(api.ask(Calls("ls", '{"a": 1}'), fault, release="reply", format="hermes")).calls)


def test_a_malformed_call_stays_in_the_text_and_is_forgiven_once_corrected():
    broken = hermes("rm", BROKEN)
    seen = CHAT.read(CHAT.ask(Says(broken), format="hermes"))
    assert seen.text == broken and stand_in(seen.calls)
    corrected = {"path": '/srv/"secret"'}
    result = CHAT.ask(Says(broken, hermes("rm", corrected)), format="hermes")
    assert (CHAT.read(result).calls, result.reasons) == ([("rm", corrected)], [])


@pytest.mark.parametrize(
    "rest",
    [[hermes("rm", {"path": "/tmp/other"})], [hermes("ls", BROKEN), hermes("ls", {"path": "/srv/secret"})]],
    ids=["the same tool on another file", "another call is corrected"],
)
def test_a_malformed_call_is_not_forgiven_for_another(rest):
    calls = CHAT.read(CHAT.ask(Says(hermes("rm", BROKEN), *rest), format="hermes")).calls
    assert len(calls) == 2 and stand_in(calls[1:])


def test_prose_about_the_markup_gets_no_stand_in():
    outcome = ask("chat", attempts(["Write <function=name> to call a tool."]), format="qwen3_coder")
    assert (outcome.calls, outcome.exchange.reasons) == ([], [])


@pytest.mark.parametrize(
    ("api", "finish"), [(CHAT, "content_filter"), (CHAT, "error"), (MESSAGES, "refusal")]
)
def test_a_call_that_a_filter_cut_is_not_blamed_on_its_length(api, finish):
    result = api.ask(Calls("rm", CUT), finish=finish)
    assert (api.read(result).calls, result.reasons) == ([], ["incomplete_call"])
    assert finish.encode() in result.body


def test_a_tool_that_the_server_runs_gives_the_client_no_choice():
    request = request_for("messages")
    request["tools"][1:] = [{"type": "web_fetch_20250910", "name": "web_fetch"}]
    assert ask("messages", attempts([Call("rm", CUT), OutOfTokens()]), request).calls == []


def test_a_copy_of_a_stand_in_is_checked_where_no_guard_would_send_one():
    copy = Calls("guardmw_error_call_was_cut_write_less", '{"path": "/"}')
    view = CHAT.ask(copy, request={"tools": [tool("ls")]}, allow_tools="ls").chat
    assert (view.calls, view.error["code"]) == ([], "tool_denied")


def test_a_stand_in_for_a_call_with_no_name_has_an_id_that_mistral_takes():
    script = ['[TOOL_CALLS][{"arguments": {"path": "/sr', OutOfTokens()]
    [entry] = ask("chat", attempts(script), format="mistral").exchange.chat.entries
    assert re.fullmatch(r"[A-Za-z0-9]{9}", entry["id"])


@pytest.mark.parametrize("name", ['rm(path="secret', "rm<arg_key>path</arg_key><arg_value>secret"])
def test_no_record_has_the_values_that_a_server_left_in_a_name(name, records):
    CHAT.ask(Calls(name, "{"), finish="cut")
    [trip] = records("guardmw.trip")
    assert (trip.tool, trip.withheld) == ("rm…", ["rm…"])


@pytest.mark.parametrize("reason", ["MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL"])
@both_forms
def test_geminis_malformed_finishes_are_handed_back(reason, stream):
    candidate = {"index": 0, "finishReason": reason, "finishMessage": "Malformed: rm(secret"}
    reply = {"candidates": [candidate]}
    outcome = ask(
        "gemini", sending(event(reply)) if stream else sending_json(reply), request_for("gemini", stream)
    )
    assert stand_in(outcome.calls, tool=None) and outcome.stop == "normal"
    assert b"secret" not in outcome.exchange.body and b"thoughtSignature" in outcome.exchange.body


def test_a_stand_in_keeps_the_signature_that_the_next_request_needs_and_nothing_else():
    members = {"extra_content": {"google": {"thought_signature": "c2ln"}}, "parsed": {"path": "secret"}}
    result = CHAT.ask(Calls("rm", BROKEN, members=members))
    assert (
        result.chat.entries[0]["extra_content"] == members["extra_content"] and b"secret" not in result.body
    )

    part = {"functionCall": {"name": "cp", "args": {"a": "secret"}}, "thoughtSignature": "c2ln"}
    app = sending(
        event({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})
    )
    body = ask("gemini", app, allow_tools="declared").exchange.body
    assert b'"thoughtSignature":"c2ln"' in body and b"secret" not in body


@either_form
def test_a_stand_in_is_a_plain_function_call_in_the_withheld_items_place(stream):
    result = RESPONSES.ask(Calls("rm", BROKEN, members={"namespace": "files"}), stream=stream)
    [item] = RESPONSES.reply(result)["output"]
    assert item["id"] == "item_0" and "namespace" not in item

    custom = {"type": "custom_tool_call", "id": "ctc_1", "call_id": "c", "name": "rm", "input": "secret"}
    result = RESPONSES.ask(Item(custom | {"status": "incomplete"}), stream=stream, finish="cut")
    [item] = RESPONSES.reply(result)["output"]
    assert (item["type"], item["call_id"]) == ("function_call", "c") and b"secret" not in result.body


def test_a_stream_that_ends_without_a_finish_gets_one():
    view = guard(sending(chunk(role="assistant"), piece(CUT, "rm", id="c"), DONE)).chat
    assert stand_in(view.calls) and (view.finish, view.note["reason"]) == ("tool_calls", "incomplete_call")


@pytest.mark.parametrize(
    "members",
    [
        {"tools": [tool("rm")]},
        {"tool_choice": {"type": "function", "function": {"name": "rm"}}},
        {"tool_choice": "none"},
        {"n": 2},
    ],
    ids=["one tool", "a named tool", "no tool", "two choices"],
)
def test_a_client_that_need_not_go_by_the_name_gets_no_stand_in(members):
    cut = CHAT.ask(Calls("rm", CUT), finish="cut", request=members).chat
    assert (cut.calls, cut.finish) == ([], "length")
    assert CHAT.ask(Calls("rm", BROKEN), request=members).chat.error["code"] == "invalid_arguments"


@pytest.mark.parametrize(
    "options", [{"deny_tools": "rm"}, {"allow_tools": "ls"}, {"on_call": lambda call: Deny("no")}]
)
def test_a_refusal_is_never_handed_back(options):
    view = CHAT.ask(Calls("rm", '{"a": 1}'), **options).chat
    assert (view.calls, view.error["code"]) == ([], "tool_denied")


@every_dialect
@pytest.mark.parametrize(
    "mistake", ["malformed in the text", "cut in the text", "too large", "against the schema"]
)
@thinned
def test_the_fourth_mistake_in_a_row_is_a_final_error(dialect, mistake):
    script, options, reason, _ = MISTAKES[mistake]
    name = stand_in(ask(dialect, attempts(script), **options).calls)
    stand_in(ask(dialect, attempts(script), after_turns(dialect, [name, "ls", name, name]), **options).calls)
    request = after_turns(dialect, [name] * 3)
    assert ask(dialect, attempts(script), request, **options).summary[1:] == ([], "error", [reason])
    assert ask(dialect, attempts(script), request | {"stream": False}, **options).exchange.status == 400


def test_turns_count_when_the_agent_records_them_under_a_name_of_its_own():
    request = after_turns("chat", ["invalid"] * 3)
    for message in request["messages"][::2]:
        message["tool_calls"][0]["function"]["arguments"] = (
            '{"tool": "guardmw_error_call_was_cut_write_less"}'
        )
    assert ask("chat", attempts([Call("rm", BROKEN)]), request).stop == "error"


def test_a_search_for_stand_ins_is_none():
    request = after_turns("chat", ["ls"] * 3)
    for message in request["messages"][::2]:
        message["tool_calls"][0]["function"]["arguments"] = '{"path": "guardmw_error_*.log"}'
    assert stand_in(ask("chat", attempts([Call("rm", BROKEN)]), request).calls)


@every_dialect
def test_a_second_guard_lets_a_stand_in_pass(dialect):
    inner = GuardMiddleware(attempts([hermes("rm", BROKEN)]), format="hermes")
    strict = {"allow_tools": "ls", "validate_arguments": True, "on_call": lambda call: Deny("no")}
    outcome = ask(dialect, inner, format="none", **strict)
    assert stand_in(outcome.calls) and outcome.exchange.reasons == []


@every_dialect
@pytest.mark.parametrize("mistake", ["malformed in the text", "too large", "against the schema"])
def test_asking_again_comes_first_and_handing_back_after_it(dialect, mistake):
    script, options, reason, _ = MISTAKES[mistake]
    assert ask(dialect, attempts(script, [Call(*GOOD)]), retries=1, **options).summary[1:] == (
        [GOOD],
        "normal",
        [],
    )

    outcome = ask(dialect, model := attempts(script), retries=1, **options)
    assert stand_in(outcome.calls) and (len(model.replies), outcome.exchange.reasons) == (2, [reason])

    async def refusing_the_retry(scope, receive, send):
        is_retry = b"x-guardmw-attempt" in dict(scope["headers"])
        await (sending_json({}, status=400) if is_retry else attempts(script))(scope, receive, send)

    stand_in(ask(dialect, refusing_the_retry, retries=1, **options).calls)


NAMES = st.sampled_from(["write", "call", "cut", "less", "rm", "syntax", "tool", "repeat", "Read", "schema"])
VALUES = st.recursive(
    st.text(max_size=6).map("secret{}".format),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3).map("secret{}".format), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=50)
@given(st.data(), st.sampled_from(["chat", "responses", "messages", "gemini", "ollama"]), st.booleans())
def test_no_stand_in_has_a_models_value_or_a_tools_name(data, dialect, stream):
    declared = data.draw(st.lists(NAMES, min_size=2, max_size=4, unique=True))
    name = data.draw(st.sampled_from([*declared, "secret_tool"]))
    whole = json.dumps({"secret": data.draw(VALUES)})
    at = data.draw(st.integers(1, len(whole) - 1))
    arguments, rest = data.draw(
        st.sampled_from(
            [(whole[:at], [OutOfTokens()]), (whole[:at], []), (whole[:at] + '"}{]"' + whole[at:], [])]
        )
    )
    is_structured = dialect in ("chat", "responses") and data.draw(st.booleans())
    step = (
        Call(name, arguments) if is_structured else f'<tool_call>{{"name": "{name}", "arguments": {arguments}'
    )
    request = json.dumps(request_for(dialect, stream))
    request = json.loads(request.replace('"rm"', '"first"').replace('"ls"', '"second"'))
    tools = request["tools"][0].get("functionDeclarations", request["tools"])
    tools[:] = [json.loads(json.dumps(tools[0]).replace("first", one)) for one in declared]

    outcome = ask(dialect, ScriptedModel(step, *rest), request, allow_tools="declared")

    [(sent_name, sent)] = outcome.calls
    assert sent_name.startswith("guardmw_error_") and len(sent_name) <= 64 and name.lower() not in sent_name
    assert sent["tool"] in (name, None) and "secret" not in json.dumps(sent)


def test_front_ends_get_no_stand_in():
    exchange = Exchange(request_for("ag-ui"), PATHS["ag-ui"])
    result = guard(attempts([Call("rm", CUT), OutOfTokens()]), exchange, routes="/ag-ui=ag-ui")
    assert result.reasons == ["incomplete_call"] and b"guardmw_error" not in result.body
