"""The pythonic format, against `ast`. Ours takes more than Python does, and must agree where both take it."""

import ast
import json
import re
import warnings

from fuzz.dice import Dice
from tests.parsers.reading import read_chunks

# These may leave a call as text, which is safe: a comment, a form feed, a line continued outside a string, a
# prefixed string that continues another, an escape that a path or a pattern is unlikely to mean, and a sign
# that stands apart from its number.
MAY_STAY_TEXT = re.compile(r"""[#\f]|\\[\r\nbf]|['"]\s*[rRuU]['"]|['"][A-Za-z]:\\|[-+][\s(]""")


def seeds():
    for value in (
        r"""['a\n\x41\101\u00e9\N{DASH}\
b', "c" 'd', r'\'e', u'', '''f'g''', ""]""",
        "{'a': (1, -2.5e3, +0x1F, 0o7, 0b1, 1_000, .5, 5., 00), 1: None, 'b': [True, False, (), (1,), (2)]}",
    ):
        yield b"\0\0" + value.encode()


def as_json(node):
    """Raises ValueError for whatever has no one meaning in JSON."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            return list(map(as_json, items))
        case ast.Dict(keys, values) if all(isinstance(getattr(key, "value", None), str) for key in keys):
            return {as_json(key): as_json(value) for key, value in zip(keys, values, strict=True)}
        case ast.Constant(str() | int() | float() | None) | ast.UnaryOp(operand=ast.Constant()):
            return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))
    raise ValueError


def by_python(text):
    """The arguments of the one call in `text`, or None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            match ast.parse(text, mode="eval").body:
                case ast.List([ast.Call(ast.Name("ring_bell"), [], [ast.keyword("a", value)])]):
                    return {"a": as_json(value)}
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None


def check(data):
    dice = Dice(data)
    chunks, value = dice.chunker(), dice.text()
    text = f"[ring_bell(a={value})]"
    result = read_chunks("pythonic", [text])
    assert read_chunks("pythonic", chunks(text)) == result
    if (expected := by_python(text)) is None:
        return
    if result.calls or not MAY_STAY_TEXT.search(value):
        assert json.dumps(result.calls) == json.dumps([("ring_bell", expected)])
