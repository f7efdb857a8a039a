"""`create_parser` and the guard repair the same text into the same calls."""

import pytest

from tests.dialects.apis import CHAT, Says
from tests.parsers.repair.repairing import SCHEMAS, VIK, declare, hermes, parse

RIGHT = '{"port": "Vik", "days": 2}'
STRICT = {**SCHEMAS, "tide_at": {**SCHEMAS["tide_at"], "required": ["port"]}}
TEXTS = {
    "a type": (hermes('{"port": "Vik", "days": "2"}'), [VIK]),
    "a key": (hermes('{"Port": "Vik", "days": 2}'), [VIK]),
    "a name, and a type by its schema": (hermes('{"port": "Vik", "days": "2"}', "Tide-At"), [VIK]),
    "a wrapper": (hermes(f'{{"params": {RIGHT}}}'), [VIK]),
    "the misspelt name as a wrapper": (hermes(f'{{"Tide-At": {RIGHT}}}', "Tide-At"), [VIK]),
    "a null, in sloppy JSON": (hermes("{'port': 'Vik', days: 2, note: None,}"), [VIK]),
    "the same call in another spelling": (hermes('{"port": "Vik", "days": "2"}') + hermes(RIGHT), [VIK]),
    "the same call twice": (hermes(RIGHT) * 2, [VIK, VIK]),
}


@pytest.mark.parametrize("case", TEXTS)
@pytest.mark.parametrize("repair", ["on", "types", "syntax,names"])
def test_the_parser_and_the_guard_agree(case, repair):
    text, repaired = TEXTS[case]
    result = CHAT.ask(
        Says(text), request={"tools": declare(STRICT)}, format="hermes", repair=repair, ending="finish"
    )
    calls = parse("hermes", text, STRICT, repair=repair).calls
    assert CHAT.read(result).calls == calls
    assert calls == repaired or repair != "on"
