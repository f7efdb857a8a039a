"""The fast lane changes the cost and never the result."""

import re

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardmw.reply import streamed
from guardmw.reply.lane import Lane
from guardmw.testing import Call, Drop, OutOfTokens, ScriptedModel, Think
from tests.harness import Exchange, chat_request, guard, hermes, sending

PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
REQUEST = chat_request(prompt="Go", input="Go", max_tokens=9)
PROSE = "".join(f'Line {n}: "é"\n' for n in range(60))
ARGUMENTS = {"text": PROSE, "rows": [{"n": n} for n in range(20)]}
STEPS = [PROSE, "a < b", Think(PROSE), hermes("rm", ARGUMENTS), hermes("rm", ARGUMENTS)[:500], "again " * 99]
STEPS += [Call("ls", ARGUMENTS), Call("ls", '{"a": "' + "x" * 99), f"<think>{PROSE}</think>"]
SETTINGS = st.fixed_dictionaries(
    {"shadow": st.sampled_from(["none", "repetition"])},
    optional={
        "format": st.just("hermes"),
        "release": st.sampled_from(["reply", "stream"]),
        "reasoning": st.just("split"),
        "max_tool_call_bytes": st.just(700),
        "max_repetition_bytes": st.just(256),
    },
)


def noisy(number, event):
    """With an id and padding, which differ in every event."""
    return b"id: %d\n" % number + event.replace(b"}\n\n", b',"obfuscation":"%b"}\n\n' % (b"x" * (number % 7)))


def record(path, *steps):
    async def events():
        return [event async for event in ScriptedModel(*steps).events(REQUEST, path)]

    return anyio.run(events)


def outcome(events, path, **settings):
    result = guard(sending(*events), Exchange(REQUEST, path), **settings)
    return re.sub(rb"_[0-9a-f]{24}", b"_id", result.body), [
        (t.reason, t.enforced and t.seen) for t in result.trips
    ]


def no_lane(*arguments, **keywords):
    raise LookupError


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=25)
@given(
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=3),
    ending=st.sampled_from([[], [OutOfTokens()], [Drop()]]),
    noise=st.booleans(),
    batch=st.sampled_from([1, 1, 3]),
    settings=SETTINGS,
)
def test_the_result_is_that_of_the_ordinary_path(path, steps, ending, noise, batch, settings):
    if path == "/v1/completions":
        steps = [step for step in steps if isinstance(step, str)]
    events = [noisy(*each) if noise else each[1] for each in enumerate(record(path, *steps, *ending))]
    events = [b"".join(events[at : at + batch]) for at in range(0, len(events), batch)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streamed, "Lane", no_lane)
        ordinary = outcome(events, path, **settings)
    assert outcome(events, path, **settings) == ordinary


@pytest.mark.parametrize("path", [path for path in PATHS if path != "/v1/completions"])
@pytest.mark.parametrize("step", [PROSE, Think(PROSE), hermes("rm", ARGUMENTS), Call("rm", ARGUMENTS)])
def test_most_tokens_take_it(path, step, monkeypatch):
    taken, feed = [], Lane.feed
    monkeypatch.setattr(Lane, "feed", lambda lane, data: taken.append(feed(lane, data)) or taken[-1])
    events = record(path, step)
    if "messages" not in path:  # which has no padding
        events = [noisy(*each) for each in enumerate(events)]
    assert outcome(events, path, format="hermes")[1] == []
    assert sum(taken) > 0.8 * len(events)
