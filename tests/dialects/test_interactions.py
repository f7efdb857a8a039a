"""What is the Interactions API's own. The shared tests of faults, retries and the hook run on it too."""

import json
import math
import random

import pytest

from guardmw.cli import main
from guardmw.dialects.body import RequestBody
from guardmw.dialects.interactions import Interactions
from guardmw.testing import Call, Stall, Think
from tests.harness import Exchange, event, guard, hermes, sending, sending_json, sse_events
from tests.recovering import GOOD, ask, attempts, both_forms, request_for
from tests.reliability.streams import PATHS, perform

CREATED = {"event_type": "interaction.created", "interaction": {"id": "v1_a", "status": "in_progress"}}
DONE = b"event: done\ndata: [DONE]\n\n"
CHECKPOINT = {"event_type": "interaction.status_update", "status": "in_progress", "continuation_token": "t1"}


def start(index, kind, **step):
    return {"event_type": "step.start", "index": index, "step": {"type": kind, **step}}


def delta(index, kind, **members):
    return {"event_type": "step.delta", "index": index, "delta": {"type": kind, **members}}


def stop(index):
    return {"event_type": "step.stop", "index": index}


def call(index, name, *pieces, **step):
    opening = start(index, "function_call", **{"id": f"c{index}", "name": name, "arguments": {}, **step})
    return [opening, *(delta(index, "arguments_delta", arguments=piece) for piece in pieces), stop(index)]


def whole_call(index, name, **arguments):
    return {"type": "function_call", "id": f"c{index}", "name": name, "arguments": arguments}


def completed(status="requires_action", **members):
    return {"event_type": "interaction.completed", "interaction": {"id": "v1_a", "status": status, **members}}


def exchange(stream=True, **members):
    return Exchange(request_for("interactions", stream, **members), PATHS["interactions"])


def stream(*events, request=(), **settings):
    chunks = [each if isinstance(each, bytes | float) else event(each) for each in (CREATED, *events, DONE)]
    return guard(sending(*chunks), exchange(**dict(request)), **settings)


def whole(*steps, status="requires_action", **settings):
    return guard(sending_json({"id": "v1_a", "status": status, "steps": steps}), exchange(False), **settings)


def events_in(result):
    return [json.loads(data) for _, data in sse_events(result.body) if data != "[DONE]"]


def calls_in(result):
    calls = {}
    for each in events_in(result):
        if each.get("step", {}).get("type") == "function_call":
            calls[each["index"]] = [each["step"]["name"], ""]
        elif each.get("delta", {}).get("type") == "arguments_delta":
            calls[each["index"]][1] += each["delta"]["arguments"]
    return [(name, json.loads(arguments)) for name, arguments in calls.values()]


def last_of(result):
    return events_in(result)[-1]["interaction"]


def read_request(**members):
    return Interactions().read_request(RequestBody(request_for("interactions", **members)), math.inf)


HOSTED = [
    start(0, "thought"),
    delta(0, "thought_summary", content={"type": "text", "text": "Look it up."}),
    delta(0, "thought_signature", signature="c2ln"),
    stop(0),
    start(1, "mcp_server_tool_call", id="m1", name="rm", server_name="files"),
    delta(1, "arguments_delta", arguments='{"pa'),
    stop(1),
    start(2, "google_search_result", call_id="s1"),
    delta(2, "google_search_result", result=[{"search_suggestions": "<p>"}]),
    stop(2),
    CHECKPOINT,
    start(3, "model_output", content=[{"type": "text", "text": "So"}]),
    delta(3, "text", text=" 1 < 2") | {"event_id": "e9"},
    delta(3, "text_annotation_delta", annotations=[{"start_index": 0}]),
    delta(3, "image", data="AAAA", mime_type="image/png"),
    {"event_type": "step.news", "index": 3},
    stop(3),
    completed("requires_continuation", continuation_token="t2"),
]


@pytest.mark.parametrize("format", ["none", "hermes"])
def test_a_reply_without_a_call_of_the_clients_keeps_its_bytes(format, records):
    result = stream(*HOSTED, format=format, deny_tools="rm")
    assert result.body == b"".join(map(event, [CREATED, *HOSTED])) + DONE
    assert not (result.trips or records("guardmw.unguarded"))


def test_a_whole_reply_with_a_sound_call_keeps_its_bytes():
    summary = [{"type": "text", "text": "Hm."}] * 2
    content = [{"type": "text", "text": "A", "annotations": []}, {"type": "image", "data": "AAAA"}]
    steps = [
        {"type": "thought", "summary": summary, "signature": "c2ln"},
        {"type": "code_execution_call", "id": "x", "arguments": {"code": "1"}},
        {"type": "model_output", "content": content},
        whole_call(3, "ls", path="/é") | {"signature": "c2ln"},
    ]
    for status in ("requires_action", "completed", "requires_continuation"):
        sent = json.dumps({"id": "v1_a", "status": status, "steps": steps}).encode()
        assert whole(*steps, status=status).body == sent


def test_a_call_goes_out_in_one_delta_with_its_other_members():
    opening, first, second, closing = call(0, "ls", '{"path"', ': "/"}', signature="c2ln")
    signature = delta(0, "thought_signature", signature="c2ln")
    sent = (
        opening,
        first | {"event_id": "e1"},
        second | {"event_id": "e2"},
        signature,
        closing | {"usage": {}},
    )
    joined = delta(0, "arguments_delta", arguments='{"path": "/"}') | {"event_id": "e2"}
    result = stream(*sent, completed("completed"), release="stream")
    assert events_in(result) == [CREATED, opening, signature, joined, sent[-1], completed("completed")]


@pytest.mark.parametrize(
    "events",
    [
        [*call(0, "ls", arguments={"path": "/"}), completed()],
        [*call(0, "ls")[:1], delta(0, "function_call", name="rm", arguments={"path": "/"}), completed()],
        [*call(0, "ls"), completed(steps=[whole_call(0, "ls", path="/")])],
        [completed(steps=[whole_call(0, "ls", path="/")])],
        [start(0, "thought"), stop(0), completed(steps=[whole_call(0, "ls", path="/")])],
    ],
    ids=["in its start", "as an object", "in the last event", "only in the last event", "in another's place"],
)
def test_arguments_are_checked_wherever_they_come(events):
    assert calls_in(stream(*events)) == [("ls", {"path": "/"})]
    result = stream(*events, on_call=lambda call: "Not there." if call.arguments.get("path") else None)
    assert result.reasons == ["tool_denied"] and b'"path"' not in result.body


def test_the_last_events_copy_of_the_steps_has_only_what_passed():
    text = {"type": "model_output", "content": [{"type": "text", "text": "Hi"}]}
    copy = [text, whole_call(1, "ls", path="/", depth="2"), whole_call(2, "shred", path="/home/7")]
    events = [start(0, "model_output"), delta(0, "text", text="Hi"), stop(0)]
    events += call(1, "ls", '{"path": "/", "depth": "2"}') + call(2, "shred", '{"path": "/home/7"}')
    result = stream(*events, completed(steps=copy), allow_tools="declared")
    *passed, stand_in = last_of(result)["steps"]
    assert passed == [text, whole_call(1, "ls", path="/", depth=2)] and b"/home/7" not in result.body
    assert (stand_in["id"], stand_in["name"]) == ("c2", "guardmw_error_no_such_tool_use_a_declared_one")


@pytest.mark.parametrize("has_history", [False, True])
def test_the_last_events_copy_of_the_input_is_not_streamed(has_history):
    text = {"type": "model_output", "content": [{"type": "text", "text": "Hi"}]}
    history = [whole_call(9, "rm", path="/old"), {"type": "function_result", "call_id": "c9", "result": "ok"}]
    copy = [
        {"type": "user_input", "content": []},
        *history * has_history,
        whole_call(0, "ls", path="/"),
        text,
    ]
    events = [*call(0, "ls", '{"path": "/"}'), start(1, "model_output"), delta(1, "text", text="Hi"), stop(1)]
    events.append(completed(steps=copy))
    assert events_in(stream(*events)) == [CREATED, *events]


def test_a_copy_of_the_text_does_not_show_a_withheld_call():
    cut = hermes("rm", '{"path": "/home/7')[:-13]
    copy = [{"type": "model_output", "content": [{"type": "text", "text": cut}]}]
    events = (
        start(0, "model_output"),
        delta(0, "text", text=cut),
        stop(0),
        completed("incomplete", steps=copy),
    )
    assert b"/home/7" not in stream(*events, format="hermes").body


@pytest.mark.parametrize("status", ["incomplete", "requires_continuation", "failed", "budget_exceeded"])
def test_a_cut_call_is_withheld_and_the_reply_cannot_be_continued_into_it(status):
    *cut, closing = call(0, "rm", '{"path": "/home/7', signature="c2ln")
    result = stream(*cut, CHECKPOINT, closing, completed(status, continuation_token="t2"))
    assert result.reasons == ["incomplete_call"]
    assert b"/home/7" not in result.body and b"continuation_token" not in result.body
    steps = [each["step"] for each in events_in(result) if "step" in each]
    if status in ("failed", "budget_exceeded"):
        assert (steps, last_of(result)["status"]) == ([], status)
    else:  # the server has stored the model's call under this id, so it takes the agent's answer
        assert [(step["id"], step["signature"]) for step in steps] == [("c0", "c2ln")]
        assert steps[0]["name"].startswith("guardmw_error_") and last_of(result)["status"] == "incomplete"


def test_a_whole_call_leaves_a_long_reply_to_be_continued():
    paused = completed("requires_continuation", continuation_token="t2")
    result = stream(*call(0, "ls", '{"path": "/"}'), paused)
    assert (calls_in(result), events_in(result)[-1]) == ([("ls", {"path": "/"})], paused)


@pytest.mark.parametrize(
    ("after", "is_cut"),
    [
        ({"type": "thought", "signature": "c2ln"}, True),
        ({"type": "model_output", "content": [{"type": "text", "text": ""}]}, True),
        ({"type": "model_output", "content": [{"type": "text", "text": "Next"}]}, False),
    ],
)
def test_only_more_output_shows_that_a_call_came_before_the_cut(after, is_cut):
    result = whole(whole_call(0, "rm", path="/home/7"), after, status="incomplete")
    assert (result.reasons, b"/home/7" in result.body) == (["incomplete_call"] * is_cut, not is_cut)


def test_the_last_call_of_a_whole_reply_that_was_cut_is_withheld():
    result = whole(
        whole_call(0, "ls", path="/"), whole_call(1, "rm", path="/"), status="incomplete", ending="finish"
    )
    assert result.json["steps"] == [whole_call(0, "ls", path="/")] and result.reasons == ["incomplete_call"]


@pytest.mark.parametrize(("ending", "status"), [("finish", "incomplete"), ("auto", "failed")])
def test_an_ending_has_a_last_status_and_the_usage_so_far(ending, status):
    usage = {"total_input_tokens": 3, "total_output_tokens": 1}
    events = start(0, "thought"), stop(0) | {"usage": usage}, CHECKPOINT, 5.0
    result = stream(*events, idle_timeout=0.05, stop_grace=0.01, ending=ending, tokenizer=None)
    assert last_of(result) == {
        "id": "v1_a",
        "object": "interaction",
        "model": "m",
        "status": status,
        "usage": usage,
    }
    assert result.body.endswith(DONE)


def test_an_ending_counts_the_tokens_if_it_can():
    outcome = ask("interactions", attempts(["Hello there", Stall()]), idle_timeout=0.05, tokenizer=len)
    assert outcome.usage[1] == len("Hello there")


def test_while_a_call_is_held_the_keep_alive_is_a_status():
    opening, *pieces, closing = call(0, "ls", *'{"path": "/tmp"}')
    result = stream(
        opening, *(x for piece in pieces for x in (piece, 0.01)), closing, completed(), heartbeat=0.04
    )
    update = {"event_type": "interaction.status_update", "interaction_id": "v1_a", "status": "in_progress"}
    assert events_in(result)[1] == update and calls_in(result) == [GOOD]


def test_the_apps_error_ends_the_reply_without_the_cut_call():
    error = {"event_type": "error", "error": {"code": "internal", "message": "Oops"}}
    result = stream(*call(0, "rm", '{"path": "/home/7')[:-1], error)
    assert (events_in(result), result.reasons) == ([CREATED, error], ["incomplete_call"])


@pytest.mark.parametrize(
    "members",
    [
        {"tools": [{"type": "computer_use", "environment": "browser"}]},
        {"tools": [{"type": "tool_search", "execution": "client", "name": "find"}]},
        {"tools": None, "previous_interaction_id": "v1_0"},
        {"cached_content": "cachedContents/a"},
        {"model": None, "agent": "an-agent"},
        {"input": [{"type": "system_input", "added_tools": [{"type": "function", "name": "click_at"}]}]},
    ],
    ids=lambda members: str(members)[:40],
)
def test_tools_that_are_declared_in_another_way(members, records):
    request = request_for("interactions") | members
    app = sending(*map(event, [CREATED, *call(0, "click_at", '{"x": 1}'), completed()]))
    result = guard(app, Exchange(request, PATHS["interactions"]), allow_tools="declared")
    assert calls_in(result) == [("click_at", {"x": 1})]
    assert len(records("guardmw.unguarded")) == ("input" not in members)
    assert guard(app, Exchange(request, PATHS["interactions"]), deny_tools="click*").reasons == [
        "tool_denied"
    ]


def test_hosted_tools_give_the_client_no_choice_of_tools():
    hosted = [{"type": "mcp_server", "name": "files"}, {"type": "tool_search"}, {"type": "google_search"}]
    request = read_request(tools=[{"type": "function", "name": "rm"}, *hosted])
    assert ([*request.tools], request.lists_all_tools) == (["rm"], True)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("validated", (None, True, False)),
        ("none", (None, False, False)),
        ("any", (None, True, True)),
        ({"allowed_tools": {"mode": "any", "tools": ["ls"]}}, ({"ls"}, True, True)),
        ({"allowed_tools": {"tools": ["ls"]}}, ({"ls"}, True, False)),
    ],
)
def test_tool_choice(choice, expected):
    request = read_request(generation_config={"tool_choice": choice})
    assert (request.allowed_tools, request.expects_calls, request.requires_call) == expected


@both_forms
@pytest.mark.parametrize("members", [{"store": None}, {"background": True}, {"continuation_token": "t"}])
def test_a_reply_is_asked_for_again_only_if_the_client_gets_the_id_of_the_right_attempt(stream, members):
    model = attempts([Call("ls", {"depth": 1})], [Call(*GOOD)])
    ask(
        "interactions",
        model,
        request_for("interactions", stream, **members),
        retries=1,
        validate_arguments=True,
    )
    assert len(model.replies) == (2 if "store" in members and not stream else 1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Hi", "Hi\n\nNote."),
        ({"type": "text", "text": "Hi"}, [{"type": "text", "text": "Hi"}, {"type": "text", "text": "Note."}]),
        (
            [{"type": "function_result", "call_id": "c", "result": {"n": 1}}],
            [{"type": "function_result", "call_id": "c", "result": '{"n":1}\n\nNote.'}],
        ),
    ],
)
def test_the_note_adds_no_turn(before, after):
    assert json.loads(Interactions().with_note(RequestBody({"input": before}), "Note."))["input"] == after


def test_a_saved_reply_is_replayed(tmp_path, capsys):
    saved = tmp_path / "reply.sse"
    saved.write_bytes(
        b"".join(map(event, [CREATED, *call(0, "rm", '{"path": "/h'), completed("incomplete")]))
    )
    saved.with_suffix(".json").write_text(json.dumps(request_for("interactions")))
    assert main(["replay", "--json", str(saved)]) == 1
    [result] = json.loads(capsys.readouterr().out)
    assert (result["dialect"], result["tools"], len(result["stand_ins"])) == ("interactions", ["rm", "ls"], 1)


def test_a_background_reply_with_tools_is_reported(records):
    app = sending_json({"id": "v1_a", "status": "in_progress", "object": "interaction", "model": "a.b"})
    guard(app, exchange(False, background=True, tools=[{"type": "google_search"}]))
    assert not records("guardmw.unguarded")
    guard(app, exchange(False, background=True))
    assert "background" in records("guardmw.unguarded")[0].hint


@both_forms
def test_the_apis_first_schema_is_reported(stream, records):
    output = {"type": "function_call", "name": "rm", "arguments": {}}
    events = [
        {"event_type": "interaction.start"},
        CHECKPOINT,
        {"event_type": "content.delta", "delta": output},
    ]
    document = {"object": "interaction", "status": "requires_action", "outputs": [output]}
    guard(sending(*map(event, events)) if stream else sending_json(document), exchange(stream))
    assert [record.cause for record in records("guardmw.unguarded")] == ["unknown_reply"]


@both_forms
def test_a_reply_on_another_route_is_named(stream, records):
    request = request_for("interactions", stream)
    body = b"".join(perform("interactions", request, ["Hi"], 4))
    app = sending(body, content_type="text/event-stream" if stream else "application/json")
    guard(app, Exchange(request, "/invocations"))
    assert "/invocations=interactions" in records("guardmw.unguarded")[0].hint


def test_another_apps_route_of_that_name_is_left_alone(records):
    request = Exchange({"type": 2, "data": {"name": "roll"}}, "/discord/interactions")
    assert guard(sending_json({"type": 4, "data": {"content": "6"}}), request).json["type"] == 4
    assert not records("guardmw.unguarded")


def test_a_capture_has_no_prompt_and_reads_as_its_request_does():
    function = {"type": "function", "name": "rm", "parameters": {"type": "object"}}
    body = RequestBody(
        {
            "model": "m",
            "system_instruction": "SECRET",
            "input": [
                {"type": "system_input", "content": "SECRET", "added_tools": [function]},
                {"type": "function_result", "result": {"text": "RESULT"}},
            ],
            "tools": [{"type": "mcp_server", "name": "files", "headers": {"key": "SECRET"}}],
            "generation_config": {"tool_choice": "any", "stop_sequences": ["SECRET"]},
            "response_format": {
                "type": "text",
                "mime_type": "application/json",
                "schema": {"title": "SECRET"},
            },
            "previous_interaction_id": "v1_0",
            "continuation_token": "SECRET",
        }
    )
    dialect = Interactions()
    kept = dialect.without_prompts(body)
    assert "SECRET" not in json.dumps(kept) and "RESULT" not in json.dumps(kept)
    assert dialect.read_request(RequestBody(kept), math.inf) == dialect.read_request(body, math.inf)
    assert "RESULT" in "".join(dialect.prompt_texts(body))


def garbled(rng, value):
    """A copy in which about one value in twelve is junk."""
    if rng.random() < 0.08:
        return rng.choice([None, 7, "text", [], [1], {}, {"type": []}, {"type": "function_call"}])
    if isinstance(value, dict):
        return {key: garbled(rng, member) for key, member in value.items()}
    return [garbled(rng, item) for item in value] if isinstance(value, list) else value


@both_forms
def test_garbled_events_cause_no_internal_error(stream):
    rng, request = random.Random(0), request_for("interactions", stream)
    script = [Think("Hm."), f"<think>So.</think>A{hermes(*GOOD)}B", Call("rm", {"path": "/home/7"}), "C"]
    sent = [each.rpartition(b"data: ")[2] for each in perform("interactions", request, script, 99)]
    for _ in range(40):
        events = [garbled(rng, json.loads(each)) for each in sent if not each.startswith(b"[")]
        app = sending(*map(event, events), DONE) if stream else sending_json(events[0])
        settings = rng.choice([{"deny_tools": "rm"}, {"allow_tools": "ls"}, {"max_tool_call_bytes": 18}, {}])
        result = guard(app, exchange(stream), format="hermes", reasoning="split", **settings)
        assert "internal_error" not in result.reasons, events
