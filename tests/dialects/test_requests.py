"""What a request says of its tools and of thinking, and what the guard makes of that."""

import json
import math

import pytest

from guardmw.dialects import DIALECTS
from guardmw.dialects.body import RequestBody
from guardmw.wire.jsonio import dumps
from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Calls, Item, Says, each_api, either_form, pieces
from tests.harness import hermes

PADDING = {"note": "x" * 5000}
CHAIN = {"previous_response_id": "resp_0"}


def read(api, **members):
    """The request, which must read the same from a capture."""
    dialect = DIALECTS[api.name]

    def from_json(value):
        body = RequestBody(dumps(value))
        return dialect.read_request(body, math.inf), dialect.without_prompts(body)

    request, captured = from_json({**api.request, **members})
    assert from_json(captured)[0] == request and b"private" not in dumps(captured)
    return request


def in_text(*names):
    return Says(*pieces("".join(hermes(name, {"n": 1}) for name in names)))


@either_form
@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (CHAT, {"type": "function", "function": {"name": "ls"}}),
        (CHAT, {"type": "function", "function": {"name": "ls", **PADDING}}),
        (RESPONSES, {"type": "function", "name": "ls", **PADDING}),
        (MESSAGES, {"type": "tool", "name": "ls", **PADDING}),
    ],
    ids=["chat", "large", "responses", "messages"],
)
def test_a_named_choice_allows_only_that_tool(api, choice, stream):
    options = {"request": {"tool_choice": choice}, "stream": stream}
    assert api.read(api.ask(in_text("rm", "ls"), format="hermes", **options)).calls == [("ls", {"n": 1})]
    assert api.ask(Calls("rm", "{}"), allow_tools="declared", **options).reasons == ["tool_denied"]
    request = read(api, tool_choice=choice)
    assert request.names_a_tool and request.requires_call


def test_a_named_legacy_function_is_the_only_one_allowed():
    request = {"tools": None, "functions": [{"name": "rm"}, {"name": "ls"}], "function_call": {"name": "ls"}}
    result = CHAT.ask(in_text("rm", "ls"), request=request, format="hermes", stream=False)
    assert result.json["choices"][0]["message"]["function_call"]["name"] == "ls"


@pytest.mark.parametrize(
    ("api", "choice", "allowed", "is_required"),
    [
        (CHAT, "required", None, True),
        (CHAT, {"type": "auto"}, None, False),
        (CHAT, {"type": "custom", "custom": {"name": "sql"}}, {"sql"}, True),
        (MESSAGES, {"type": "any"}, None, True),
        (RESPONSES, {"type": "something_new"}, None, False),
        (RESPONSES, {"type": "apply_patch"}, {"apply_patch"}, True),
        (RESPONSES, {"type": "mcp", "server_label": "wiki"}, {"wiki"}, True),
        (RESPONSES, {"type": "file_search"}, set(), True),
    ],
)
def test_other_choices(api, choice, allowed, is_required):
    request = read(api, tool_choice=choice)
    assert (request.allowed_tools, request.requires_call) == (allowed, is_required)
    assert request.names_a_tool == (allowed is not None)


def namespace(name, tool, kind):
    return {
        "type": "namespace",
        "name": name,
        "tools": [RESPONSES.tool(tool, properties={"n": {"type": kind}})],
    }


@either_form
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("mcp__shop.v2.order", ("mcp__shop.v2", "order", 7)),
        ("mcp__shop.v2__order", ("mcp__shop.v2", "order", 7)),
        ("mcp__till__order", ("mcp__till__", "order", "7")),
        ("a__b.c", ("a__b", "c", 7)),
        ("a__b__c", (None, "a__b__c", "7")),  # which has two meanings
    ],
)
def test_a_qualified_name_finds_its_tool_and_its_schema(written, expected, stream):
    tools = [
        namespace("mcp__till__", "order", "string"),
        namespace("mcp__shop.v2", "order", "integer"),
        namespace("a", "b__c", "integer"),
        namespace("a__b", "c", "integer"),
    ]
    text = f"<tool_call>\n<function={written}>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"
    options = {"request": {"tools": tools}, "format": "qwen3_coder", "repair": "off", "stream": stream}
    [item] = RESPONSES.reply(RESPONSES.ask(Says(*pieces(text)), **options))["output"]
    assert (item.get("namespace"), item["name"], json.loads(item["arguments"])["n"]) == expected


@pytest.mark.parametrize(("api", "members"), [(MESSAGES, {"thread": {"type": "create"}}), (RESPONSES, CHAIN)])
def test_a_request_that_shows_its_tools_is_held_to_them(api, members, records):
    assert api.ask(Calls("weigh", "{}"), request=members, allow_tools="declared").reasons == ["tool_denied"]
    assert records("guardmw.unguarded") == []


@pytest.mark.parametrize("kind", ["video_read_call", "video_metadata_call"])
def test_video_read_declares_both_its_calls(kind):
    item = Item({"type": kind, "id": "v_1", "call_id": "call_1", "execution": "client", "video_id": "clip"})
    request = {"tools": [{"type": "video_read", "execution": "client"}]}
    assert RESPONSES.ask(item, request=request, allow_tools="declared").reasons == []
    assert RESPONSES.ask(item, allow_tools="declared").reasons == ["tool_denied"]


@each_api()
def test_the_switches_of_thinking(api):
    for members, expected in [
        ({}, None),
        ({"chat_template_kwargs": {"documents": ["private"]}, "reasoning": {"summary": "auto"}}, None),
        ({"chat_template_kwargs": {"enable_thinking": False, "documents": ["private" * 999]}}, False),
        ({"chat_template_kwargs": {"thinking": True}, "reasoning_effort": "none"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning": {"effort": "none"}}, False),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
    ]:
        assert read(api, **members).thinking is expected, members
