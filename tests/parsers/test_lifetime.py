"""An app may make a format for each request, so what is built from one must go when it does."""

import gc
import weakref
from secrets import token_hex

import pytest

from guardmw.formats import Form, Format, JsonEnvelope, LiteralCall, NameThenJson, TaggedValues
from guardmw.parsers.cursor import Markers
from guardmw.parsers.events import MalformedCall
from guardmw.parsers.overrun import Overrun
from tests.parsers.reading import parser_for, read

# `m` is a marker that no other format has, and stands for `@` in the text.
BODIES = {
    "envelope": (lambda m: JsonEnvelope(), '{"name": "tide_at", "arguments": {"port": "Vik"}}'),
    "named": (lambda m: NameThenJson(f"<a{m}>", f"<id{m}>"), 'tide_at<id@>7<a@>{"port": "Vik"}'),
    "tagged": (
        lambda m: TaggedValues(
            f"<k{m}>", f"</v{m}>", name_closer=f"<n{m}>", key_closer=f"</k{m}>", value_opener=f"<v{m}>"
        ),
        "tide_at<n@><k@>port</k@><v@>Vik</v@>",
    ),
    "python": (lambda m: LiteralCall(f"do{m}:"), 'do@:tide_at(port="Vik")'),
    "delimited": (lambda m: LiteralCall(delimiter=f"<q{m}>"), "tide_at{port:<q@>Vik<q@>}"),
}


def patterns_alive():
    gc.collect()
    return sum(type(item) in (Markers, Overrun) for item in gc.get_objects())


def use_a_new_format(make_body, call):
    """Read reasoning, a broken call and a whole one, and return weak references to the row's parts."""
    m = token_hex(4)
    form = Form(make_body(m), f"<s{m}>", f"</s{m}>", call_opener=f"<c{m}>", call_closer=f"</c{m}>")
    format = Format("once", form, reasoning=[(f"<t{m}>", f"</t{m}>")], end_of_turn=f"<end{m}>")
    broken = call[:-1] + ("></v@>" if call.endswith(">") else "]")
    text = f"Hm.</t@><s@><c@>{broken}</c@><c@>{call}</c@></s@><end@>"
    result = read(format, text.replace("@", m), starts_in_reasoning=True, split_reasoning=True)
    assert (result.reasoning, result.calls) == ("Hm.", [("tide_at", {"port": "Vik"})])
    assert len(result.only(MalformedCall)) == 1
    return [weakref.ref(part) for part in (format, form, form.body)]


@pytest.mark.parametrize("body", BODIES)
def test_a_format_and_its_patterns_are_freed(body):
    before = patterns_alive()
    references = [reference for _ in range(3) for reference in use_a_new_format(*BODIES[body])]
    assert patterns_alive() <= before
    assert [reference() for reference in references] == [None] * 9


def test_parsers_of_one_format_share_its_patterns():
    format = Format("kept", Form(JsonEnvelope(), "<kept>", "</kept>"))
    text = "<kept>" + BODIES["envelope"][1] + "</kept> Done."
    parser_for(format).feed(text)
    before = patterns_alive()
    parser = parser_for(format)
    parser.feed(text)
    assert patterns_alive() == before
