"""BACKEND=prompt: what a server that knows no tools gets, and what its client gets."""

import json
import re

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from guardmw import GuardMiddleware, Settings, SettingsError
from guardmw.parsers.registry import find_format
from guardmw.testing import OutOfTokens, ScriptedModel
from tests.harness import Exchange, guard, hermes, tool
from tests.no_tools import knowing_no_tools
from tests.parsers.writing import render
from tests.recovering import GOOD, ask, attempts, both_forms, request_for
from tests.reliability.readers import STAND_IN
from tests.reliability.streams import PATHS

CONVERSATIONS = {"responses": "input", "gemini": "contents"}
A, B = ("ls", {"path": "/a"}), ("rm", {"path": "/b"})
PICTURES = {
    "chat": {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    "responses": {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    "gemini": {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
    "ollama": "AAAA",
}
every_dialect = pytest.mark.parametrize("dialect", PICTURES)


def said(dialect, role, text):
    if dialect == "gemini":
        return {"role": role.replace("assistant", "model"), "parts": [{"text": text}]}
    return {"role": role, "content": text}


def called(dialect, text, *calls):
    """The model's turn. Each call has its name for an id."""
    turn = said(dialect, "assistant", text)
    if dialect == "responses":
        items = [{"call_id": name, "name": name, "arguments": json.dumps(values)} for name, values in calls]
        return [turn, *({"type": "function_call", **item} for item in items)]
    if dialect == "messages":
        blocks = [{"type": "tool_use", "id": name, "name": name, "input": values} for name, values in calls]
        return [turn | {"content": [{"type": "text", "text": text}, *blocks]}]
    if dialect == "gemini":
        turn["parts"] += [{"functionCall": {"name": name, "args": values}} for name, values in calls]
        return [turn]
    spell = json.dumps if dialect == "chat" else dict
    entries = [{"id": name, "function": {"name": name, "arguments": spell(values)}} for name, values in calls]
    return [turn | {"tool_calls": entries}]


def answered(dialect, name, text, *pictures):
    kind = "input_text" if dialect == "responses" else "text"
    content = [{"type": kind, "text": text}, *pictures] if pictures else text
    response = {"name": name, "response": {"output": text}, "parts": [*pictures]}
    return {
        "chat": {"role": "tool", "tool_call_id": name, "content": content},
        "responses": {"type": "function_call_output", "call_id": name, "output": content},
        "messages": said(dialect, "user", [{"type": "tool_result", "tool_use_id": name, "content": content}]),
        "gemini": {"role": "user", "parts": [{"functionResponse": response}]},
        "ollama": {"role": "tool", "tool_name": name, "content": text, "images": [*pictures]},
    }[dialect]


def request_with(dialect, *turns, **members):
    conversation = {CONVERSATIONS.get(dialect, "messages"): [said(dialect, "user", "Hi"), *turns]}
    return request_for(dialect, **conversation | members)


def exchange(dialect, request, *steps, **settings):
    """What the client makes of the reply, and the request that the model got."""
    model = ScriptedModel(*steps or ["Done."])
    outcome = ask(dialect, knowing_no_tools(model), request, backend="prompt", **settings)
    assert outcome.exchange.status == 200, outcome.exchange.body
    return outcome, model.replies[0].request


def turns_of(request):
    """The role and content of each turn, the system prompt first."""
    beside = [request[key] for key in ("instructions", "system", "systemInstruction") if key in request]
    turns = [turn if isinstance(turn, dict) else {"role": "system", "content": turn} for turn in beside]
    turns += next(request[key] for key in ("messages", "input", "contents") if key in request)

    def content(turn):
        parts = turn.get("parts", turn.get("content"))
        return parts[0]["text"] if isinstance(parts, list) and len(parts) == 1 else parts

    return [(turn.get("role", "system").replace("model", "assistant"), content(turn)) for turn in turns]


def prompt(dialect, *turns, **members):
    return turns_of(exchange(dialect, request_with(dialect, *turns, **members))[1])


def wrapped(*results):
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


def functions_in(system):
    lines = system.partition("<tools>\n")[2].partition("</tools>")[0].splitlines()
    return [json.loads(line)["function"] for line in lines]


# Whole turns


@every_dialect
@both_forms
def test_calls_go_both_ways_and_each_prompt_begins_with_the_last(dialect, stream):
    text = render("hermes", [A, B])
    outcome, first = exchange(dialect, request_for(dialect, stream), f"On it.\n{text}")
    assert (outcome.text.strip(), outcome.calls, outcome.stop) == ("On it.", [A, B], "normal")
    assert [function["name"] for function in functions_in(turns_of(first)[0][1])] == ["rm", "ls"]

    results = answered(dialect, "rm", "gone"), answered(dialect, "ls", "a.txt")  # not in the calls' order
    turns = *called(dialect, "On it.", A, B), *results, said(dialect, "user", "Thanks")
    assert prompt(dialect, *turns) == [
        *turns_of(first),
        ("assistant", f"On it.\n{text}"),
        ("user", wrapped("a.txt", "gone") + "\nThanks"),
    ]


@pytest.mark.parametrize("format", ["qwen3_coder", "glm47", "llama3_json", "pythonic"])
def test_a_turn_with_prose_reads_back_in_each_format(format):
    request = request_with("chat", *called("chat", "On it.", A, B), answered("chat", "ls", "a.txt"))
    turn = turns_of(exchange("chat", request, format=format)[1])[2][1]
    outcome, _ = exchange("chat", request, turn, format=format)
    assert (outcome.text.strip(), outcome.calls) == ("On it.", [A, B])


@every_dialect
def test_a_result_keeps_its_image(dialect):
    picture = PICTURES[dialect]
    request = request_with(dialect, *called(dialect, "", A), answered(dialect, "ls", "A chart", picture))
    last = exchange(dialect, request)[1][CONVERSATIONS.get(dialect, "messages")][-1]
    if dialect == "ollama":
        assert last == {"role": "user", "content": wrapped("A chart"), "images": [picture]}
    else:
        parts = [part.get("text", part) for part in last.get("parts") or last["content"]]
        assert parts == ["<tool_response>\nA chart", picture, "</tool_response>"]


@pytest.mark.parametrize(
    ("dialect", "members"),
    [
        ("chat", {"messages": [{"role": "developer", "content": "Be kind."}]}),
        ("responses", {"instructions": "Be kind."}),
        (
            "responses",
            {"input": [{"role": "system", "content": [{"type": "input_text", "text": "Be kind."}]}]},
        ),
        ("messages", {"system": [{"type": "text", "text": "Be kind."}]}),
        ("gemini", {"system_instruction": {"parts": {"text": "Be kind."}}}),
    ],
)
def test_the_tools_join_the_system_prompt_that_is_there(dialect, members):
    sent = exchange(dialect, request_for(dialect, **members))[1]
    [name] = members
    own = json.dumps(sent[name][0] if isinstance(sent[name], list) and name != "system" else sent[name])
    assert own.index("Be kind.") < own.index("<tools>") and json.dumps(sent).count("<tools>") == 1


def test_reasoning_stays_before_its_turn():
    thought = {"type": "reasoning", "summary": []}
    message, call = called("responses", "On it.", A)
    items = message | {"id": "m"}, thought, call, answered("responses", "ls", "a.txt"), thought, call
    sent = exchange("responses", request_with("responses", *items))[1]["input"]
    text = render("hermes", [A])
    assert [item.get("content", item) for item in sent] == [
        "Hi",
        thought,
        f"On it.\n{text}",
        wrapped("a.txt"),
        thought,
        text,
    ]
    assert "id" not in sent[2]


def test_a_broken_history_is_written_whole():
    [turn] = called("chat", None, A, B)
    turn["tool_calls"][0]["function"]["arguments"] = '{"path": "/'
    assert prompt("chat", turn, answered("chat", "rm", "gone"))[2:] == [
        ("assistant", render("hermes", [("ls", {"input": '{"path": "/'}), B])),
        ("user", wrapped("This call has no result.", "gone")),
    ]


def test_with_no_format_the_model_writes_hermes_and_is_told_what_a_result_is():
    request = request_with("chat", *called("chat", "", A), answered("chat", "ls", "a.txt"))
    outcome, sent = exchange("chat", request, hermes(*B), format="")
    assert outcome.calls == [B]
    assert turns_of(sent) == [
        *turns_of(exchange("chat", request)[1])[:-1],
        ("user", "Your call returned:\n" + wrapped("a.txt")),
    ]


def test_a_failed_call_says_so():
    result = answered("messages", "ls", "no such folder")
    result["content"][0]["is_error"] = True
    assert prompt("messages", result)[-1][1].startswith(wrapped("The call failed.\nno such folder"))


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "glm47", "llama3_json", "pythonic"])
def test_quoted_markup_adds_no_marker_to_the_prompt(format):
    def count_markers(text):
        function = {"name": text, "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        tools = [{"type": "namespace", "name": text, "description": text, "tools": [function]}]
        document = {"type": "document", "source": {"type": "text", "data": text}}
        turns = *called("responses", "", (text, {text: text})), answered("responses", text, text, document)
        request = request_with("responses", *turns) | {"tools": tools, "tool_choice": {"name": text}}
        sent = json.dumps(exchange("responses", request, format=format)[1])
        return [sent.count(marker) for marker in markers]

    markers = "</tool_response>", "</tools>", "<|im_end|>", "<|im_start|>", "</tool_call>", "<tool_call>"
    assert count_markers("\n".join(markers)) == count_markers("plain")


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "glm47", "llama3_json", "pythonic"])
def test_a_model_that_repeats_a_result_makes_no_call(format):
    triggers = [trigger for form in find_format(format).forms for trigger in form.triggers]
    result = answered("chat", "ls", "\n".join([render(format, [B]), *triggers]))
    request = request_with("chat", *called("chat", "", A), result)
    shown = turns_of(exchange("chat", request, format=format)[1])[-1][1]
    assert not any(trigger in shown for trigger in triggers)
    assert exchange("chat", request, shown, format=format)[0].calls == []


# Kinds of tool, and choices


@pytest.mark.parametrize(
    ("choice", "words", "calls"),
    [
        ("none", "Call no function in this reply.", []),
        ("required", "In this reply you must call a function.", [A, B]),
        (tool("rm"), 'In this reply you must call "rm".', [B]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("ls")]}},
            'In this reply you may call only "ls".',
            [A],
        ),
    ],
)
def test_a_choice_follows_the_last_message(choice, words, calls):
    outcome, sent = exchange("chat", request_for("chat", tool_choice=choice), render("hermes", [A, B]))
    assert turns_of(sent) == [prompt("chat")[0], ("user", f"Hi\n\n{words}")]
    assert outcome.calls == calls


def test_a_choice_comes_before_a_reply_that_the_client_has_begun():
    turns = prompt("messages", said("messages", "assistant", "I"), tool_choice={"type": "any"})
    assert turns[1:] == [("user", "Hi\n\nIn this reply you must call a function."), ("assistant", "I")]


def test_one_call_at_a_time():
    outcome, sent = exchange("chat", request_for("chat", parallel_tool_calls=False), render("hermes", [A, B]))
    assert turns_of(sent)[0][1] == prompt("chat")[0][1] + "\nMake at most one call in each reply."
    assert outcome.calls == [A]


def test_the_old_functions():
    call = {"name": "ls", "arguments": '{"path": "/a"}'}
    turns = (
        {"role": "assistant", "function_call": call},
        {"role": "function", "name": "ls", "content": "a.txt"},
    )
    request = request_with("chat", *turns, stream=False) | {"tools": None, "functions": [{"name": "ls"}]}
    outcome, sent = exchange("chat", request, hermes(*A))
    assert turns_of(sent)[2:] == [("assistant", render("hermes", [A])), ("user", wrapped("a.txt"))]
    assert outcome.exchange.json["choices"][0]["message"]["function_call"] == call


def test_custom_tools_and_namespaces():
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: DIFF"}}
    spaces = [
        {"type": "namespace", "name": name, "tools": [{"name": "find", "description": f"In {name}"}]}
        for name in ("crm", "wiki")
    ]
    past = [
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": '{"a": 1}'},
        {"type": "function_call", "call_id": "2", "namespace": "wiki", "name": "find", "arguments": "{}"},
    ]
    request = request_with("responses", {"type": "additional_tools", "tools": spaces}, *past, stream=False)
    request["tools"] = [patch]
    (_, system), _, (_, turn) = turns_of(exchange("responses", request)[1])
    custom, *others = functions_in(system)
    assert "start: DIFF" in custom["parameters"]["properties"]["input"]["description"]
    assert [(one["name"], one["description"]) for one in others] == [
        ("crm.find", "In crm"),
        ("wiki.find", "In wiki"),
    ]
    output = exchange("responses", request, turn)[0].exchange.json["output"]
    keys = "type", "namespace", "name", "input", "arguments"
    assert [[*map(item.get, keys)] for item in output] == [[*map(item.get, keys)] for item in past]


@pytest.mark.parametrize(
    ("dialect", "hosted", "name"),
    [
        ("responses", {"type": "web_search"}, "web_search"),
        ("messages", {"type": "bash_20250124", "name": "bash"}, "bash"),
        ("gemini", {"googleSearch": {}}, "googleSearch"),
    ],
)
def test_a_tool_with_no_schema_is_left_out_and_logged(records, dialect, hosted, name):
    request = request_for(dialect)
    request["tools"].append(hosted)
    assert turns_of(exchange(dialect, request)[1]) == prompt(dialect)
    assert [record.detail.split()[-1] for record in records("guardmw.tools_left_out")] == [name]


def test_a_stored_response_goes_on_and_the_reply_repeats_the_clients_request():
    request = request_for("responses", previous_response_id="r", input=[answered("responses", "ls", "a.txt")])
    _, sent = exchange("responses", request)
    assert turns_of(sent) == [prompt("responses")[0], ("user", wrapped("a.txt"))]

    async def echoing(scope, receive, send):
        body = await Request(scope, receive).json()
        response = {"object": "response", "output": [], "tools": [], "tool_choice": "none", **body}
        await JSONResponse(response)(scope, receive, send)

    reply = guard(echoing, Exchange(request | {"stream": False}, PATHS["responses"]), backend="prompt").json
    assert (reply["instructions"], reply["tools"], reply["tool_choice"]) == (None, request["tools"], "auto")


SCHEMA = {"type": "object", "required": ["verdict"]}


@pytest.mark.parametrize(
    ("dialect", "members"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("gemini", {"generationConfig": {"responseMimeType": "application/json", "responseSchema": SCHEMA}}),
        ("ollama", {"format": SCHEMA}),
    ],
)
def test_a_grammar_that_would_rule_out_calls_becomes_words(dialect, members):
    sent = exchange(dialect, request_for(dialect, **members))[1]
    assert turns_of(sent)[0][1].endswith(json.dumps(SCHEMA)) and not any(map(sent.get, members))


# With the rest of the guard


def test_a_slip_is_repaired_and_a_cut_call_is_handed_back():
    assert exchange("chat", None, hermes("ls", "{'path': '/tmp'}"))[0].calls == [GOOD]
    [(name, _)] = exchange("chat", None, hermes(*A)[:-20], OutOfTokens())[0].calls
    assert name.startswith(STAND_IN)


@every_dialect
def test_a_retry_has_its_note_at_the_end_of_the_result(dialect):
    model = attempts([hermes("ls", '{"path": "a"b"}')], [hermes(*GOOD)])
    request = request_with(dialect, *called(dialect, "", A), answered(dialect, "ls", "a.txt"))
    assert ask(dialect, knowing_no_tools(model), request, backend="prompt", retries=1).calls == [GOOD]
    first, second = (turns_of(reply.request) for reply in model.replies)
    assert first[:-1] == second[:-1]
    assert re.search(r"a\.txt.*discarded.*</tool_response>", json.dumps(second[-1]))


def test_repeated_turns_are_stopped():
    request = request_with("chat", *[*called("chat", "", A), answered("chat", "ls", "busy")] * 2)
    assert exchange("chat", request, hermes(*A), max_repeated_turns=2)[0].exchange.reasons == [
        "repeated_turns"
    ]


# What is not rewritten


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        (b'{ "messages": [{"role": "assistant", "content": "\\u0041", "tool_calls": null}], "n": 1.0 }', {}),
        (json.dumps(request_for("chat")).encode(), {"shadow": "all"}),
    ],
)
def test_a_request_that_needs_no_change_keeps_its_bytes(body, settings):
    async def app(scope, receive, send):
        await JSONResponse((await Request(scope, receive).body()).decode())(scope, receive, send)

    assert guard(app, Exchange(body), backend="prompt", **settings).json == body.decode()


def test_earlier_calls_become_text_in_a_request_without_tools():
    request = request_with("chat", *called("chat", "", A), answered("chat", "ls", "a.txt")) | {"tools": []}
    assert turns_of(exchange("chat", request)[1])[0::2] == [("user", "Hi"), ("user", wrapped("a.txt"))]


@pytest.mark.parametrize(
    ("members", "headers", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, (), "demands another"),
        ({"tool_choice": {"type": "web_search"}}, (), "demands another"),
        ({"tool_choice": {"type": "function", "name": "cp"}}, (), "demands another"),
        ({"background": True, "stream": False}, (), "background"),
        ({"input": ["Hi"]}, (), "not an object"),
        ({}, [(b"content-encoding", b"zstd")], "gzip"),
    ],
)
def test_what_cannot_be_rewritten_is_refused(members, headers, cause):
    model, request = ScriptedModel("Hi"), b"(\xb5/\xfd" if headers else request_for("responses") | members
    reply = guard(model, Exchange(request, PATHS["responses"], request_headers=headers), backend="prompt")
    assert (reply.status, reply.reasons, model.replies) == (400, ["unsupported_request"], [])
    assert cause in reply.json["error"]["message"]


def test_the_new_body_counts_toward_held_bytes():
    request = request_with("chat", said("chat", "user", "x" * 60_000))
    statuses = [
        ask("chat", ScriptedModel("Hi"), request, backend=backend, max_held_bytes=100_000).exchange.status
        for backend in (None, "prompt")
    ]
    assert statuses == [200, 413]


@pytest.mark.parametrize("format", ["mistral", "auto", "Qwen*=hermes,*=harmony"])
def test_another_format_is_refused_at_start_up(format):
    with pytest.raises(SettingsError, match=r"BACKEND=prompt needs .* hermes, qwen3_coder"):
        Settings(backend="prompt", format=format)


def test_a_profile_is_checked_too(tmp_path):
    (config := tmp_path / "guardmw.toml").write_text(
        'backend = "prompt"\n[models."m*"]\nformat = "mistral"\n'
    )
    with pytest.raises(SettingsError, match="BACKEND=prompt needs"):
        GuardMiddleware(ScriptedModel("Hi"), config=str(config))
