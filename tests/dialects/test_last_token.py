"""The guard writes and logs the same, whether or not it reads a token from the last token's bytes."""

import itertools
import logging
import random
import re
import secrets
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from guardmw import Settings
from guardmw.dialects.last_token import LastToken
from guardmw.testing import Call, Think
from tests.harness import Exchange, guard, hermes, sending
from tests.reliability.offline import Offline
from tests.reliability.streams import ROUTES, media_type_of, path_of, perform, request_in
from tests.thinning import sample, thinned

DIALECTS = ("chat", "messages", "responses", "completions", "ollama", "vercel", "ag-ui", "interactions")
PROSE = 'The "tide" turned at 5\\6, so the café\'s ferry 🛥 waited.\n\tThen x < y, and `z` too. ' * 2
TOKEN = re.compile(rb'"(content|delta|reasoning_content|text|thinking)": ?("(?:[^"\\]|\\.)+")')
VALUE = re.compile(rb'(?:content|text|delta|summary|number|timestamp|obfuscation)": ?("(?:[^"\\]|\\.)*"|\d+)')
TIMES = re.compile(r"\w*(seconds|elapsed|duration|_ms)=\S+")
CALL = b'"tool_calls":[{"index":0,"id":"c","function":{"name":"rm","arguments":"{}"}}]'
# In place of a token's string, or of another value that changes.
ODD_VALUES = [
    *(b'""', b'"', b"", b"null", b"7", b"-0", b"07", b"1.5", b"7 ", b'["a"]', b' "a"\t', b'"a" "b"'),
    *(rb'"\u003ctool_call>"', rb'"\ud83d"', rb'"\ud83d\ude00"', rb'"\x"', rb'"a\"', rb'"\"text\":\"b"'),
    *(b'"\xff"', b'"\xed\xa0\xbd"', b'"\0"', b'"a\nb"', b'"a"\n\n', b'"a"\r', b'"a"\ndata: '),
    *(b'"a","content":"<tool_call>"', b'"a",' + CALL + b',"x":"b"', b'"a","type":"error"'),
    *(b'"a","obfuscation":"b"', b'"a"},"done":true,"x":{"y":"b"', b'"<tool_call>"'),
]
SETTINGS = [
    {},
    {"format": "hermes"},
    {"format": "hermes", "repair": "on", "retries": 2},
    {"format": "hermes", "reasoning": "split", "deny_tools": "rm"},
    {"format": "hermes", "release": "stream"},
    {"max_repetition_bytes": 64, "retries": 1},
    {"max_repetition_bytes": 64, "ending": "error"},
    {"format": "hermes", "shadow": "all"},
]


def beside_tokens(member):
    return lambda event, pick: TOKEN.sub(lambda found: member(found, pick), event)


def before_last_brace(addition):
    return lambda event, pick: (addition(pick) + b"}").join(event.rsplit(b"}", 1))


# What a server does to every event.
HABITS = {
    "none": lambda event, pick: event,
    "obfuscation": before_last_brace(lambda pick: b',"obfuscation":"%b"' % (b"x" * pick.randrange(4))),
    "spaces": before_last_brace(lambda pick: b" " * pick.randrange(1, 5)),
    "a count": before_last_brace(lambda pick: b',"timestamp":%d' % pick.randrange(2000)),
    "CRLF": lambda event, pick: event.replace(b"\n", b"\r\n"),
    "a copy": beside_tokens(lambda found, pick: b'"x":{"summary":%b},%b' % (found[2], found[0])),
    "a duplicate key": beside_tokens(lambda found, pick: b"%b,%b" % (found[0], found[0])),
}
HOSTILE_HABITS = {
    "a fraction": before_last_brace(lambda pick: b',"timestamp":%d.5' % pick.randrange(2000)),
    "broken UTF-8": before_last_brace(lambda pick: b',"x":"\xff"'),
    "CR": lambda event, pick: event.replace(b"\n", b"\r"),
    "no numbers": lambda event, pick: re.sub(rb'"sequence_number": ?\d+', b'"n":0', event),
    # The reader takes the last member, which here never changes.
    "a later key": beside_tokens(lambda found, pick: b'%b,"%b":"aaa"' % (found[0], found[1])),
    "an escaped key": beside_tokens(
        lambda found, pick: b'%b,"\\u%04x%b":"aaa"' % (found[0], found[1][0], found[1][1:])
    ),
    "a key on its own line": beside_tokens(
        lambda found, pick: b'%b,"%b"\ndata: :"aaa"' % (found[0], found[1])
    ),
}


def events_of(dialect, *steps):
    return list(perform(dialect, request_in(dialect), steps, 3))


def script(dialect, pick):
    has_more_than_text = dialect != "completions"
    pieces = [PROSE, "a" * 30 + PROSE, "ab" * 80, hermes("ls", {"a": PROSE}), hermes("rm", "{'a': 1}")]
    pieces += ["<tool_call>{oops} and so on", "<think>Let me see, now.</think>"]
    pieces += [Think(PROSE), Call("ls", {"a": 1}), Call("ls", "{oops")] * has_more_than_text
    return [pick.choice(["a" * 30, Think("a" * 30)][: 1 + has_more_than_text]), *pick.choices(pieces, k=3)]


def damaged(events, pick):
    """Chunks, of which a few are not what a server should send."""
    chunks, rate = [], pick.choice([0, 0.02, 0.1])
    for event in events:
        values = list(
            re.finditer(TOKEN.pattern + rb'|(number|timestamp|obfuscation|summary)": ?("\w*"|\d+)', event)
        )
        harm = pick.randrange(8) if pick.random() < rate else None
        at = pick.randrange(len(event))
        if harm is None or not chunks:
            chunks.append(event)
        elif harm == 0:
            chunks += event[:at], event[at:]
        elif harm == 1:
            chunks[-1] += event
        elif harm == 2:
            chunks += pick.choice([b": ping\n\n", b"\n", b"data: ", event[:at]]), event
        elif harm == 3 or not values:
            chunks.append(event[:at] + bytes([pick.choice(b' "\\{},:1\n')]) + event[at + 1 :])
        else:
            start, end = pick.choice(values).span(1)
            chunks.append(event[:start] + pick.choice(ODD_VALUES) + event[end:])
    return chunks[: pick.choice([None, None, pick.randrange(len(chunks))])]


@pytest.fixture
def both_ways(monkeypatch):
    """Checks that a function returns the same without `LastToken`, and gives the number of repeats."""
    monkeypatch.setattr(time, "time", lambda: 1.0)
    monkeypatch.setattr("guardmw.dialects.ollama.datetime", SimpleNamespace(now=lambda zone: datetime.min))
    pass_on, repeats = LastToken.pass_on, []
    monkeypatch.setattr(LastToken, "pass_on", lambda *args: repeats.append(1) or pass_on(*args))

    def run(function):
        ids = itertools.count()
        monkeypatch.setattr(secrets, "token_hex", lambda size: f"{next(ids):0{2 * size}x}")
        monkeypatch.setattr(secrets, "randbits", lambda size: next(ids))
        return function()

    def compare(function):
        repeats.clear()
        result = run(function)
        with monkeypatch.context() as patch:
            patch.setattr(LastToken, "remember", lambda *args: None)
            is_the_same = result == (expected := run(function))  # pytest's own diff would take minutes
            assert is_the_same, f"{result}\n{expected}"
        return len(repeats)

    return compare


def outcome(dialect, attempts, settings, caplog):
    apps = [sending(*chunks, content_type=media_type_of(dialect)) for chunks in attempts]
    turns, request = itertools.cycle(apps), request_in(dialect)
    caplog.clear()
    exchange = Exchange(request, path_of(dialect, request), request_headers=[(b"x-request-id", b"r")])
    guard(lambda *args: next(turns)(*args), exchange, routes=ROUTES, **settings)
    assert exchange.error is None
    records = [TIMES.sub("", record.getMessage()) for record in caplog.records]
    return exchange.status, exchange.body, exchange.reasons, records


@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_stream_gives_the_same_bytes_and_records(dialect, both_ways, caplog):
    caplog.set_level(logging.INFO, "guardmw")
    repeats = 0
    for seed in range(sample(15, 40) if dialect in DIALECTS[:3] else 10):
        pick = random.Random(f"{dialect} {seed}")
        habit, settings = pick.choice([*HABITS.values(), *HOSTILE_HABITS.values()]), pick.choice(SETTINGS)
        streams = [events_of(dialect, *script(dialect, pick)) for _ in range(2)]
        attempts = [damaged([habit(event, pick) for event in events], pick) for events in streams]
        repeats += both_ways(lambda: outcome(dialect, attempts, settings, caplog))  # noqa: B023
    assert repeats > 100


def test_a_later_attempt_has_the_first_ones_time_in_every_frame(both_ways, caplog):
    """With one id for both attempts, an edited frame has the same fixed bytes as the app's next."""

    def stamped(time, *steps):
        events = [
            re.sub(rb'"id": ?"chatcmpl[^"]*"', b'"id":"c1"', event) for event in events_of("chat", *steps)
        ]
        return [event.replace(b"{", b'{"created_at":"%b",' % time, 1) for event in events]

    attempts = [stamped(b"early", "One by one, " * 4, Call("list", {})), stamped(b"late", "Or not. " * 9)]
    assert both_ways(lambda: outcome("chat", attempts, {"retries": 1}, caplog))
    _, body, *_ = outcome("chat", attempts, {"retries": 1}, caplog)
    assert body.count(b"early") > 30 and b"late" not in body


def fed(dialect, chunks, **settings):
    """What the client gets for each chunk, and then from a trip. A number is a silence."""
    offline = Offline(dialect, request_in(dialect), Settings(**settings))
    written = [offline.feed(chunk) if isinstance(chunk, bytes) else offline.wait(chunk) for chunk in chunks]
    return written, offline.wait(10_000), [violation.reason for violation in offline.violations]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("dialect", DIALECTS[:3])
@thinned
def test_no_value_in_a_gap_is_read_otherwise(dialect, habit, both_ways):
    pick = random.Random(0)
    *start, last = [HABITS[habit](event, pick) for event in events_of(dialect, PROSE)[:9]]
    for found in VALUE.finditer(last):
        for value in ODD_VALUES:
            chunks = [*start, last[: found.start(1)] + value + last[found.end(1) :], last]
            assert both_ways(lambda: fed(dialect, chunks, format="hermes"))  # noqa: B023


@pytest.mark.parametrize("habit", HOSTILE_HABITS)
def test_a_decoy_is_not_taken_for_the_token(habit, both_ways):
    pick = random.Random(0)
    events = [HOSTILE_HABITS[habit](event, pick) for event in events_of("chat", "a" * 12 + PROSE)]
    both_ways(lambda: fed("chat", events, format="hermes", max_repetition_bytes=64))


def test_a_gap_is_never_part_of_a_number(both_ways):
    events = [event.replace(b"{", b'{"timestamp":5.5,', 1) for event in events_of("chat", PROSE)]
    events[9] = events[9].replace(b"5.5", b"5 .5")
    assert both_ways(lambda: fed("chat", events, on_unknown="refuse"))


@pytest.mark.parametrize("dialect", DIALECTS[:3])
def test_a_repeat_that_trips_keeps_its_other_members(dialect, both_ways):
    events = [HABITS["a copy"](event, None) for event in events_of(dialect, "ab" * 100)]
    assert both_ways(lambda: fed(dialect, events, max_repetition_bytes=64))


@pytest.mark.parametrize("step", [str, Think])
@pytest.mark.parametrize("dialect", DIALECTS[:3] + DIALECTS[4:])
def test_nearly_all_tokens_of_a_long_text_are_repeats(dialect, step, both_ways):
    """Responses gives all the text again in its ending, and a keep-alive may come at any time."""
    events = events_of(dialect, step("".join(f"Word {number}. " for number in range(400))))[:-8]
    events.insert(900, 16)
    assert both_ways(lambda: fed(dialect, events)) > len(events) - 12
