"""Policy, schemas and caps see every call and every declaration, whatever their shape."""

import json

import pytest

from tests.dialects.apis import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Calls,
    Item,
    Says,
    each_api,
    each_delivery,
    each_release,
    either_form,
    payloads,
    pieces,
)
from tests.harness import DONE, chunk, guard, hermes, sending

ARGUMENTS = json.dumps({"query": "tides of the North Sea, by the hour, for the whole of next week"})
COUNT = {"properties": {"count": {"type": "integer"}}}
USER = {"role": "user", "content": "Hi"}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Tools.", "tools": list(tools)}


def in_text(*calls):
    return Says(*pieces("".join(hermes(*call) for call in calls)))


def withheld(records):
    return [record.tool for record in records("guardmw.withheld_call")]


# The member `find` of the family `browser`: the API, the call and the declaration.
APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_1", "server_label": "browser", "name": "find"}
FAMILIES = {
    "toolset": (
        MESSAGES,
        Calls("find", ARGUMENTS, members={"toolset_name": "browser"}),
        {"type": "browser_toolset_20260801"},
    ),
    "namespace": (
        RESPONSES,
        Calls("find", ARGUMENTS, members={"namespace": "browser"}),
        namespace("browser", RESPONSES.tool("find")),
    ),
    "mcp": (
        RESPONSES,
        Item({**APPROVAL, "arguments": ARGUMENTS}),
        {"type": "mcp", "server_label": "browser", "server_url": "http://127.0.0.1:9"},
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def verdict(family, declared=True, **options):
    """The trips, once it is seen that the call goes out exactly if there are none."""
    api, call, declaration = FAMILIES[family]
    result = api.ask(call, request={"tools": [declaration if declared else api.tool("ls")]}, **options)
    assert (b"next week" in result.body) == (not result.trips)
    return result.reasons


@each_family
@each_delivery
@pytest.mark.parametrize("pattern", ["find", "browser", "browser.find", "browser.*"])
def test_a_member_is_denied_by_any_of_its_names(family, pattern, delivery):
    assert verdict(family, deny_tools=pattern, **delivery) == ["tool_denied"]


@each_family
@either_form
@pytest.mark.parametrize("pattern", ["find", "browser", "browser.find", "declared"])
def test_a_member_is_allowed_by_any_of_its_names(family, pattern, stream):
    assert verdict(family, allow_tools=pattern, stream=stream) == []


@each_family
@either_form
def test_other_names_do_not_match_a_member(family, stream):
    others = "browser.click,computer,computer.find"
    assert verdict(family, deny_tools=others, stream=stream) == []
    assert verdict(family, allow_tools=others, stream=stream) == ["tool_denied"]
    assert verdict(family, declared=False, allow_tools="declared", stream=stream) == ["tool_denied"]


@each_family
def test_a_denied_member_of_an_allowed_family_is_denied(family):
    assert verdict(family, allow_tools="browser", deny_tools="browser.find") == ["tool_denied"]


@each_family
@either_form
@pytest.mark.parametrize("pattern", ["find", "browser", "browser.find"])
def test_a_member_is_capped_by_any_of_its_names(family, pattern, stream):
    assert verdict(family, max_tool_call_bytes=f"1MiB,{pattern}=40", stream=stream) == ["tool_call_bytes"]
    assert verdict(family, max_tool_call_bytes=f"40,{pattern}=1MiB", stream=stream) == []


def test_a_toolset_does_not_declare_calls_outside_it():
    request = {"tools": [FAMILIES["toolset"][2]]}
    result = MESSAGES.ask(Calls("find", ARGUMENTS), request=request, allow_tools="declared")
    assert result.reasons == ["tool_denied"]


def test_a_toolsets_member_is_not_checked_against_a_namesakes_schema():
    _, call, toolset = FAMILIES["toolset"]
    request = {"tools": [toolset, MESSAGES.tool("find", required=["glob"])]}
    assert MESSAGES.ask(call, request=request, validate_arguments=True).reasons == []


def in_input(**item):
    return RESPONSES, {"tools": [], "input": [USER, item, USER]}


TALLY = RESPONSES.tool("tally", **COUNT)
ADDITION = {"type": "tool_definition", "definition": MESSAGES.tool("tally", **COUNT)}
LATE_TOOLS = {
    "additional_tools": in_input(type="additional_tools", role="developer", tools=[TALLY]),
    "tool_search_output": in_input(type="tool_search_output", call_id="call_0", tools=[TALLY]),
    "configuration_update add": in_input(type="configuration_update", tools={"add": [TALLY]}),
    "configuration_update replace": in_input(type="configuration_update", tools={"replace": [TALLY]}),
    "tool_addition": (
        MESSAGES,
        {
            "tools": [],
            "messages": [USER, {"role": "system", "content": [{"type": "tool_addition", "tool": ADDITION}]}],
        },
    ),
}
each_late_tool = pytest.mark.parametrize(("api", "members"), LATE_TOOLS.values(), ids=LATE_TOOLS)


@each_late_tool
@either_form
def test_a_tool_declared_in_the_input_is_declared(api, members, stream):
    options = {"request": members, "stream": stream, "allow_tools": "declared"}
    assert api.ask(Calls("tally", '{"count": 1}'), **options).reasons == []
    assert api.ask(Calls("other", '{"count": 1}'), **options).reasons == ["tool_denied"]


@each_late_tool
@either_form
def test_a_tool_declared_in_the_input_has_its_schema_checked(api, members, stream):
    options = {"request": members, "stream": stream, "validate_arguments": True}
    assert api.ask(Calls("tally", '{"count": 1}'), **options).reasons == []
    assert api.ask(Calls("tally", '{"count": "all"}'), **options).reasons == ["schema"]


@each_late_tool
@either_form
def test_a_tool_declared_in_the_input_is_known_to_the_parser(api, members, stream):
    text = "<tool_call>\n<function=tally>\n<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>"
    result = api.ask(Says(*pieces(text)), request=members, stream=stream, format="qwen3_coder")
    assert api.read(result).calls == [("tally", {"count": 3})]


def test_a_namespace_declared_in_the_input_is_declared():
    _, members = in_input(type="tool_search_output", tools=[namespace("stock", TALLY)])
    call = Calls("tally", '{"count": "all"}', members={"namespace": "stock"})
    result = RESPONSES.ask(call, request=members, allow_tools="declared", validate_arguments=True)
    assert result.reasons == ["schema"]


@pytest.mark.parametrize("name", LATE_TOOLS)
def test_a_declaration_that_a_user_quotes_declares_nothing(name):
    api, members = LATE_TOOLS[name]
    key = "input" if api is RESPONSES else "messages"
    request = {"tools": [], key: [{"role": "user", "content": json.dumps(members[key])}]}
    result = api.ask(Calls("tally", '{"count": 1}'), request=request, allow_tools="declared")
    assert result.reasons == ["tool_denied"]


def one_at_a_time(api):
    if api is MESSAGES:
        return {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    return {"parallel_tool_calls": False}


def only_ls(api):
    if api is CHAT:
        allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "ls"}}]}
        return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    allowed = {"mode": "auto", "tools": [{"type": "function", "name": "ls"}]}
    return {"tool_choice": {"type": "allowed_tools", **allowed}}


@each_api()
@each_delivery
def test_without_parallel_calls_only_the_first_in_the_text_goes_out(api, delivery, records):
    text = in_text(("ls", {"n": 1}), ("rm", {"n": 2}), ("ls", {"n": 3}))
    result = api.ask(text, request=one_at_a_time(api), format="hermes", **delivery)
    seen = api.read(result)
    assert (seen.calls, seen.text, seen.finish, result.trips) == ([("ls", {"n": 1})], "", "calls", [])
    assert withheld(records) == ["rm", "ls"]


@each_api()
@either_form
def test_the_apps_own_parallel_calls_are_its_affair(api, stream):
    calls = Calls("ls", '{"n": 1}'), Calls("rm", '{"n": 2}', id="call_2")
    result = api.ask(*calls, request=one_at_a_time(api), format="hermes", stream=stream)
    assert api.read(result).calls == [("ls", {"n": 1}), ("rm", {"n": 2})]


@each_api(CHAT, RESPONSES)
@each_delivery
@pytest.mark.parametrize(("others", "finish"), [([("ls", {})], "calls"), ([], "stop")], ids=["two", "alone"])
def test_a_text_call_outside_the_allowed_tools_is_dropped(api, others, finish, delivery, records):
    result = api.ask(in_text(("rm", {"n": 1}), *others), request=only_ls(api), format="hermes", **delivery)
    seen = api.read(result)
    assert (seen.calls, seen.finish, result.trips, withheld(records)) == (others, finish, [], ["rm"])


@each_api(CHAT, RESPONSES)
def test_a_long_list_of_allowed_tools_is_read(api):
    request = only_ls(api)
    choice = request["tool_choice"]
    choice.get("allowed_tools", choice)["tools"] *= 300
    result = api.ask(in_text(("rm", {}), ("ls", {})), request=request, format="hermes")
    assert api.read(result).calls == [("ls", {})]


@each_api(CHAT, RESPONSES)
@either_form
@pytest.mark.parametrize("write", [in_text, lambda call: Calls(*call)], ids=["text", "structured"])
def test_declared_means_the_allowed_tools(api, write, stream):
    options = {"request": only_ls(api), "format": "hermes", "allow_tools": "declared", "stream": stream}
    assert api.ask(write(("ls", '{"n": 1}')), **options).reasons == []
    assert api.ask(write(("rm", '{"n": 1}')), **options).reasons == ["tool_denied"]


@each_delivery
def test_a_text_call_gets_its_tools_namespace(delivery):
    request = {"tools": [RESPONSES.tool("ls"), namespace("stock", TALLY)]}
    options = {"request": request, "format": "hermes", **delivery}
    text = in_text(("tally", {"count": 1}), ("ls", {}))
    output = RESPONSES.reply(RESPONSES.ask(text, **options))["output"]
    assert [(item["name"], item.get("namespace")) for item in output] == [("tally", "stock"), ("ls", None)]
    assert RESPONSES.ask(text, deny_tools="stock", **options).reasons == ["tool_denied"]


QUERY = 'select "é"\nfrom tides'


@each_delivery
@pytest.mark.parametrize("key", ["input", "query"])
def test_a_text_call_to_a_custom_tool_is_a_custom_call_in_chat(key, delivery):
    request = {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}
    chat = CHAT.ask(in_text(("sql", {key: QUERY})), request=request, format="hermes", **delivery).chat
    (entry,) = chat.entries
    assert (entry["type"], entry.get("custom")) == ("custom", {"name": "sql", "input": QUERY})
    assert ("function" in entry, chat.finish) == (False, "tool_calls")


@each_delivery
@pytest.mark.parametrize("key", ["input", "query"])
def test_a_text_call_to_a_custom_tool_is_a_custom_call_in_responses(key, delivery):
    request = {"tools": [{"type": "custom", "name": "sql"}]}
    result = RESPONSES.ask(in_text(("sql", {key: QUERY})), request=request, format="hermes", **delivery)
    (item,) = RESPONSES.reply(result)["output"]
    assert (item["type"], item["name"], item.get("input")) == ("custom_tool_call", "sql", QUERY)


LARGE = "unchecked " * 300
BUILT_IN = {
    "apply_patch_call": {"operation": {"type": "create_file", "path": "a", "diff": LARGE}},
    "shell_call": {"action": {"commands": [LARGE]}},
    "local_shell_call": {"action": {"type": "exec", "command": [LARGE], "env": {}}},
    "computer_call": {"action": {"type": "type", "text": LARGE}},
}


@each_release
@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize("place", ["added", "body", "final"])
def test_a_built_in_calls_body_is_capped_wherever_it_is_told(kind, place, release):
    bare = {"type": kind, "id": "tool_1", "call_id": "call_1", "status": "completed"}
    item = Item(**{"added": bare, "body": bare, "final": bare, place: bare | BUILT_IN[kind]})
    result = RESPONSES.ask(item, max_tool_call_bytes=1000, release=release)
    assert result.complete and b"unchecked" not in result.body


@each_release
def test_a_built_in_calls_own_events_are_capped(release):
    bare = {"type": "shell_call", "id": "tool_1", "call_id": "call_1", "action": {"commands": []}}
    events = [{"type": "shell_call_command.delta", "command_index": 0, "delta": "unchecked "}] * 300
    result = RESPONSES.ask(Item(bare, events), max_tool_call_bytes=1000, release=release)
    assert result.complete and result.body.count(b"unchecked") <= (100 if release == "stream" else 0)


@either_form
@pytest.mark.parametrize("kind", BUILT_IN)
def test_a_built_in_call_under_the_cap_goes_out_as_it_came(kind, stream):
    body = {"type": kind, "id": "tool_1", "call_id": "call_1", "status": "completed", **BUILT_IN[kind]}
    assert RESPONSES.reply(RESPONSES.ask(Item(body), stream=stream))["output"] == [body]


@each_release
@pytest.mark.parametrize(
    "change",
    [{"name": "unchecked"}, {"arguments": '{"a": "unchecked"}'}, {"namespace": "unchecked"}],
    ids=str,
)
def test_the_last_response_cannot_change_a_checked_call(change, release):
    body = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "ls", "arguments": '{"a": 1}'}
    options = {"request": {"tools": [RESPONSES.tool("ls", properties={"a": {"type": "integer"}})]}}
    options |= {"deny_tools": "unchecked", "validate_arguments": True, "release": release}
    result = RESPONSES.ask(Item(body, final=body | change), **options)
    assert "unchecked" not in json.dumps([data.get("response") for data in payloads(result.body)])


@each_release
@pytest.mark.parametrize("shadow", ["none", "tool_calls"])
def test_a_second_legacy_call_never_goes_out(shadow, release):
    calls = [chunk(function_call={"name": name, "arguments": '{"n": 1}'}) for name in ("sh", "ell")]
    request = {
        "model": "m",
        "stream": True,
        "messages": [USER],
        "functions": [{"name": "sh"}, {"name": "ell"}],
    }
    app = sending(*calls, chunk("function_call"), DONE)
    result = guard(app, request, deny_tools="shell", shadow=shadow, release=release)
    deltas = [choice["delta"] for data in payloads(result.body) for choice in data.get("choices", ())]
    assert "".join(delta.get("function_call", {}).get("name", "") for delta in deltas) in ("", "sh")
    assert result.reasons == ["tool_calls"]


@either_form
def test_a_second_legacy_call_in_the_text_never_goes_out(stream):
    request = {"tools": None, "functions": [{"name": "sh"}, {"name": "ell"}]}
    text = in_text(("sh", {"n": 1}), ("ell", {"n": "second"}))
    result = CHAT.ask(text, request=request, format="hermes", shadow="tool_calls", stream=stream)
    assert (result.reasons, b"second" in result.body) == (["tool_calls"], False)


@each_api()
def test_a_shadowed_reason_that_ends_the_reply_is_recorded_as_enforced(api, records):
    text = in_text(("rm", '{"path": "/tmp", oops}'))
    result = api.ask(text, format="hermes", release="stream", shadow="invalid_arguments")
    assert api.read(result).finish == "error"  # the client has seen half of the call
    assert [(record.reason, record.enforced) for record in records()] == [("invalid_arguments", True)]
    assert [trip.enforced for trip in result.trips] == [True]


@each_api()
def test_a_shadowed_reason_that_lets_the_reply_go_on_is_recorded_as_not_enforced(api, records):
    result = api.ask(Calls("rm", '{"path": "/tmp", ', "oops}"), release="stream", shadow="invalid_arguments")
    assert b"oops" in result.body and b"guardmw" not in result.body
    assert [(record.reason, record.enforced) for record in records()] == [("invalid_arguments", False)]
