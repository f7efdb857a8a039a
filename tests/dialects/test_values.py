"""Values keep their text through decoding and writing, and are counted rightly."""

import json
import random

import pytest
from msgspec import Raw

from guardmw.testing import Call
from guardmw.wire import decoding
from guardmw.wire.decoding import TooManyValues, decode_verbatim
from guardmw.wire.jsonio import dumps
from tests.harness import Exchange, guard, hermes, sending
from tests.recovering import request_for
from tests.reliability.streams import PATHS, perform
from tests.thinning import sample

NUMBERS = b"[0.10,1E+2,-0.0,1e-400,1e999,9007199254740993.125,123456789012345678901234567890]"
ODD = b'[NaN,-Infinity,Infinity,"\\udc00 \\ud83d",{"\\ud83d":%b},%b]' % (NUMBERS, b"9" * 5000)
MANY = b"[%b]" % b",".join([b'{"token":"]","logprob":-Infinity}'] * 20_000)


@pytest.mark.parametrize("values", [NUMBERS, ODD], ids=["numbers", "odd"])
@pytest.mark.parametrize("logprobs", [b"[]", MANY], ids=["small", "large"])
def test_what_is_read_is_written_with_the_same_text(values, logprobs):
    data = b'{"a":%b,"logprobs":%b,"b":%b}' % (values, logprobs, values)
    assert dumps(decode_verbatim(data)) == data


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses", "gemini", "ollama"])
@pytest.mark.parametrize("padding", [0, 60_000])
def test_a_rewritten_reply_keeps_its_values(dialect, padding):
    request = request_for(dialect, stream=False)
    path = PATHS[dialect].replace(":streamG", ":g")
    [body] = perform(dialect, request, [hermes("rm", f'{{"path": "a", "n": {NUMBERS.decode()}}}')], 9)
    body = body.replace(b"{", b'{"vendor":%b,"padding":[%b0],' % (ODD, b"0," * padding), 1)
    result = guard(sending(body, content_type="application/json"), Exchange(request, path), format="hermes")
    assert b"<tool_call>" not in result.body and ODD in result.body
    assert result.body.count(NUMBERS) == 2


def test_a_request_that_is_sent_again_keeps_its_values():
    bodies = []

    async def app(scope, receive, send):
        bodies.append((await receive())["body"])
        await sending(*perform("chat", request_for("chat"), [Call("rm", {})], 9))(scope, receive, send)

    request = json.dumps(request_for("chat")).encode().replace(b"{", b'{"vendor":%b,' % ODD, 1)
    guard(app, Exchange(request), retries=1, deny_tools="rm")
    assert [ODD in body for body in bodies] == [True, True] and bodies[1] != request


def random_value(dice, depth):
    kind = dice.randrange(5 if depth else 2)
    if kind < 2:
        return "".join(dice.choices(['"', "\\", ",", "[", "}", ":", 'probs":['], k=4)) if kind else 7
    if kind == 2:
        return [random_value(dice, depth - 1) for _ in range(dice.randint(1, 4))]
    keys = dice.sample(["a", "b\\", "logprobs", "c,"], dice.randint(1, 3))
    return {key: random_value(dice, depth - 1) for key in keys}


def count(value):
    """The values inside this one, with their keys."""
    if isinstance(value, Raw):
        return decoding._VALUES_PER_BULK
    if isinstance(value, dict):
        assert not isinstance(value.get("logprobs"), dict | list)
        return sum(2 + count(member) for member in value.values())
    return sum(1 + count(item) for item in value) if isinstance(value, list) else 0


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 64, 4096])
def test_the_count_is_exact_wherever_slices_end(slice_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "_SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(decoding, "_FEW_VALUES", 0)
    monkeypatch.setattr(decoding, "_FEW_BYTES", 0)
    dice = random.Random(slice_bytes)
    for _ in range(sample(15, 60)):
        value = [random_value(dice, 4)]
        data = json.dumps(value, indent=dice.choice([None, 1])).encode()
        monkeypatch.setattr(decoding, "MAX_VALUES", 10**6)
        decoded = decode_verbatim(data)
        assert json.loads(dumps(decoded)) == value
        assert decode_verbatim(data[: dice.randrange(len(data))]) is None
        monkeypatch.setattr(decoding, "MAX_VALUES", count(decoded))
        assert decode_verbatim(data) == decoded
        monkeypatch.setattr(decoding, "MAX_VALUES", count(decoded) - 1)
        with pytest.raises(TooManyValues):
            decode_verbatim(data)


@pytest.mark.parametrize("logprobs", [b"[]", MANY], ids=["few values", "many values"])
def test_long_integers_in_large_json_are_not_converted(logprobs):
    data = b'{"a":[7,%b],"logprobs":%b}' % (b",".join([b"-" + b"38" * 200] * 400), logprobs)
    assert dumps(value := decode_verbatim(data)) == data
    assert list(map(type, value["a"][:2])) == [int, Raw]
    assert list(map(type, decoding.decode_schema(data)["a"][:2])) == [int, float]
