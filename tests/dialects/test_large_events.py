"""Large replies and requests pass up to the limits on values and names. `benchmarks.stalls` times them."""

import json
import tracemalloc

import pytest

from guardmw import Settings
from guardmw.dialects import DIALECTS
from guardmw.dialects.body import RequestBody
from guardmw.testing import Call
from guardmw.wire.decoding import MAX_NAME_CHARACTERS, MAX_VALUES
from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Says, each_api, either_form, wire
from tests.dialects.large import (
    BULK,
    BULK_PLACES,
    LOGPROB,
    MIB,
    PLACES,
    RM,
    array,
    beside_an_image,
    images,
    in_input,
    listing,
    turns_of,
    whole,
    with_bulk_in,
    with_logprobs,
    with_vendor_member,
)
from tests.harness import Exchange, guard, hermes, sending
from tests.reliability.offline import Offline
from tests.reliability.streams import WITH_STRUCTURED_CALLS, perform, request_in
from tests.thinning import sample, thinned

COPIES = 8  # of the bytes; as Python objects, these inputs take more


def peak_of(app, exchange, **settings):
    tracemalloc.start()
    try:
        # Tracing makes everything many times slower.
        result = guard(app, exchange, parse_timeout=None, parse_budget=None, **settings)
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_defaults():
    assert (Settings().max_event_bytes, Settings().max_request_tools) == (64 * MIB, 10_000)


@each_api()
def test_logprobs_may_exceed_the_limit_on_values(api):
    body = with_logprobs(api, sample(3, 20) * MIB)
    assert 8 * body.count(LOGPROB) > MAX_VALUES  # each has five values and three keys
    result = guard(whole(body), api.exchange(stream=False))
    assert (result.status, result.reasons, result.body == body) == (200, [], True)


@either_form
def test_five_images_pass(stream):
    parts = images(5, 4 * MIB)
    result = RESPONSES.ask(*parts, stream=stream)
    body = wire(RESPONSES.stream(*parts)) if stream else json.dumps(RESPONSES.whole(*parts)).encode()
    assert (result.status, result.reasons, result.body == body) == (200, [], True)


@each_api()
@pytest.mark.parametrize("kind", ["text", "call", "call in the text", "denied call"])
@thinned
def test_logprobs_are_not_decoded(api, kind):
    parts = [RM] if kind in ("call", "denied call") else []
    text = hermes("rm", RM.text) if kind == "call in the text" else "Hi."
    body = with_logprobs(api, MIB // 2, *parts, text=f"So. {text}")
    settings = {"format": "hermes", "deny_tools": "rm" if kind == "denied call" else None}
    result, peak = peak_of(whole(body), api.exchange(stream=False), **settings)
    if kind == "denied call":
        assert (result.reasons, b"secret" in result.body) == (["tool_denied"], False)
    else:
        assert api.read(result).calls == ([] if kind == "text" else [("rm", {"path": "/secret"})])
        assert kind == "call in the text" or result.body.count(b'"logprob"') == body.count(b'"logprob"')
    assert peak < COPIES * len(body)


@each_api()
@pytest.mark.parametrize("carrier", [b"Hello", b'"rm"'], ids=["text", "call"])
def test_an_event_with_too_many_values_trips_undecoded(api, carrier):
    bulk = array(b"[]", 2 * MIB)
    result, peak = peak_of(sending(*with_vendor_member(api, carrier, bulk)), api.exchange())
    assert (result.reasons, b"/secret" in result.body) == (["event_bytes"], False)
    assert "500,000 JSON values" in result.trips[0].detail
    assert peak < COPIES * len(bulk)


@each_api()
@pytest.mark.parametrize("odd", [b'"\\ud83d"', b"NaN"], ids=["half an emoji", "NaN"])
def test_an_odd_value_beside_an_image_costs_one_copy_at_most(api, odd):
    def ask(value):
        exchange = beside_an_image(api, value, 4 * MIB)
        result, peak = peak_of(api.app(RM), exchange, deny_tools="rm")
        assert result.reasons == ["tool_denied"]
        return peak / len(exchange.request)

    assert ask(odd) < ask(b'"plain"') + 1.5


def test_a_long_array_of_blocks_passes():
    block = {"type": "text", "text": ","}
    body = json.dumps({**MESSAGES.whole(Says("Hi.")), "content": [block] * 33_000}).encode()
    result = guard(whole(body), MESSAGES.exchange(stream=False), max_repetition_bytes="off")
    assert (result.reasons, result.body == body) == ([], True)


@each_api()
def test_punctuation_in_a_long_conversation_is_no_value(api):
    turns = [{"role": "user", "content": '{"a": [1, 2], "b\\\\": {}},' * 40}] * 4000
    result = guard(api.app(RM), api.exchange(**{turns_of(api): turns}), deny_tools="rm")
    assert result.reasons == ["tool_denied"]


def test_a_prompt_of_token_ids_passes_at_any_length():
    request = b'{"model": "m", "prompt": [%b]}' % array(b"7", 4 * MAX_VALUES)
    body = b'{"choices": [{"index": 0, "text": "Hi.", "finish_reason": "stop"}]}'
    result = guard(whole(body), Exchange(request, "/v1/completions"))
    assert (result.reasons, result.body) == ([], body)
    assert DIALECTS["completions"].count_prompt_ids(RequestBody(request)) == 2 * MAX_VALUES


@pytest.mark.parametrize(
    ("cause", "members"),
    [
        ("the model's name", lambda name: {"model": name}),
        ("a tool's name", lambda name: {"tools": [CHAT.tool(name)]}),
    ],
)
def test_a_name_past_the_limit_is_refused(cause, members):
    name = "n" * MAX_NAME_CHARACTERS
    assert guard(CHAT.app(Says("Hi.")), CHAT.exchange(**members(name))).status == 200
    result = guard(unreachable, CHAT.exchange(**members(name + "n")))
    assert result.status == 413 and f"{cause} has more than 2,048" in result.json["error"]["message"]


each_place = pytest.mark.parametrize(("api", "members"), PLACES.values(), ids=PLACES)


def declarations(api, count):
    return json.dumps([api.tool(f"tool_{n}") for n in range(count)]).encode()


async def unreachable(scope, receive, send):
    raise AssertionError("the request reached the app")


def assert_refused(result):
    assert (result.status, result.reasons) == (400, ["request_tools"])
    assert result.json["guardmw"]["reason"] == "request_tools" and result.json["error"]["message"]


@each_place
def test_too_many_tools_are_refused(api, members):
    result = guard(api.app(Says("Hi.")), listing(api, members, declarations(api, 4)), max_request_tools=5)
    assert (result.status, result.reasons) == (200, [])
    assert_refused(guard(unreachable, listing(api, members, declarations(api, 6)), max_request_tools=5))


@each_api()
def test_the_limit_on_tools_is_exact_and_can_be_switched_off(api):
    def status(count, limit):
        exchange = listing(api, {"tools": BULK}, declarations(api, count))
        return guard(api.app(Says("Hi.")), exchange, max_request_tools=limit).status

    assert [status(5, 5), status(6, 5), status(10_001, "off")] == [200, 400, 200]


def test_tools_in_all_places_add_up():
    tools = [RESPONSES.tool(name) for name in "abcdef"]
    request = in_input({"type": "additional_tools", "role": "developer", "tools": tools[:2]})
    request["tools"] = [*tools[2:4], {"type": "namespace", "name": "all", "tools": tools[4:]}]
    assert_refused(guard(unreachable, RESPONSES.exchange(**request), max_request_tools=5))


def test_added_tools_count_in_messages():
    tools = [{"type": "tool_definition", "definition": MESSAGES.tool(name)} for name in "abcd"]
    turn = {"role": "system", "content": [{"type": "tool_addition", "tool": tool} for tool in tools]}
    assert_refused(guard(unreachable, MESSAGES.exchange(messages=[turn]), max_request_tools=5))


@each_api()
def test_a_tool_with_a_large_schema_is_one_tool(api):
    tool = api.tool("ls", properties={f"key_{n}": {"enum": [{}, {}, "},{"]} for n in range(50)})
    assert api.ask(Says("Hi."), request={"tools": [tool]}, max_request_tools=1).status == 200


@pytest.mark.parametrize("place", BULK_PLACES)
def test_a_request_with_too_many_values_is_refused_undecoded(place):
    exchange = with_bulk_in(CHAT, place, 3 * MIB)
    result, peak = peak_of(unreachable, exchange)
    assert (result.status, result.reasons) == (413, ["request_bytes"])
    assert "500,000 JSON values" in result.json["error"]["message"]
    assert peak < 4 * len(exchange.request)


@pytest.mark.parametrize(
    ("value", "reason"),
    [(b"[" * 10**5 + b"]" * 10**5, "depth"), (b"1" * 5000, "tool_denied")],
    ids=["deep", "long"],
)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", WITH_STRUCTURED_CALLS)
def test_json_too_big_for_python_carries_no_call_past(dialect, stream, value, reason):
    request = request_in(dialect, stream=stream)
    events = perform(dialect, request, [Call("rm", {})], token_size=9)
    body = b"".join(event.replace(b'"name":"rm"', b'"a":%b,"name":"rm"' % value) for event in events)
    reply = Offline(dialect, request, Settings(deny_tools="rm"))
    output = reply.feed(body) + reply.close()
    assert reply.violations[0].reason == reason and b'"id":"call_' not in output.replace(b"call_id", b"id")
