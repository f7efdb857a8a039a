"""Work grows in step with the reply, and only parsers spend the parse budget."""

import time

import pytest

import guardmw
from tests.core.counting import assert_linear
from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Calls, Item, Says, each_api, either_form, wire
from tests.harness import DONE, ENVELOPE, Exchange, chunk, event, guard, hermes, sending
from tests.thinning import thinned


@pytest.mark.parametrize("kind", ["text", "parsed text", "calls", "completions"])
def test_an_event_costs_the_same_among_many_choices(kind):
    def token(index, n):
        if kind == "completions":
            return event(
                {**ENVELOPE, "object": "text_completion", "choices": [{"index": index, "text": "a "}]}
            )
        if kind != "calls":
            return chunk(index=index, content=f"word{n} ")
        function = [{"name": "ls", "arguments": '{"a"'}, {"arguments": ": 1"}, {"arguments": "}"}][n]
        return chunk(index=index, tool_calls=[{"index": 0, "function": function}])

    def case(choices):
        steps = [token(index, n) for n in range(3) for index in range(choices)]
        if kind == "completions":
            request = {"model": "m", "prompt": "Hi", "stream": True, "n": choices}
            return sending(*steps, DONE), Exchange(request, "/v1/completions")
        finishes = [chunk("stop", index) for index in range(choices)]
        return sending(*steps, *finishes, DONE), CHAT.exchange(n=choices)

    assert_linear(case, format="hermes" if kind == "parsed text" else "none")


@each_api(RESPONSES, MESSAGES)
@pytest.mark.parametrize("format", ["none", "hermes"])
def test_many_annotations(api, format):
    def case(count):
        notes = [{"type": "url_citation", "url": f"page-{n}"} for n in range(count)]
        if api is RESPONSES:
            return api.app(Says("See.", members={"annotations": notes})), api.exchange()
        deltas = [{"type": "citations_delta", "citation": note} for note in notes]
        block = Item({"type": "text", "text": ""}, [{"type": "text_delta", "text": "See."}, *deltas])
        return api.app(block), api.exchange()

    assert_linear(case, format=format)


@each_api()
@pytest.mark.parametrize("delivery", ["call", "reply", "stream", "whole"])
@pytest.mark.parametrize("form", ["structured", "bare", "text"])
@thinned("api", "form")
def test_many_calls(api, form, delivery):
    stream = delivery != "whole"

    def case(count):
        if form == "text":
            parts = [Says(*(hermes("ls", {"n": n}) for n in range(count)))]
        else:
            arguments = '{"n": 1}' if form == "structured" else "" if stream else "{}"
            parts = [Calls(f"tool_{n}", arguments, id=f"call_{n}") for n in range(count)]
        return api.app(*parts, stream=stream), api.exchange(stream)

    assert_linear(case, format="hermes", max_tool_calls=None, release=delivery if stream else "call")


@each_api(RESPONSES, MESSAGES)
@either_form
def test_many_blocks_of_text(api, stream):
    def case(count):
        return api.app(*(Says(f"Line {n}.") for n in range(count)), stream=stream), api.exchange(stream)

    assert_linear(case, format="hermes")


@each_api()
def test_ordinary_events_do_not_spend_the_parse_budget(api):
    steps = api.stream(Says(*(f"word{n} " for n in range(4000))))
    batches = [wire(steps[start : start + 500]) for start in range(0, len(steps), 500)]
    result = guard(sending(*batches), api.exchange(), parse_budget=0.002)
    assert (result.reasons, result.body == wire(steps)) == ([], True)


def test_many_choices_do_not_spend_the_parse_budget():
    steps = [chunk(index=n % 16, content=f"word{n} ") for n in range(4000)]
    steps += [*(chunk("stop", index) for index in range(16)), DONE]
    result = guard(sending(*steps), CHAT.exchange(n=16), parse_budget=0.002)
    assert (result.reasons, result.body == wire(steps)) == ([], True)


def test_events_that_a_parser_does_not_see_do_not_spend_its_budget():
    steps = CHAT.stream(Says("Let me see."), Says(hermes("ls", {})))
    steps[2:2] = [chunk(choice={"logprobs": {"content": [{"token": "a", "logprob": -1.5}] * 20}})] * 8000
    result = guard(sending(*steps), format="hermes", parse_budget=0.03)
    assert (result.reasons, b'"tool_calls"' in result.body) == ([], True)


class Spinning:
    """Burns 10 ms of CPU time on each feed."""

    def __init__(self, tools):
        pass

    def feed(self, text):
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
        return [guardmw.Text(text)]

    def close(self):
        return []


@each_api()
@pytest.mark.parametrize(("ending", "finish"), [("finish", "cut"), ("auto", "error")])
def test_a_parsers_own_work_spends_the_budget(api, ending, finish):
    result = api.ask(Says(*["word ", 0.001] * 50), format=Spinning, parse_budget=0.03, ending=ending)
    assert (result.reasons, api.read(result).finish) == (["parse_budget"], finish)
