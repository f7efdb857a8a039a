"""Repairs as a client and an operator see them. tests/parsers/repair has what is repaired."""

import json
import threading

import pytest

from guardmw.core.calls import repairs
from guardmw.parsers.repair.syntax import read_call_in_name
from guardmw.testing import Call, OutOfTokens
from tests.core.counting import assert_linear
from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Calls, Says, each_api, pieces
from tests.harness import DATA, DONE, chat_request, event, guard, hermes, piece, sending, tool
from tests.parsers.repair.cases import CASES as SLIPS
from tests.recovering import (
    GOOD,
    SCHEMA,
    ask,
    attempts,
    both_forms,
    both_kinds_of_call,
    every_dialect,
    request_for,
)
from tests.thinning import thinned

WIRE = [json.loads(line) for line in (DATA / "wire-repairs.jsonl").read_text(encoding="utf-8").splitlines()]
SLOPPY = "{'path': '/tmp',}"
each_release = pytest.mark.parametrize("release", ["call", "reply", "stream"])


def in_text(arguments, name="ls"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def expected_calls(case):
    return [(call["name"], call["arguments"]) for call in case["calls"]]


def repaired(records):
    return [(record.tool, record.kind) for record in records("guardmw.repaired")]


@each_release
@pytest.mark.parametrize("case", WIRE, ids=lambda case: case["id"])
def test_a_server_s_calls(case, release, records):
    app = sending(*(DONE if data == "[DONE]" else event(data) for data in case["events"]))
    result = guard(app, case["request"], release=release, repair="on")
    assert (result.reasons, result.chat.calls, result.chat.finish) == (
        [],
        expected_calls(case),
        case["finish"],
    )
    assert len(repaired(records)) == (case["id"] != "wire/null-arguments")  # that needs none


@both_forms
@pytest.mark.parametrize("api", [CHAT, RESPONSES], ids=["chat", "responses"])
@pytest.mark.parametrize("case", WIRE, ids=lambda case: case["id"])
def test_a_server_s_calls_in_other_forms(case, api, stream):
    deltas = [data["choices"][0]["delta"] for data in case["events"][:-1]]
    functions = [entry["function"] for delta in deltas for entry in delta.get("tool_calls", ())]
    call = Calls(functions[0]["name"], *(function["arguments"] for function in functions[1:]))
    tools = [
        tool if api is CHAT else {"type": "function", **tool["function"]} for tool in case["request"]["tools"]
    ]
    result = api.ask(call, stream=stream, request={"tools": tools}, repair="on")
    assert api.read(result).calls == expected_calls(case)


@each_api()
@pytest.mark.parametrize("case", SLIPS, ids=lambda case: case["id"])
@thinned
def test_calls_in_text(api, case, records):
    functions = [tool["function"] for tool in case["tools"]]
    tools = {
        CHAT: case["tools"],
        RESPONSES: [{"type": "function", **function} for function in functions],
        MESSAGES: [
            {"name": function["name"], "input_schema": function["parameters"]} for function in functions
        ],
    }[api]
    result = api.ask(
        Says(*pieces(case["text"])), request={"tools": tools}, format=case["format"], repair="on"
    )
    seen = api.read(result)
    assert (seen.calls, seen.text.strip(), seen.finish) == (expected_calls(case), case["content"], "calls")
    assert len(repaired(records)) == len(case["calls"])


@every_dialect
@both_forms
@each_release
def test_each_kind_is_one_record_without_values(dialect, stream, release, records):
    model = attempts([in_text("{'Path': '/srv/secret', 'depth': '2'}", "LS")])
    outcome = ask(dialect, model, request_for(dialect, stream), repair="on", release=release)
    assert outcome.summary == ("", [("ls", {"path": "/srv/secret", "depth": 2})], "normal", [])
    assert repaired(records) == [("ls", "syntax"), ("ls", "types"), ("ls", "names")]
    assert "secret" not in "".join(record.getMessage() for record in records("guardmw.repaired"))


@each_api()
def test_a_cut_call_is_never_repaired(api, records):
    for end in range(1, len(SLOPPY) + 1):
        result = api.ask(Calls("ls", SLOPPY[:end]), finish="cut", repair="on", ending="finish")
        assert api.read(result).calls == []
        result = api.ask(Calls("ls", SLOPPY[:end]), finish="cut")
        assert [name for name, _ in api.read(result).calls] == ["guardmw_error_call_was_cut_write_less"]
    assert repaired(records) == []


@pytest.mark.parametrize("pattern", ["LS", "ls", "functions.*"])
def test_a_name_is_denied_if_either_spelling_is(pattern):
    model = attempts([in_text("{}", "functions.ls" if "*" in pattern else "LS")])
    assert ask("chat", model, repair="on", deny_tools=pattern).summary[1:] == ([], "error", ["tool_denied"])


def test_policy_and_the_schema_see_the_result():
    model = attempts([in_text('{"Path": "/tmp"}', "LS")])
    assert ask("chat", model, repair="on", allow_tools="declared", validate_arguments=True).calls == [GOOD]


@pytest.mark.parametrize(
    "part", [lambda text: Calls("ls", *pieces(text)), lambda text: Says(*pieces(in_text(text)))]
)
@pytest.mark.parametrize(
    ("arguments", "settings", "reason"),
    [
        ("{'a': " + "\\n" * 200 + "1}", {"max_tool_call_bytes": 300}, "tool_call_bytes"),
        ("{'a': [[[[1]]]]}", {"max_depth": 4}, "depth"),
    ],
)
def test_limits_count_the_text_as_written(part, arguments, settings, reason):
    assert CHAT.ask(part(arguments), format="hermes", repair="on").reasons == []
    assert CHAT.ask(part(arguments), format="hermes", repair="on", **settings).reasons == [reason]


def test_a_sloppy_echo_is_left_out_and_logged(records):
    assert ask("chat", attempts([hermes(*GOOD), in_text(SLOPPY)]), repair="on").calls == [GOOD]
    assert [record.tool for record in records("guardmw.withheld_call")] == ["ls"]


@pytest.mark.parametrize("call", [hermes, Call], ids=["raw", "structured"])
@pytest.mark.parametrize(
    "echo",
    [
        ("LS", {"path": "/", "depth": 2}),
        ("ls", {"Path": "/", "depth": 2}),
        ("ls", {"path": "/", "depth": "2"}),
    ],
)
def test_no_kind_of_repair_makes_a_tool_run_twice(call, echo, records):
    first = ("ls", {"path": "/", "depth": 2})
    assert ask("chat", attempts([call(*first), call(*echo)]), repair="on").calls == [first]
    assert ([record.tool for record in records("guardmw.withheld_call")], repaired(records)) == (["ls"], [])
    assert ask("chat", attempts([call(*echo), call(*echo)]), repair="on").calls == [first, first]


def test_a_misspelt_tool_that_needs_arguments_does_not_go_out_with_a_placeholder():
    app = sending(piece("", "RM", id="x"), piece("{}"))
    assert guard(app, chat_request(tools=[tool("rm", required=["a"])]), repair="on").chat.calls == []


@pytest.mark.parametrize(
    ("text", "settings", "kind"),
    [
        (in_text(SLOPPY), {}, "syntax"),
        ("<tool_call>ls<arg_key>path</arg_key><arg_value>/</tool_call>", {"format": "glm47"}, "syntax"),
        (in_text("{}", "LS"), {"allow_tools": "declared"}, "names"),
        (in_text('{"path": "/", "depth": "2"}'), {"validate_arguments": True}, "types"),
        (in_text('{"path": /}'), {}, None),
        (in_text("{'path': /}"), {"repair": "on"}, None),
    ],
)
def test_a_failure_names_the_repair_that_was_off(text, settings, kind, records):
    ask("chat", attempts([text]), **{"repair": "off", "ending": "finish", **settings})
    [record] = records("guardmw.malformed_call") + records("guardmw.trip")
    assert (
        record.detail.endswith(f"REPAIR={kind} mends such slips") if kind else "REPAIR" not in record.detail
    )


def test_a_server_s_slip_names_the_repair_too():
    [trip] = CHAT.ask(Calls("ls", SLOPPY), repair="off", ending="finish").trips
    assert trip.detail.endswith("REPAIR=syntax mends such slips")


@pytest.mark.parametrize(("rows", "is_on_the_loop"), [(1, True), (2000, False)])
def test_a_large_repair_leaves_the_event_loop(monkeypatch, rows, is_on_the_loop):
    threads, repair_json = [], repairs.syntax.repair_json
    monkeypatch.setattr(
        repairs.syntax,
        "repair_json",
        lambda text: threads.append(threading.current_thread()) or repair_json(text),
    )
    result = CHAT.ask(Calls("ls", *pieces(str({"rows": list(range(rows))}), 64)), repair="on")
    assert CHAT.read(result).calls == [("ls", {"rows": list(range(rows))})]
    assert threads and (threads[0] is threading.main_thread()) == is_on_the_loop


@pytest.mark.parametrize(
    "in_form", [lambda text: Calls("ls", text), lambda text: Says(*pieces(in_text(text), 9))]
)
def test_repair_is_linear(in_form):
    schema = {"properties": {"rows": {"items": {"properties": {"row_id": {"type": "integer"}}}}}}
    tools = [{"type": "function", "function": {"name": "ls", "parameters": schema}}]

    def case(size):
        rows = "".join(f"{{'rowId': '{n}', note: \"\\d\",}}," for n in range(size))
        return CHAT.app(in_form(f"{{rows: [{rows}]}}")), CHAT.exchange(tools=tools)

    assert_linear(case, format="hermes", repair="on")


@both_forms
def test_a_call_that_the_model_went_on_from_is_mended_though_the_reply_is_cut(stream):
    model = attempts([Call("ls", SLOPPY), Call("rm", "{'path': '/s"), OutOfTokens()])
    outcome = ask("chat", model, request_for("chat", stream), repair="on", ending="finish")
    assert outcome.summary == ("", [GOOD], "cut", ["incomplete_call"])


ASKS_FOR_JSON = {
    "chat": {"response_format": {"type": "json_object"}},
    "responses": {"text": {"format": {"type": "json_schema"}}},
    "messages": {"output_config": {"format": {"type": "json_schema"}}},
    "gemini": {"generationConfig": {"responseMimeType": "application/json"}},
    "interactions": {"response_format": {"type": "text", "mime_type": "application/json"}},
    "ollama": {"format": "json"},
}


@every_dialect
def test_an_answer_that_was_asked_for_as_json_is_not_an_unmarked_call(dialect):
    answer = json.dumps({"name": "ls", "arguments": GOOD[1]})
    assert ask(dialect, attempts([answer]), repair="on").calls == [GOOD]
    outcome = ask(dialect, attempts([answer]), request_for(dialect, **ASKS_FOR_JSON[dialect]), repair="on")
    assert (outcome.text, outcome.calls) == (answer, [])


@every_dialect
@both_forms
@both_kinds_of_call
@pytest.mark.parametrize("arguments", [{"path": "/tmp", "depth": None}, {"input": {"path": "/tmp"}}])
def test_nulls_and_wrappers_in_every_dialect(dialect, stream, call, arguments):
    model = attempts([call("ls", arguments)])
    assert ask(dialect, model, request_for(dialect, stream), repair="on").calls == [GOOD]


IN_THE_NAME = [
    "ls<arg_key>path</arg_key><arg_value>/tmp</arg_value><arg_key>depth</arg_key><arg_value>2</arg_value>",
    "<function=ls><parameter=path>/tmp</parameter><parameter=depth>2</parameter></function>",
    '{"name": "ls", "arguments": {"path": "/tmp", "depth": 2}}',
    "LS(path='/tmp', depth='2')",
]


@every_dialect
@both_forms
@pytest.mark.parametrize("name", IN_THE_NAME[::3])
def test_a_call_inside_the_name(dialect, stream, name):
    outcome = ask(dialect, attempts([Call(name, {})]), request_for(dialect, stream), repair="on")
    assert outcome.calls == [("ls", {"path": "/tmp", "depth": 2})]


@pytest.mark.parametrize("name", IN_THE_NAME)
def test_no_cut_value_inside_a_name_is_completed(name):
    found = [read_call_in_name(name[:end], {"ls": SCHEMA}) for end in range(len(name) + 1)]
    assert found[-1] and all(json.loads(call.arguments)["path"] == "/tmp" for call in found if call)
    assert sum(map(bool, found)) == 1 + ("<arg_key>" in name)  # GLM's body may end after any value


@pytest.mark.parametrize(
    ("script", "settings", "reason"),
    [
        ([Call(IN_THE_NAME[0], {}), OutOfTokens()], {}, "incomplete_call"),
        ([Call(IN_THE_NAME[0], {"path": "/"})], {}, "invalid_arguments"),
        ([Call(IN_THE_NAME[0], {})], {"deny_tools": "ls"}, "tool_denied"),
    ],
)
@both_forms
def test_a_call_inside_the_name_that_may_not_go_out(script, settings, reason, stream):
    outcome = ask(
        "chat", attempts(script), request_for("chat", stream), repair="on", ending="finish", **settings
    )
    assert (outcome.calls, outcome.summary[-1]) == ([], [reason])


def test_a_kimi_id_has_the_mended_name():
    text = "<|tool_calls_section_begin|><|tool_call_begin|>functions.LS:7"
    text += "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    assert b'"id":"functions.ls:7"' in CHAT.ask(Says(text), format="kimi_k2", repair="names").body


def test_a_long_valid_call_is_only_looked_at(monkeypatch):
    monkeypatch.delattr(repairs.arguments, "repair_arguments")
    call = "ls", {"path": "".join(f"/{n}" for n in range(2000))}
    assert ask("chat", attempts([Call(*call)]), repair="on").summary == ("", [call], "normal", [])
