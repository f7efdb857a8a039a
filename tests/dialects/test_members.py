"""Order, members and sequence numbers survive the holding of a call."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.dialects.apis import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Calls,
    Item,
    Says,
    each_api,
    each_release,
    payloads,
    pieces,
    wire,
)
from tests.dialects.blocks import outline
from tests.harness import DONE, ENVELOPE, chunk, event, guard, hermes, sending, sending_json

ARGUMENTS = '{"path":  "/tmp/caf\\u00e9"}'
RM = Calls("rm", *pieces(ARGUMENTS))
EVENTS = TypeAdapter(ResponseStreamEvent)


def custom_call():
    body = {"type": "custom_tool_call", "id": "ct_1", "call_id": "call_9", "name": "sql"}
    events = [
        {"type": "custom_tool_call_input.delta", "delta": "select 1"},
        {"type": "custom_tool_call_input.done", "input": "select 1"},
    ]
    added = {**body, "input": "", "status": "in_progress"}
    return Item({**body, "input": "select 1", "status": "completed"}, events, added)


def shell_call():
    body = {"type": "shell_call", "id": "sh_1", "call_id": "call_8"}
    events = [
        {"type": "shell_call_command.added", "command_index": 0, "command": ""},
        {"type": "shell_call_command.delta", "command_index": 0, "delta": "du "},
        {"type": "shell_call_command.delta", "command_index": 0, "delta": "-sh"},
        {"type": "shell_call_command.done", "command_index": 0, "command": "du -sh"},
    ]
    added = {**body, "status": "in_progress", "action": {"commands": []}}
    return Item({**body, "status": "completed", "action": {"commands": ["du -sh"]}}, events, added)


@pytest.mark.parametrize("delivery", [{}, {"release": "stream"}, {"stream": False}], ids=str)
@pytest.mark.parametrize(
    ("api", "call"),
    [
        (RESPONSES, custom_call()),
        (RESPONSES, RM),
        (RESPONSES, Calls("ls", "{}")),
        (MESSAGES, RM),
        (MESSAGES, Calls("ls", "{", "}")),
    ],
    ids=["custom", "function", "empty function", "tool_use", "empty tool_use"],
)
def test_a_completed_call_stays_before_the_answer(api, call, delivery):
    parts, member = [call, Says("Here it is.")], "output" if api is RESPONSES else "content"
    assert outline(api.reply(api.ask(*parts, **delivery))[member]) == outline(api.whole(*parts)[member])


@each_release
@pytest.mark.parametrize("call", [RM, Calls("ls", first="{}")], ids=["arguments", "none"])
def test_usage_does_not_overtake_a_call_when_no_finish_comes(call, release):
    usage = event({**ENVELOPE, "choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 5}})
    result = guard(sending(*CHAT.stream(call)[:-2], usage, DONE), release=release)
    assert (result.chat.calls, result.trips) == ([(call.name, json.loads(call.text))], [])
    assert result.body.endswith(usage + DONE)


@pytest.mark.parametrize(
    ("api", "members"),
    [
        (CHAT, {"index": 0, "vendor": {"a": None}}),
        (RESPONSES, {"status": "in_progress", "caller": {"type": "program", "caller_id": "call_0"}}),
        (MESSAGES, {"caller": {"type": "direct"}, "toolset_name": None}),
    ],
    ids=["chat", "responses", "messages"],
)
@pytest.mark.parametrize("format", ["none", "hermes"])
def test_a_whole_reply_whose_call_needs_no_change_keeps_every_member(api, members, format):
    parts = [Says("Now."), Calls("rm", ARGUMENTS, members=members)]
    assert api.ask(*parts, stream=False, format=format).json == api.whole(*parts)


@each_release
def test_a_streamed_call_keeps_the_apps_status(release):
    call = Calls("rm", ARGUMENTS, members={"status": "in_progress"})
    *_, done, last = payloads(RESPONSES.ask(call, release=release).body)
    assert [done["item"]] == last["response"]["output"] == RESPONSES.whole(call)["output"]


@each_release
def test_a_shell_calls_own_events_survive(release):
    expected = payloads(wire(RESPONSES.stream(shell_call())))
    assert payloads(RESPONSES.ask(shell_call(), release=release).body) == expected


@each_release
def test_a_denied_shell_call_shows_none_of_its_events(release):
    result = RESPONSES.ask(shell_call(), release=release, deny_tools="shell")
    assert (result.reasons, b"du " in result.body) == (["tool_denied"], False)


@pytest.mark.parametrize(
    "empty",
    [
        {"function_call": {"name": "", "arguments": ""}, "tool_calls": None},
        {"function_call": None, "tool_calls": []},
    ],
    ids=["function_call", "tool_calls"],
)
def test_a_reply_with_empty_call_members_passes_byte_for_byte(empty):
    steps = [chunk(role="assistant", content="4", **empty), chunk("stop", **empty), DONE]
    assert guard(sending(*steps)).body == wire(steps)
    document = CHAT.whole(Says("4"))
    document["choices"][0]["message"] |= empty
    assert guard(sending_json(document), CHAT.exchange(stream=False)).body == json.dumps(document).encode()


SCRIPTS = {
    "a held call": [Says("One ", "two."), RM, Says("Three ", "four.")],
    "a call in the text": [Says("One ", "two.", hermes("ls", {})), Says("Three ", "four.")],
    "a withheld call": [Says("One ", "two."), Calls("rm", *pieces(ARGUMENTS[:-3]))],
}
each_script = pytest.mark.parametrize("parts", SCRIPTS.values(), ids=SCRIPTS)


def numbered_words(events):
    words = ("One ", "two.", "Three ", "four.")
    return {data["delta"]: data["sequence_number"] for data in events if data.get("delta") in words}


@each_release
@each_script
def test_a_background_response_keeps_the_apps_sequence_numbers(parts, release):
    own = payloads(wire(RESPONSES.stream(*parts)))
    sent = payloads(
        RESPONSES.ask(*parts, request={"background": True}, format="hermes", release=release).body
    )
    numbers = [data["sequence_number"] for data in sent]
    assert numbered_words(sent) == numbered_words(own)
    assert numbers == sorted(numbers) and numbers[-1] <= own[-1]["sequence_number"]
    # A client that resumes after any event misses none of the text.
    for position, cursor in enumerate(numbers):
        passed = {word for word, number in numbered_words(own).items() if number <= cursor}
        assert passed <= numbered_words(sent[: position + 1]).keys()


@each_release
@each_script
def test_any_other_response_is_numbered_without_gaps(parts, release):
    sent = payloads(RESPONSES.ask(*parts, format="hermes", release=release).body)
    assert [data["sequence_number"] for data in sent] == list(range(len(sent)))


@pytest.mark.parametrize(
    "item",
    [
        {"type": "image_generation_call", "result": None},
        {"type": "web_search_call", "action": {"type": "search", "query": "tides"}},
        {"type": "file_search_call", "queries": ["tides"]},
        {"type": "code_interpreter_call", "container_id": "box", "code": "", "outputs": None},
        {"type": "mcp_call", "server_label": "wiki", "name": "find", "arguments": ""},
    ],
    ids=lambda item: item["type"],
)
def test_the_sdks_types_accept_the_ending_of_a_cut_server_tool(item):
    steps = RESPONSES.stream(Item({**item, "id": "tool_1", "status": "in_progress"}, [30]))
    app = sending(*steps[: steps.index(30) + 1])
    result = guard(app, RESPONSES.exchange(), total_timeout=0.1, stop_grace=0.01)
    events = [EVENTS.validate_python(data) for data in payloads(result.body)]
    assert (events[-1].type, result.reasons) == ("response.incomplete", ["total_timeout"])


@each_api()
@each_release
def test_a_streamed_call_keeps_its_id_and_the_spelling_of_its_arguments(api, release):
    result = api.ask(Calls("rm", ARGUMENTS), release=release)
    assert (api.read(result).ids, json.dumps(ARGUMENTS).encode() in result.body) == (["call_1"], True)
