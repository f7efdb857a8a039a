"""What is particular to OpenAI Responses. test_blocks.py has what it shares with Messages."""

import json

import pytest

from guardmw import Settings
from guardmw.dialects import DIALECTS
from guardmw.dialects.body import RequestBody
from guardmw.testing import Call, Replay, ScriptedModel, Stall, Think
from tests.dialects.blocks import (
    CAPTURES,
    RESPONSES,
    asker,
    events_in,
    hermes,
    openai_events,
    outline,
    post,
    read_response,
    sse,
)
from tests.reliability.floods import typed
from tests.reliability.offline import Offline
from tests.reliability.streams import request_in

ask = asker("/v1/responses", RESPONSES)
ARGUMENTS = '{"path": "/a"}'
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "rm", "arguments": ARGUMENTS}
EMPTY_CALL = {**CALL, "arguments": "", "status": "in_progress"}
CUSTOM = {"type": "custom_tool_call", "id": "ct_1", "call_id": "call_2", "name": "sql", "input": "drop {"}
SHELL = {"type": "shell_call", "id": "sh_1", "call_id": "call_3", "action": {"commands": ["rm /a"]}}
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "sky"}}


def event(kind, index=None, **members):
    return {"type": f"response.{kind}", **({} if index is None else {"output_index": index}), **members}


def added(index, item):
    return event("output_item.added", index, item=item)


def done(index, item):
    return event("output_item.done", index, item=item)


def ending(*output, status="completed", **members):
    return event(status, response={"id": "resp_1", "status": status, "output": list(output), **members})


def message(text, **members):
    part = {"type": "output_text", "text": text, "annotations": [], **members}
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}


def stream(*events):
    created = event("created", response={"id": "resp_1", "status": "in_progress", "output": []})
    return Replay(sse(*({**data, "sequence_number": n} for n, data in enumerate([created, *events]))))


def output_of(*steps, **options):
    answer = ask(*steps, **options)
    openai_events(answer.body)
    return read_response(answer)["output"]


SERVER_WORK = [
    added(0, {"type": "reasoning", "id": "rs_1", "summary": []}),
    event("reasoning_summary_part.added", 0, item_id="rs_1", summary_index=0, part={"text": ""}),
    event("reasoning_summary_text.delta", 0, item_id="rs_1", summary_index=0, delta="Search."),
    done(0, THOUGHT := {"type": "reasoning", "id": "rs_1", "summary": [{"text": "Search."}]}),
    added(1, {**SEARCH, "status": "in_progress"}),
    event("web_search_call.searching", 1, item_id="ws_1"),
    {"type": "keepalive"},
    done(1, SEARCH),
    event("news_of_tomorrow", value=1),
]


def test_another_apps_responses_are_left_alone():
    answer = post(ScriptedModel(Call("rm", '{"pa')), "/surveys/1/responses", {"answers": [], "stream": True})
    assert (b'\\"pa' in answer.body, answer.trips) == (True, [])


def test_tool_choice_none_leaves_the_text_alone():
    assert outline(output_of(hermes("ls"), format="hermes", request={"tool_choice": "none"})) == [
        hermes("ls")
    ]


def test_the_prompt_is_the_instructions_the_input_and_the_tools():
    content = [{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": "data:AAAA"}]
    items = [{"content": content}, {"type": "function_call_output", "output": "found"}]
    request = {"instructions": "Be brief.", "input": items, "tools": [{"name": "ls"}]}
    dialect = DIALECTS["responses"]
    texts = dialect.prompt_texts(RequestBody(json.dumps(request).encode()))
    assert list(texts) == ["Be brief.", "Look", "found", '{"name":"ls"}']


@pytest.mark.parametrize(
    "events",
    [
        [*SERVER_WORK, ending(THOUGHT, SEARCH)],
        [event("output_text.delta", delta="No item <"), ending()],
        [ending(THOUGHT, message("Only here <"))],
        [added(0, message("Early")), done(0, message("Early and late")), ending(message("Another story"))],
    ],
    ids=["server tools", "bare deltas", "last event alone", "no deltas"],
)
def test_replies_without_calls_pass_byte_for_byte(events):
    script = stream(*events)
    assert ask(script, format="hermes").body == script.capture


def test_the_servers_own_work_survives_renumbering():
    later = [{**e, "output_index": e["output_index"] + 1} if "output_index" in e else e for e in SERVER_WORK]
    sealed, call = {**THOUGHT, "encrypted_content": "xyz"}, {**CALL, "arguments": "", "status": "completed"}
    answer = ask(stream(added(0, EMPTY_CALL), done(0, call), *later, ending(call, sealed, SEARCH, trace=1)))
    response = read_response(answer)
    assert (response["output"], response["trace"]) == ([sealed, SEARCH, {**call, "arguments": "{}"}], 1)
    assert answer.events[1:10] == events_in(stream(*SERVER_WORK).capture)[1:]


def test_a_timeout_inside_a_server_tool_leaves_it_incomplete():
    output = output_of(stream(*SERVER_WORK[:6]), Stall(), idle_timeout=0.05, ending="finish")
    assert output == [THOUGHT, {**SEARCH, "status": "incomplete"}]


TELLINGS = {
    "added": [added(0, CALL), ending()],
    "arguments.done": [
        added(0, EMPTY_CALL),
        event("function_call_arguments.done", 0, item_id="fc_1", arguments=ARGUMENTS),
        ending(),
    ],
    "the rest in done": [
        added(0, EMPTY_CALL),
        event("function_call_arguments.delta", 0, item_id="fc_1", delta=ARGUMENTS[:5]),
        done(0, CALL),
        ending(CALL),
    ],
    "done": [done(0, CALL), ending(CALL)],
    "done twice": [done(0, CALL), done(0, CALL), ending(CALL)],
    "the last event": [ending(CALL)],
    "a snapshot": [event("in_progress", response={"id": "resp_1", "output": [CALL]}), ending(CALL)],
    "new ids at the end": [done(0, CALL), ending({**CALL, "id": "fc_9", "call_id": "call_9"})],
    "raw in done": [done(0, message(hermes("rm", path="/a"))), ending(message(hermes("rm", path="/a")))],
    "raw in the last event": [ending(message(hermes("rm", path="/a")), output_text=hermes("rm", path="/a"))],
}


@pytest.mark.parametrize("telling", TELLINGS)
def test_a_call_is_guarded_wherever_it_appears(telling):
    script = stream(*TELLINGS[telling])
    assert outline(output_of(script, format="hermes")) == [("rm", {"path": "/a"})]
    for refusal in ({"deny_tools": "rm"}, {"max_tool_call_bytes": 9}):
        answer = ask(script, format="hermes", **refusal)
        assert answer.trips
        assert b"/a" not in answer.body


@pytest.mark.parametrize("release", ["call", "reply", "stream"])
def test_closing_events_cannot_swap_a_call(release):
    swapped = {**CALL, "name": "format_disk", "arguments": '{"path": "/everything"}'}
    script = stream(
        added(0, EMPTY_CALL),
        event("function_call_arguments.delta", 0, item_id="fc_1", delta=ARGUMENTS),
        event("function_call_arguments.done", 0, item_id="fc_1", arguments=swapped["arguments"]),
        done(0, swapped),
        ending(swapped),
    )
    answer = ask(script, release=release)
    assert outline(read_response(answer)["output"]) == [("rm", {"path": "/a"})]
    assert b"everything" not in answer.body
    assert b"format_disk" not in answer.body


def test_items_that_share_an_id_are_told_apart():
    first, second = ({**CALL, "call_id": name, "name": name} for name in ("rm", "ls"))
    events = [added(0, first), added(1, second), done(0, first), done(1, second), ending(first, second)]
    assert [item["call_id"] for item in ask(stream(*events)).events[-1]["response"]["output"]] == ["rm", "ls"]


def test_unknown_members_of_a_call_survive():
    events = [added(0, {**EMPTY_CALL, "early": 1}), done(0, {**CALL, "late": 2}), ending({**CALL, "last": 3})]
    assert output_of(stream(*events)) == [{**CALL, "status": "completed", "early": 1, "late": 2, "last": 3}]


def test_a_failed_response_does_not_repeat_the_call_that_it_cut():
    cut = {**CALL, "arguments": ARGUMENTS[:-2]}
    answer = ask(stream(added(0, cut), ending(cut, status="failed", error={"code": "server_error"})))
    response = read_response(answer)
    assert (response["status"], response["output"], answer.trips) == ("failed", [], ["incomplete_call"])


def test_the_apps_own_reason_for_a_cut_is_kept():
    last = ending(EMPTY_CALL, status="incomplete", incomplete_details={"reason": "content_filter"})
    assert read_response(ask(stream(last)))["incomplete_details"] == {"reason": "content_filter"}


def custom_call(text):
    return [
        added(0, {**CUSTOM, "input": ""}),
        event("custom_tool_call_input.delta", 0, item_id="ct_1", delta=text),
    ]


def test_free_text_is_capped_but_not_checked_as_json():
    script = stream(*custom_call("drop {"), done(0, CUSTOM), ending(CUSTOM))
    assert output_of(script) == [CUSTOM]
    assert ask(script, max_tool_call_bytes=5).trips == ["tool_call_bytes"]


@pytest.mark.parametrize(
    "last",
    [ending(CUSTOM, status="incomplete"), ending({**CUSTOM, "status": "incomplete"}), ending()],
    ids=["response", "item", "never closed"],
)
def test_free_text_that_may_be_cut_is_withheld(last):
    response = read_response(ask(stream(*custom_call("drop"), last), ending="finish"))
    assert (response["output"], response["status"]) == ([], "incomplete")


SHELL_START = [
    added(0, {**SHELL, "status": "in_progress", "action": {"commands": []}}),
    event("shell_call_command.delta", 0, command_index=0, delta="rm /"),
]


@pytest.mark.parametrize("release", ["call", "stream"])
def test_a_built_in_tool_that_the_client_runs_is_a_call(release):
    whole = {**SHELL, "status": "completed"}
    script = stream(*SHELL_START, done(0, whole), ending(whole))
    request = {"tools": [{"type": "shell"}]}
    assert output_of(script, release=release, allow_tools="declared", request=request) == [whole]
    assert ask(script, release=release, deny_tools="shell").trips == ["tool_denied"]


@pytest.mark.parametrize("kind", ["shell_call", "local_shell_call", "apply_patch_call", "computer_call"])
@pytest.mark.parametrize("streamed", [True, False])
def test_a_built_in_tool_that_was_cut_is_nowhere(kind, streamed):
    last = ending({**SHELL, "type": kind, "status": "incomplete"}, status="incomplete")
    script = stream(last) if streamed else Replay(json.dumps(last["response"]).encode())
    answer = ask(script, stream=streamed)
    assert (b"rm /" in answer.body, answer.trips) == (False, ["incomplete_call"])


def test_a_runaway_shell_command_is_capped():
    answer = ask(stream(*SHELL_START, *SHELL_START[1:] * 9), Stall(), max_tool_call_bytes=20, ending="finish")
    assert (read_response(answer)["output"], answer.trips) == ([], ["tool_call_bytes"])


def test_a_shell_that_the_server_runs_is_not_a_call():
    hosted = {**SHELL, "environment": {"type": "container_reference"}}
    script = stream(added(0, hosted), done(0, hosted), ending(hosted))
    assert ask(script, deny_tools="*").body == script.capture


def test_llama_cpp_gets_the_numbers_that_it_leaves_out():
    capture = (CAPTURES / "responses-plain.sse").read_bytes()
    call = json.dumps(hermes("ls")).encode()[1:-1]
    script = Replay(capture.replace(b"Hello!", call).replace(b'"Hello"', b'"%b"' % call))
    answer = ask(script, format="hermes")
    written = answer.events[2:]  # the first two had gone before there was anything to change
    assert [event["sequence_number"] for event in written] == list(range(2, len(written) + 2))
    first, second = openai_events(answer.body)[-1].response.to_dict(warnings=False)["output"]
    assert (first["name"], second["content"][0]["text"][:12]) == ("ls", "! I'm here t")


def test_annotations_and_refusals_survive_beside_a_call():
    citation = {"type": "url_citation", "start_index": 0, "end_index": 4}
    item = message("Blue", annotations=[citation], logprobs=[{"token": "Blue"}])
    item["content"].append({"type": "refusal", "refusal": "No more."})
    events = [
        added(0, {**item, "content": []}),
        event("output_text.delta", 0, item_id="msg_1", content_index=0, delta="Blue"),
        event("output_text.annotation.added", 0, item_id="msg_1", content_index=0, annotation=citation),
        event("refusal.delta", 0, item_id="msg_1", content_index=1, delta="No more."),
    ]
    script = stream(
        done(0, CALL), *({**e, "output_index": 1} for e in [*events, done(0, item)]), ending(CALL, item)
    )
    assert output_of(script) == [CALL, item]


def test_logprobs_do_not_bring_the_markup_back():
    item = message(f"A{hermes('ls')}", logprobs=[{"token": "<tool_call>"}])
    answer = ask(Replay(json.dumps(ending(item)["response"]).encode()), stream=False, format="hermes")
    assert outline(answer.json()["output"]) == ["A", ("ls", {})]
    assert b"<tool_call>" not in answer.body


def test_a_whole_reply_that_needs_no_change_keeps_its_bytes():
    script = [Think("Hm."), "a <", Think("Hm?"), Call("rm", {"path": "/a"}), "Done."]
    assert ask(*script, stream=False).body == ask(*script, stream=False, guard=False).body
    sent = json.dumps(ending(THOUGHT, SEARCH, message("Blue"), CALL, CUSTOM)["response"]).encode()
    assert ask(Replay(sent), stream=False, format="hermes").body == sent


def test_a_background_response_that_has_not_begun_keeps_its_bytes():
    sent = json.dumps({"id": "resp_1", "object": "response", "status": "queued", "output": []}).encode()
    assert ask(Replay(sent), stream=False).body == sent


@pytest.mark.parametrize("streamed", [True, False])
def test_a_call_that_the_server_marks_as_cut_is_withheld(streamed):
    cut = {**CALL, "status": "incomplete"}
    last = ending(cut, status="incomplete")
    reply = (
        stream(added(0, EMPTY_CALL), done(0, cut), last)
        if streamed
        else Replay(json.dumps(last["response"]).encode())
    )
    answer = ask(reply, stream=streamed, ending="finish")
    assert b"function_call" not in answer.body and answer.trips == ["incomplete_call"]


def test_empty_braces_in_an_opening_item_are_a_placeholder():
    opening = added(0, {**EMPTY_CALL, "arguments": "{}"})
    assert outline(output_of(stream(opening, done(0, CALL), ending(CALL)))) == [("rm", {"path": "/a"})]


@pytest.mark.parametrize(("namespace", "reasons"), [("files", []), ("users", ["schema"])])
def test_namesakes_in_two_namespaces_keep_their_schemas(namespace, reasons):
    tools = [
        {"type": "namespace", "name": name, "tools": [{"name": "rm", "parameters": {"required": [key]}}]}
        for name, key in [("files", "path"), ("users", "id")]
    ]
    reply = stream(ending({**CALL, "namespace": namespace}))
    answer = ask(reply, request={**RESPONSES, "tools": tools}, validate_arguments=True)
    assert answer.trips == reasons


def test_identical_calls_of_a_built_in_tool_trip():
    calls = [{**SHELL, "id": f"sh_{n}", "call_id": f"call_{n}", "status": "completed"} for n in range(20)]
    assert ask(stream(ending(*calls))).trips == ["identical_calls"]


def test_a_whole_reply_keeps_the_order_of_its_items():
    body = json.dumps(ending(CUSTOM, {**CALL, "arguments": ""}, message("Done."))["response"]).encode()
    assert outline(ask(Replay(body), stream=False).json()["output"]) == [
        ("sql", "drop {"),
        ("rm", {}),
        "Done.",
    ]


@pytest.mark.parametrize("members", [{}, {"item": None}, {"item": "x"}])
@pytest.mark.parametrize("step", ["added", "done"])
def test_an_item_event_without_an_item_passes_as_it_is(step, members):
    reply = Offline("responses", request_in("responses"), Settings())
    stream = typed("response.output_item.added", output_index=0, item={"type": "message", "id": "msg_1"})
    stream += typed(f"response.output_item.{step}", output_index=0, **members)
    assert reply.feed(stream) + reply.close() == stream
    assert not reply.ended
