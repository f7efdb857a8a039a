"""Calls that only look whole, or look like two, must not reach the client so."""

import pytest

from tests.dialects.apis import CHAT, Calls, Says, each_api, either_form, pieces
from tests.harness import DONE, chunk, guard, hermes, piece, sending
from tests.reliability.clock import virtual_time
from tests.thinning import thinned

pytestmark = virtual_time

ARGUMENTS = '{"path": "/var/tmp"}'
LS = ("ls", {"path": "/var/tmp"})
SLOPPY = "<tool_call>{'name': 'ls', 'arguments': {'path': '/var/tmp'}}</tool_call>"


@each_api()
@pytest.mark.parametrize("empty", [["{}"], ["null"], ["{", "}"], ["{ }"]], ids=str)
@thinned
def test_empty_arguments_wait_through_a_silence_for_the_real_ones(api, empty):
    result = api.ask(Calls("ls", *empty, 0.4, ARGUMENTS, final=ARGUMENTS))
    assert (api.read(result).calls, result.reasons) == ([LS], [])


@each_api()
@pytest.mark.parametrize("empty", [["{}"], ["{", "}"]], ids=str)
def test_empty_arguments_go_out_at_a_normal_finish_and_not_at_a_cut(api, empty):
    assert api.read(api.ask(Calls("ls", *empty))).calls == [("ls", {})]
    assert api.read(api.ask(Calls("ls", *empty), finish="cut", ending="finish")).calls == []


@each_api()
def test_empty_arguments_go_out_once_the_next_call_has_arguments(api):
    result = api.ask(Calls("ls", "{}"), Calls("rm", '{"pa', id="call_2"), finish="cut", ending="finish")
    assert (api.read(result).calls, result.trips[0].withheld) == ([("ls", {})], ("rm",))


def test_calls_that_are_all_announced_with_placeholders_wait_for_their_arguments():
    announced = [piece("{}", name, index, id=name) for index, name in enumerate(["ls", "rm"])]
    app = sending(*announced, piece(ARGUMENTS), 0.4, piece(ARGUMENTS, index=1), chunk("tool_calls"), DONE)
    assert guard(app).chat.calls == [LS, ("rm", LS[1])]


@each_api()
@either_form
@pytest.mark.parametrize("order", [1, -1], ids=["text first", "structured first"])
def test_a_call_in_the_text_and_its_twin_without_arguments_are_one(api, stream, order, records):
    parts = [Says(*pieces(hermes(*LS))), Calls("ls", "{}")][::order]
    result = api.ask(*parts, stream=stream, format="hermes")
    assert (api.read(result).calls, result.reasons) == ([LS], [])
    assert [record.tool for record in records("guardmw.withheld_call")] == ["ls"]


@each_api()
@pytest.mark.parametrize("finish", ["calls", "cut"])
def test_a_call_without_arguments_survives_the_text_after_it(api, finish):
    seen = api.read(api.ask(Calls("rm", "{}"), Says(hermes(*LS), " Done"), format="hermes", finish=finish))
    assert seen.calls == [("rm", {}), LS]


@pytest.mark.parametrize(
    ("text", "count"),
    [(SLOPPY + hermes(*LS), 1), (hermes(*LS) + SLOPPY, 1), (SLOPPY * 2, 2), (hermes(*LS) * 2, 2)],
    ids=["corrected", "echoed", "sloppy twice", "right twice"],
)
def test_a_call_in_two_spellings_is_one_call(text, count):
    assert CHAT.read(CHAT.ask(Says(*pieces(text)), format="hermes", repair="on")).calls == [LS] * count


@each_api()
@pytest.mark.parametrize("repair", ["off", "on"])
def test_cut_arguments_with_doubled_braces_are_withheld_under_any_chunking(api, repair):
    text = '{{"path": "/var"}'
    for tokens in [list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]:
        result = api.ask(Calls("rm", *tokens), finish="cut", repair=repair, ending="finish")
        assert api.read(result).calls == [] and result.reasons, tokens


@pytest.mark.parametrize("tokens", [["{", ARGUMENTS], ["{", "{", ARGUMENTS[:6], ARGUMENTS]])
def test_cumulative_arguments_may_begin_with_a_lone_brace(tokens):
    assert CHAT.read(CHAT.ask(Calls("ls", *tokens))).calls == [LS]


def test_a_name_that_keeps_growing_is_refused_early():
    app = sending(*(piece(name=f"part{number:04}", id="c") for number in range(500)), chunk("stop"), DONE)
    [trip] = guard(app, deny_tools="*shell*").trips
    assert (trip.reason, trip.limit, trip.seen) == ("tool_call_bytes", 256, 264)
