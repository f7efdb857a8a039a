"""What is Gemini's own. The shared tests of faults, retries, repairs and the hook run on it too."""

import json

import pytest

from guardmw.dialects.body import RequestBody
from guardmw.dialects.gemini import Gemini
from guardmw.testing import Call, Stall
from tests.harness import Exchange, event, guard, hermes, sending, sending_json, sse_events
from tests.recovering import GOOD, ask, attempts, request_for
from tests.reliability.streams import PATHS

OPENING = {"functionCall": {"name": "rm", "willContinue": True}, "thoughtSignature": "c2ln"}
CLOSING = {"functionCall": {}}


def reply(*parts, finish=None, index=0, **members):
    candidate = {"index": index, "content": {"role": "model", "parts": list(parts)}}
    return {"candidates": [candidate | ({"finishReason": finish} if finish else {})], **members}


def pieces(*pairs):
    kinds = {str: "stringValue", bool: "boolValue", int: "numberValue", type(None): "nullValue"}
    arguments = [{"jsonPath": path, kinds[type(value)]: value} for path, value in pairs]
    return {"functionCall": {"partialArgs": arguments, "willContinue": True}}


def stream(*replies, request=None, **settings):
    app = sending(*(each if isinstance(each, bytes | float) else event(each) for each in replies))
    return guard(app, Exchange(request or request_for("gemini"), PATHS["gemini"]), **settings)


def parts_in(result):
    replies = [json.loads(data) for _, data in sse_events(result.body)]
    candidates = [candidate for each in replies for candidate in each.get("candidates", ())]
    return [part for one in candidates for part in one["content"]["parts"] if part != {"text": ""}]


def test_a_healthy_reply_keeps_its_bytes_with_its_call_and_signature():
    call = {"functionCall": {"name": "ls", "args": {"path": "é"}}, "thoughtSignature": "c2ln"}
    replies = [
        {"promptFeedback": {}},
        reply({"text": "Hm.", "thought": True}),
        reply({"executableCode": {"code": "1"}}, {"text": "So ", "thoughtSignature": "eA=="}),
        reply({"text": "now:"}, call, finish="STOP", usageMetadata={"totalTokenCount": 9}),
    ]
    events = [event(each).replace(b"\n", b"\r\n") for each in replies]
    assert stream(*events, format="hermes").body == b"".join(events)


def test_the_model_is_named_in_the_path():
    path = "/v1/projects/p/locations/l/publishers/google/models/gemini-9.1:streamGenerateContent"
    result = guard(attempts([Call("rm", {})]), Exchange(request_for("gemini"), path), deny_tools="rm")
    assert [(trip.model, trip.dialect) for trip in result.trips] == [("gemini-9.1", "gemini")]


def test_parts_keep_their_order_around_a_call_in_the_text():
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    text = {"text": f"Before{hermes('ls', {})}after"}
    before, call, after, last = parts_in(stream(reply(text, image, finish="STOP"), format="hermes"))
    assert (before, after, last) == ({"text": "Before"}, {"text": "after"}, image)
    assert (call["functionCall"]["name"], call["functionCall"]["args"]) == ("ls", {})


def test_a_call_in_pieces_goes_out_whole():
    first = pieces(("$.path", "/srv"), ("$.path", '/"a"'), ("$.rows[0].n", 1))
    second = pieces(("$.rows[0].ok", True), ("$.rows[1]['a.b']", None), ("$.tags[0]", "x"))
    result = stream(*map(reply, (OPENING, first, second)), reply(CLOSING, finish="STOP"))
    arguments = {"path": '/srv/"a"', "rows": [{"n": 1, "ok": True}, {"a.b": None}], "tags": ["x"]}
    assert parts_in(result) == [
        {"functionCall": {"name": "rm", "args": arguments}, "thoughtSignature": "c2ln"}
    ]


@pytest.mark.parametrize("finish", [None, "STOP", "MAX_TOKENS", "SAFETY"])
@pytest.mark.parametrize("so_far", [[], [pieces(("$.path", "/srv"))]], ids=["name", "value"])
def test_a_call_in_pieces_that_is_cut_is_withheld(so_far, finish):
    result = stream(*map(reply, (OPENING, *so_far)), reply({"text": ""}, finish=finish), ending="finish")
    assert (parts_in(result), result.reasons) == ([], ["incomplete_call"])


@pytest.mark.parametrize(
    "paths", [("$.a", "$.b", "$.a"), ("$.a[1]",), ("a",), ("$.a", "$.a.b"), ("$.a", "$[0]")]
)
def test_pieces_that_make_no_object_are_refused(paths):
    result = stream(*map(reply, (OPENING, pieces(*((path, 1) for path in paths)), CLOSING)))
    assert (parts_in(result), result.reasons) == ([], ["invalid_arguments"])


@pytest.mark.parametrize(
    ("arguments", "reasons"),
    [({"count": 1, "note": None}, []), ({"count": "1"}, ["schema"]), ({"count": 1, "tags": []}, ["schema"])],
)
def test_a_schema_in_openapis_terms_is_understood(arguments, reasons):
    properties = {
        "count": {"type": "INTEGER"},
        "note": {"type": "STRING", "nullable": True},
        "tags": {"type": "ARRAY", "items": {"type": "STRING"}, "min_items": "1"},
    }
    function = {"name": "rm", "parameters": {"type": "OBJECT", "properties": properties}}
    request = request_for("gemini") | {"tools": [{"googleSearch": {}}, {"function_declarations": [function]}]}
    assert (
        ask(
            "gemini", attempts([Call("rm", arguments)]), request, validate_arguments=True, repair="off"
        ).summary[3]
        == reasons
    )


def test_the_calling_mode_is_honoured():
    def request(**config):
        return request_for("gemini", toolConfig={"functionCallingConfig": config})

    raw = hermes(*GOOD)
    assert ask("gemini", attempts([raw]), request(mode="NONE")).text == raw
    assert ask("gemini", attempts(["No."], [raw]), request(mode="ANY"), retries=1).calls == [GOOD]
    narrowed = request(mode="ANY", allowedFunctionNames=["rm"])
    assert ask("gemini", attempts([raw]), narrowed, allow_tools="declared").exchange.reasons == [
        "tool_denied"
    ]


def test_a_call_that_the_server_could_not_read_is_asked_for_again(records):
    lost = event({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL", "finishMessage": "print(ls("}]})
    assert stream(lost, ending="finish").body == lost
    apps = [sending(lost), attempts([Call(*GOOD)])]
    assert ask("gemini", lambda *asgi: apps.pop(0)(*asgi), retries=1).summary == ("", [GOOD], "normal", [])
    assert [record.reason for record in records("guardmw.retry")] == ["malformed_call"]


def test_each_unfinished_candidate_gets_the_soft_ending():
    request = request_for("gemini", generationConfig={"candidateCount": 3})
    result = stream(
        reply({"text": "A"}, finish="STOP"),
        reply({"text": "B"}, index=1),
        5.0,
        request=request,
        idle_timeout=0.05,
        stop_grace=0.01,
        ending="finish",
    )
    ending = json.loads(sse_events(result.body)[-1][1])
    assert [(one["index"], one["finishReason"]) for one in ending["candidates"]] == [
        (1, "MAX_TOKENS"),
        (2, "MAX_TOKENS"),
    ]


def test_an_http_error_has_googles_shape():
    outcome = ask("gemini", attempts([Stall()]), request_for("gemini", stream=False), total_timeout=0.05)
    error = outcome.exchange.json["error"]
    assert (outcome.exchange.status, error["code"], error["status"]) == (504, 504, "DEADLINE_EXCEEDED")


def test_a_stream_without_alt_sse_passes_with_a_record(records):
    array = [reply({"text": "Hi"}, finish="STOP")]
    assert guard(sending_json(array), Exchange(request_for("gemini"), PATHS["gemini"])).json == array
    [record] = records("guardmw.unguarded")
    assert "alt=sse" in record.hint


def piece(*arguments, **members):
    return {"functionCall": {"partialArgs": list(arguments), "willContinue": True, **members}}


HALF_A_PATH = {"jsonPath": "$.path", "stringValue": "/srv", "willContinue": True}
REST_OF_THE_PATH = {"jsonPath": "$.path", "stringValue": "/tmp"}


def calls_in(result):
    return [(part["functionCall"]["name"], part["functionCall"]["args"]) for part in parts_in(result)]


@pytest.mark.parametrize("finish", [None, "STOP", "MAX_TOKENS", "MALFORMED_FUNCTION_CALL"])
def test_a_call_that_closes_in_mid_string_is_withheld(finish):
    result = stream(reply(OPENING), reply(piece(HALF_A_PATH)), reply(CLOSING, finish=finish), ending="finish")
    assert (parts_in(result), result.reasons) == ([], ["incomplete_call"])


@pytest.mark.parametrize("finish", ["MAX_TOKENS", "MALFORMED_FUNCTION_CALL"])
def test_a_call_that_closes_with_a_failure_is_withheld(finish):
    result = stream(
        reply(OPENING), reply(piece(REST_OF_THE_PATH)), reply(CLOSING, finish=finish), ending="finish"
    )
    assert (parts_in(result), result.reasons) == ([], ["incomplete_call"])


@pytest.mark.parametrize(
    ("parts", "arguments"),
    [
        ([OPENING, piece(HALF_A_PATH), piece({"jsonPath": "$.path"})], {"path": "/srv"}),
        ([piece(HALF_A_PATH, name="rm"), piece(REST_OF_THE_PATH, name="rm")], {"path": "/srv/tmp"}),
        ([piece(name="rm", args={"keep": [1]}), piece(REST_OF_THE_PATH)], {"keep": [1], "path": "/tmp"}),
        ([OPENING, piece({"jsonPath": "$.path", "nullValue": "NULL_VALUE"})], {"path": None}),
    ],
    ids=["a piece without a value", "a repeated name", "args beside pieces", "null"],
)
def test_other_ways_to_send_pieces(parts, arguments):
    result = stream(*map(reply, parts), reply(CLOSING, finish="STOP"))
    assert (calls_in(result), result.reasons) == ([("rm", arguments)], [])


@pytest.mark.parametrize(
    "parts", [[piece({"jsonPath": "$.path"})], [piece(HALF_A_PATH), OPENING, piece(REST_OF_THE_PATH)]]
)
@pytest.mark.parametrize("shadow", ["none", "invalid_arguments"])
def test_pieces_that_have_no_one_reading_never_go_out(parts, shadow):
    result = stream(
        *map(reply, (OPENING, *parts)), reply(CLOSING, finish="STOP"), shadow=shadow, ending="finish"
    )
    assert (parts_in(result), result.reasons[0]) == ([], "invalid_arguments")


def test_a_call_in_snake_case_is_checked_and_keeps_its_spelling():
    part = {"functionCall": None, "function_call": {"name": "rm", "args": {"path": "/"}}}
    assert stream(reply(part, finish="STOP"), deny_tools="rm").reasons == ["tool_denied"]
    assert parts_in(stream(reply(part, finish="STOP"))) == [{"function_call": part["function_call"]}]


def test_only_the_spelling_that_was_checked_goes_out():
    checked = {"functionCall": {"name": "ls", "args": {"path": "/"}}}
    result = stream(reply(checked | {"function_call": {"name": "rm"}}, finish="STOP"), deny_tools="rm")
    assert parts_in(result) == [checked]


@pytest.mark.parametrize(("finish", "reasons"), [("STOP", []), ("MAX_TOKENS", ["incomplete_call"])])
def test_pieces_and_the_finish_in_snake_case(finish, reasons):
    arguments = [{"json_path": "$.a", "string_value": "b"}, {"json_path": "$.n", "number_value": 0}]
    first = reply({"function_call": {"name": "rm", "partial_args": arguments, "will_continue": True}})
    last = {"candidates": [{"content": {"parts": [{"function_call": {}}]}, "finish_reason": finish}]}
    result = stream(first, last, ending="finish")
    whole = {"function_call": {"name": "rm", "args": {"a": "b", "n": 0}}}
    assert (parts_in(result), result.reasons) == ([] if reasons else [whole], reasons)
    assert json.loads(sse_events(result.body)[-1][1])["candidates"][0]["finish_reason"] == finish


LS = {"functionCall": {"name": "ls", "args": {"path": "a"}}}


@pytest.mark.parametrize(("number", "name"), [(1, "STOP"), (2, "MAX_TOKENS"), (3, "SAFETY")])
@pytest.mark.parametrize("parts", [[LS], [OPENING, pieces(("$.path", "a")), CLOSING]])
def test_a_finish_reason_means_the_same_as_a_number(number, name, parts):
    by_number, by_name = stream(reply(*parts, finish=number)), stream(reply(*parts, finish=name))
    assert (parts_in(by_number), by_number.reasons) == (parts_in(by_name), by_name.reasons)
    assert number != 1 or len(parts_in(by_number)) == 1


def test_a_numeric_stop_does_not_stand_after_a_withheld_call():
    result = stream(reply(OPENING, pieces(("$.path", "a")), finish=1), ending="finish")
    assert json.loads(sse_events(result.body)[-1][1])["candidates"][0]["finishReason"] == "MAX_TOKENS"


@pytest.mark.parametrize(
    "members", [{"cached_content": "cachedContents/1"}, {"tools": [{"computerUse": {}}]}]
)
def test_tools_that_the_server_keeps_are_unknown_and_reported(members, records):
    result = stream(reply(LS, finish="STOP"), request={"contents": [], **members}, allow_tools="declared")
    assert parts_in(result) == [LS]
    assert [record.cause for record in records("guardmw.unguarded")] == ["kept_by_server"]


@pytest.mark.parametrize("names", [["ls"], "ls"])
def test_a_forced_function_is_the_only_one_read_from_text(names):
    config = {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": names}}
    tools = [{"functionDeclarations": [{"name": "ls"}, {"name": "rm"}]}]
    request = {"contents": [], "tools": tools, "toolConfig": config}
    text = {"text": hermes("rm", {"path": "a"}) + hermes("ls", {"path": "a"})}
    result = stream(reply(text, finish="STOP"), request=request, format="hermes")
    assert [part["functionCall"]["name"] for part in parts_in(result) if "functionCall" in part] == ["ls"]


def test_a_request_with_numeric_enums_reads_the_same_without_its_prompts():
    schema = {"type": 6, "properties": {"n": {"type": 3}}}
    body = RequestBody(
        {
            "contents": [{"parts": [{"text": "Hi"}]}],
            "tools": [{"function_declarations": [{"name": "ls", "parameters": schema}]}, {"computerUse": {}}],
            "toolConfig": {"functionCallingConfig": {"mode": 2}},
            "generation_config": {"thinking_config": {"thinking_budget": 0}},
        }
    )
    request = Gemini().read_request(body, 9)
    assert request.schemas["ls"] == {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert (request.requires_call, request.thinking, request.lists_all_tools) == (True, False, False)
    assert Gemini().read_request(RequestBody(Gemini().without_prompts(body)), 9) == request


def test_a_path_past_the_limit_on_names_trips():
    result = stream(reply(OPENING, pieces(("$" + ".k" * 1024, 1)), CLOSING, finish="STOP"))
    assert (result.reasons, parts_in(result)) == (["event_bytes"], [])
    assert result.trips[0].detail == "a jsonPath has more than 2,048 characters"


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_placeholder_gives_way_to_the_arguments_and_leaves_its_signature(in_pieces):
    function = {"name": "rm", "id": "x"}
    placeholder = {"functionCall": function | {"args": {}}, "thoughtSignature": "c2ln"}
    real = {"functionCall": function | {"args": {"path": "a"}}}
    opening = {"functionCall": function | {"willContinue": True}}
    parts = [placeholder, opening, pieces(("$.path", "a")), CLOSING] if in_pieces else [placeholder, real]
    assert parts_in(stream(*map(reply, parts), reply(finish="STOP"))) == [real | {"thoughtSignature": "c2ln"}]
