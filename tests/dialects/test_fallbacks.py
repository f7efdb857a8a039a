"""Anthropic's `fallback` block, and blocks that close as incomplete, as its SDK and tool runner take them."""

from contextlib import suppress

import anthropic
import anyio
import httpx2
import pytest

from guardmw import GuardMiddleware
from tests.dialects.apis import MESSAGES, Calls, Item, Says, Thinks, each_release, pieces
from tests.dialects.blocks import outline
from tests.harness import guard, hermes, sending
from tests.reliability.clock import virtual_time

INCOMPLETE = {"incomplete": True}
FALLBACK = Item(
    {"type": "fallback", "from": {"model": "m"}, "to": {"model": "spare"}, "trigger": {"type": "refusal"}},
    closing={"incomplete": False},
)
ASKED = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Tidy up."}]}
KEPT = Calls("rm", '{"path": ', '"/tmp/old"}', id="call_kept")
REFUSED = {
    "only a name": Calls("rm"),
    "whole": Calls("rm", '{"path": ', '"/srv"}'),
    "incomplete, only a name": Calls("rm", closing=INCOMPLETE),
    "incomplete, half": Calls("rm", '{"path": "/sr', closing=INCOMPLETE),
    "incomplete, whole": Calls("rm", '{"path": ', '"/srv"}', closing=INCOMPLETE),
}
each_refused = pytest.mark.parametrize("refused", REFUSED.values(), ids=REFUSED)
either_request = pytest.mark.parametrize("members", [{}, {"fallbacks": "default"}], ids=["plain", "asked"])


def client_of(app):
    http_client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), trust_env=False)
    return anthropic.AsyncAnthropic(
        base_url="http://127.0.0.1:9", api_key="unused", max_retries=0, http_client=http_client
    )


def final_message(app, **members):
    async def ask():
        tools = [MESSAGES.tool("rm")]
        async with (
            client_of(app) as client,
            client.beta.messages.stream(**ASKED, tools=tools, **members) as stream,
        ):
            return (await stream.get_final_message()).to_dict()

    return anyio.run(ask)


def paths_removed(app, tolerated=(), **settings):
    """What the SDK's tool runner runs, when `app` gives the first turn."""
    removed, turns = [], [app]

    @anthropic.beta_async_tool
    async def rm(path: str = "/") -> str:
        """Remove a path."""
        removed.append(path)
        return "Gone."

    async def model(scope, receive, send):
        await (turns.pop() if turns else MESSAGES.app(Says("Done.")))(scope, receive, send)

    async def run():
        async with client_of(GuardMiddleware(model, **settings)) as client:
            runner = client.beta.messages.tool_runner(**ASKED, tools=[rm], stream=True, fallbacks="default")
            with suppress(*tolerated):
                async for stream in runner:
                    await stream.get_final_message()

    anyio.run(run)
    return removed


@each_release
def test_the_runner_runs_an_ordinary_call(release):
    assert paths_removed(MESSAGES.app(Says("Yes."), KEPT), release=release) == ["/tmp/old"]


@each_release
@each_refused
def test_the_runner_never_runs_a_refused_call(refused, release):
    # A client that has seen part of a call may get the error ending.
    tolerated = [anthropic.APIStatusError] if release == "stream" else []
    app = MESSAGES.app(refused, FALLBACK, Says("I will not."), finish="stop")
    assert paths_removed(app, tolerated, release=release) == []


@each_release
@pytest.mark.parametrize("kind", [Says, Thinks])
def test_the_runner_runs_the_call_of_the_fallback_model(kind, release):
    app = MESSAGES.app(kind("Let me", closing=INCOMPLETE), FALLBACK, KEPT)
    assert paths_removed(app, release=release) == ["/tmp/old"]


@each_release
def test_of_a_call_on_each_side_the_runner_runs_the_second(release):
    app = MESSAGES.app(REFUSED["incomplete, half"], FALLBACK, KEPT)
    assert paths_removed(app, release=release) == ["/tmp/old"]


@either_request
@each_refused
@pytest.mark.parametrize("release", ["call", "reply"])
def test_a_refused_call_is_withheld_and_the_reply_goes_on(refused, members, release, records):
    app = MESSAGES.app(Says("Well."), refused, FALLBACK, Says("I will not."), finish="stop")
    message = final_message(GuardMiddleware(app, release=release), **members)
    assert outline(message["content"]) == ["Well.", "fallback", "I will not."]
    assert (message["stop_reason"], message["model"], records()) == ("end_turn", "spare", [])
    assert [record.tool for record in records("guardmw.withheld_call")] == ["rm"]


def test_a_call_before_a_fallback_is_withheld_from_a_whole_reply(records):
    result = MESSAGES.ask(REFUSED["whole"], FALLBACK, KEPT, stream=False)
    assert outline(result.json["content"]) == ["fallback", ("rm", {"path": "/tmp/old"})]
    assert (result.json["stop_reason"], result.trips) == ("tool_use", [])
    assert [record.tool for record in records("guardmw.withheld_call")] == ["rm"]


@pytest.mark.parametrize("between", [0.4, Says("Also,")], ids=["a pause", "text"])
@virtual_time
def test_calls_wait_for_the_end_if_the_request_has_fallbacks(between):
    app = MESSAGES.app(REFUSED["whole"], between, FALLBACK, Says("No."), finish="stop")
    result = guard(app, MESSAGES.exchange(fallbacks=[{"model": "spare"}]))
    assert (b"/srv" in result.body, result.trips, MESSAGES.read(result).finish) == (False, [], "stop")


@virtual_time
def test_without_fallbacks_a_closed_call_goes_out_in_silence():
    result = MESSAGES.ask(KEPT, 30, idle_timeout=0.6, stop_grace=0.01, ending="error")
    assert (b"/tmp/old" in result.body, result.reasons) == (True, ["idle_timeout"])


def test_a_call_in_the_text_before_a_fallback_is_withheld(records):
    app = MESSAGES.app(Says(*pieces(hermes("rm", {"path": "/srv"}))), FALLBACK, Says("No."))
    message = final_message(GuardMiddleware(app, format="hermes"), fallbacks="default")
    assert (outline(message["content"]), message["stop_reason"]) == (["fallback", "No."], "end_turn")
    assert [record.tool for record in records("guardmw.withheld_call")] == ["rm"]


def test_a_fallback_without_a_call_passes_byte_for_byte():
    steps = MESSAGES.stream(Says("Su", closing=INCOMPLETE), FALLBACK, Says("No."))
    result = guard(sending(*steps), MESSAGES.exchange(fallbacks="default"))
    assert (result.body, result.trips) == (b"".join(steps), [])


@either_request
def test_indexes_are_reused_through_several_fallbacks(members):
    parts = [Says("A", closing=INCOMPLETE), FALLBACK, REFUSED["incomplete, half"], FALLBACK, Says("B"), KEPT]
    app = MESSAGES.app(*parts)
    expected = outline(final_message(app)["content"])
    assert expected == ["fallback", "fallback", "B", ("rm", {"path": "/tmp/old"})]
    assert outline(final_message(GuardMiddleware(app), **members)["content"]) == expected


@pytest.mark.parametrize("name", [name for name in REFUSED if name.startswith("incomplete")])
def test_an_incomplete_call_at_the_token_limit_is_a_trip(name):
    result = MESSAGES.ask(Says("Well."), REFUSED[name], finish="cut", ending="finish")
    seen = MESSAGES.read(result)
    assert (seen.calls, seen.finish, result.reasons) == ([], "cut", ["incomplete_call"])


def test_an_incomplete_call_leaves_a_refusal_its_own_stop_reason(records):
    result = MESSAGES.ask(Says("Well."), REFUSED["incomplete, whole"], finish="refusal")
    seen = MESSAGES.read(result)
    assert (seen.calls, seen.finish, result.trips) == ([], "refusal", [])
    assert [record.tool for record in records("guardmw.withheld_call")] == ["rm"]
