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
    each_delivery,
    each_release,
    either_form,
    payloads,
    pieces,
    wire,
)
from tests.dialects.blocks import outline, sse
from tests.harness import DONE, ENVELOPE, chunk, event, guard, hermes, piece, sending, sending_json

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
    result = guard(app, RESPONSES.exchange(), total_timeout=0.1, stop_grace=0.01, ending="finish")
    events = [EVENTS.validate_python(data) for data in payloads(result.body)]
    assert (events[-1].type, result.reasons) == ("response.incomplete", ["total_timeout"])


@each_api()
@each_release
def test_a_streamed_call_keeps_its_id_and_the_spelling_of_its_arguments(api, release):
    result = api.ask(Calls("rm", ARGUMENTS), release=release)
    assert (api.read(result).ids, json.dumps(ARGUMENTS).encode() in result.body) == (["call_1"], True)


def with_marks(steps, kind, mark):
    """Let `mark` change each event of this kind, given its number among them."""
    events = [json.loads(step.partition(b"data: ")[2]) for step in steps]
    for number, data in enumerate(data for data in events if kind in json.dumps(data)):
        mark(data, number)
    return sending(*map(sse, events))


@each_release
@pytest.mark.parametrize(("api", "kind"), [(MESSAGES, "input_json_delta"), (RESPONSES, "arguments.delta")])
def test_unknown_members_of_a_calls_deltas_survive(api, kind, release):
    def mark(data, number):
        data[f"outer_{number}"] = number
        if api is MESSAGES:
            data["delta"][f"inner_{number}"] = number

    result = guard(
        with_marks(api.stream(Calls("rm", '{"a"', ": 1", "}")), kind, mark), api.exchange(), release=release
    )
    assert api.read(result).calls == [("rm", {"a": 1})]
    deltas = [data for data in payloads(result.body) if kind in json.dumps(data)]
    for number in range(3):
        assert [data[f"outer_{number}"] for data in deltas if f"outer_{number}" in data] == [number]
        assert api is RESPONSES or sum(f"inner_{number}" in data["delta"] for data in deltas) == 1


@each_api()
@each_delivery
def test_the_hook_sees_the_ids_that_the_client_gets(api, delivery):
    seen = []
    calls = [Calls("rm", f'{{"n": {n}}}', id=id) for n, id in enumerate([None, "same", "same"])]
    text = Says(*pieces(hermes("ls", {"n": 9})))
    ids = api.read(api.ask(text, *calls, format="hermes", on_call=seen.append, **delivery)).ids
    assert sorted(call.id for call in seen) == sorted(ids)
    assert len(set(ids)) == 4 and "same" in ids


def test_the_hook_sees_no_id_where_the_client_gets_none():
    seen, request = [], {"tools": None, "functions": [{"name": "ls"}]}
    CHAT.ask(Says(hermes("ls", {})), request=request, format="hermes", on_call=seen.append)
    assert [call.id for call in seen] == [None]


@each_release
@pytest.mark.parametrize(("values", "expected"), [([1, 1, 1], [1]), ([1, 2], [1, 2])])
def test_a_call_sent_again_at_its_index_without_an_id_goes_out_once(values, expected, release):
    calls = [piece(f'{{"n": {n}}}', "rm") for n in values]
    result = guard(sending(*calls, chunk("tool_calls"), DONE), release=release)
    assert result.chat.calls == [("rm", {"n": n}) for n in expected]


@either_form
def test_thinking_that_a_parser_found_has_a_signature(stream):
    text = Says(*pieces("<think>Weigh it.</think>Two kilos."))
    result = MESSAGES.ask(text, format="hermes", reasoning="split", stream=stream)
    thinking, answer = MESSAGES.reply(result)["content"]
    assert (thinking["thinking"], answer["text"]) == ("Weigh it.", "Two kilos.") and thinking["signature"]
    assert not stream or result.body.count(b"signature_delta") == 1  # the AI SDK reads it nowhere else


PAUSED = {"type": "max_tokens", "resumption": {"type": "available", "token": "abc"}}


@pytest.mark.parametrize("arguments", [{"n": 1}, {}], ids=["arguments", "none"])
def test_under_resumption_the_last_block_is_whole(arguments):
    call = Calls("rm", json.dumps(arguments))

    def calls_of_whole(**members):
        document = MESSAGES.whole(call, finish="cut") | members
        return MESSAGES.read(
            guard(sending_json(document), MESSAGES.exchange(stream=False), ending="finish")
        ).calls

    assert calls_of_whole(stop_details=PAUSED, incomplete_content=[]) == [("rm", arguments)]
    assert calls_of_whole(incomplete_content=[{"type": "incomplete_tool_use"}]) == [("rm", arguments)]
    assert calls_of_whole(incomplete_content=[]) == []
    app = with_marks(
        MESSAGES.stream(call, finish="cut"),
        "message_delta",
        lambda data, _: data["delta"].update(stop_details=PAUSED),
    )
    assert MESSAGES.read(guard(app, MESSAGES.exchange())).calls == [("rm", arguments)]


@pytest.mark.parametrize(
    ("change", "is_lost"),
    [
        ({"call_id": "other", "arguments": '{"n": 2}'}, True),
        ({"call_id": "other", "arguments": '{"n":1}'}, False),
        ({"call_id": "other", "arguments": '{"n'}, False),
        ({"arguments": '{"n": {}'}, False),
    ],
)
def test_a_call_that_only_a_snapshot_has_is_logged_despite_a_namesake(change, is_lost, records):
    call = Calls("rm", '{"n": 1}')
    [item] = RESPONSES.whole(call)["output"]
    first, *rest = RESPONSES.stream(call)
    snapshot = sse({"type": "response.in_progress", "response": {"id": "resp_1", "output": [item | change]}})
    guard(sending(first, snapshot, *rest), RESPONSES.exchange())
    assert [record.tool for record in records("guardmw.withheld_call")] == ["rm"] * is_lost
