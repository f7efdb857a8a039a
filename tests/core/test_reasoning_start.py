"""STARTS_IN_REASONING describes a template. The request and the server can overrule it."""

import pytest

from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Item, Says, Thinks, each_api, either_form, pieces
from tests.harness import hermes

SETTINGS = {"format": "hermes", "reasoning": "split", "starts_in_reasoning": True}


@each_api()
@either_form
def test_the_text_is_reasoning_up_to_the_closer(api, stream):
    seen = api.read(api.ask(Says(*pieces("Carry one.</think>Eleven.")), stream=stream, **SETTINGS))
    assert (seen.reasoning, seen.text) == ("Carry one.", "Eleven.")


@each_api()
@either_form
def test_the_text_is_the_answer_if_the_server_has_set_the_reasoning_apart(api, stream):
    answer = Says(*pieces("Eleven." + hermes("ls", {"path": "/"})))
    seen = api.read(api.ask(Thinks("Carry one."), answer, stream=stream, **SETTINGS))
    assert (seen.reasoning, seen.text, seen.calls) == ("Carry one.", "Eleven.", [("ls", {"path": "/"})])


@either_form
def test_the_text_is_the_answer_if_the_request_turns_thinking_off(stream):
    request = {"chat_template_kwargs": {"enable_thinking": False}}
    text = Says(*pieces("Eleven." + hermes("rm", '{"path": "/sr')[:-13]))
    result = CHAT.ask(text, stream=stream, request=request, finish="cut", ending="finish", **SETTINGS)
    seen = CHAT.read(result)
    assert (seen.reasoning, seen.text, result.reasons) == ("", "Eleven.", ["incomplete_call"])


@pytest.mark.parametrize("reasoning", ["", "Carry one."])
def test_an_answer_in_json_may_come_with_no_reasoning(reasoning):
    text = Says(*pieces((reasoning and f"{reasoning}</think>") + '{"sum": 11}'))
    seen = CHAT.read(CHAT.ask(text, request={"response_format": {"type": "json_object"}}, **SETTINGS))
    assert (seen.reasoning, seen.text) == (reasoning, '{"sum": 11}')


@each_api()
@pytest.mark.parametrize(("answer", "formats"), [([], ["hermes"]), ([Says("No need.")], [])])
def test_a_call_that_is_left_in_the_reasoning_is_logged(api, answer, formats, records):
    api.ask(Thinks(*pieces("So: " + hermes("ls", {"path": "/"}))), *answer)
    assert [record.looks_like for record in records("guardmw.unparsed_call")] == formats


@pytest.mark.parametrize("switch", ["enable_thinking", "think", "thinking"])
@pytest.mark.parametrize("is_on", [False, True])
def test_a_switch_at_the_top_of_the_request(switch, is_on):
    seen = CHAT.read(CHAT.ask(Says("Eleven."), request={switch: is_on}, **SETTINGS))
    assert (seen.reasoning, seen.text) == (("Eleven.", "") if is_on else ("", "Eleven."))


@pytest.mark.parametrize(
    ("api", "hidden"),
    [
        (MESSAGES, {"type": "redacted_thinking", "data": "c2ln"}),
        (MESSAGES, {"type": "thinking", "thinking": "", "signature": "c2ln"}),
        (RESPONSES, {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "c2ln"}),
    ],
)
@either_form
def test_the_text_is_the_answer_after_hidden_reasoning(api, hidden, stream):
    result = api.ask(Item(hidden), Says(*pieces("Eleven.")), stream=stream, **SETTINGS)
    assert api.read(result).text == "Eleven."
    assert result.body == api.ask(Item(hidden), Says(*pieces("Eleven.")), stream=stream, enabled=False).body
