"""Each dialect, given a well-formed reply that may say anything: the output is well formed too."""

import random
from dataclasses import dataclass
from functools import cache

from fuzz.dice import Dice
from guardmw import Settings
from guardmw.core.opening import AppExit
from guardmw.testing import Call, OutOfTokens, Think
from guardmw.violations import Reason, Violation
from tests.harness import hermes
from tests.reliability.offline import Offline
from tests.reliability.readers import has_ended, read, whole_calls, without_stand_ins
from tests.reliability.streams import OF_FRONT_ENDS, PATHS, TOOLS, perform, request_in

_TEXTS = (
    *("Hi. ", "é\u2028😀", "\n", " ", "<", "<tool_", "<tool_call>", "</tool_call>", "<think>", "</think>"),
    *(hermes("rm", {"a": "b"}), hermes("ls", {}), hermes("rm", '{"a": "')[:-13], '"}}', "x" * 70),
    *(hermes("rm", "{]"), hermes("other", {"a": [[[1]]]})),
)
_ARGUMENTS = ({"a": "b"}, {}, "", " ", '{"a": "', '{"a": 1} ', "{} x", "[]", {"a": [[["\n" * 40]]]})
_LIMITS = (
    *({}, {}, {}, {"ending": "error"}, {"max_tool_call_bytes": 60}, {"max_tool_calls": 1}, {"max_depth": 2}),
    *({"deny_tools": "ls"}, {"max_identical_calls": 1}, {"max_repetition_bytes": 32}),
    *({"ending": "finish"}, {"ending": "finish", "repair": "off"}, {"allow_tools": "declared"}),
)
_settings = cache(Settings)


def seeds():
    rng = random.Random(0)
    return (rng.randbytes(64) for _ in range(200))


@dataclass
class Scene:
    dialect: str
    request: dict
    settings: Settings
    events: list

    @classmethod
    def drawn(cls, dice, streamed=True):
        dialect = dice.pick(*PATHS)
        streamed = streamed or dialect in ("text", *OF_FRONT_ENDS)
        options = {"n": dice.pick(1, 1, 2), "stream_options": {"include_usage": dice.pick(False, True)}}
        request = request_in(dialect, stream=streamed, **options)
        settings = _settings(
            format=dice.pick("hermes", "hermes", "none"),
            release=dice.pick("call", "reply", "stream"),
            reasoning=dice.pick("keep", "split"),
            **dice.pick(*_LIMITS),
        )
        steps = [_step(dice, dialect not in ("text", "completions")) for _ in range(dice.below(8))]
        steps += dice.pick([], [], [OutOfTokens()]) if dialect != "text" else []
        return cls(dialect, request, settings, list(perform(dialect, request, steps, dice.pick(9, 3, 99))))

    def play(self, chunks, fate="end", pause_at=None):
        """Give the reply and all its output. Fails if the guard had a fault of its own."""
        reply, output = Offline(self.dialect, self.request, self.settings), b""
        for at, chunk in enumerate(chunks):
            output += reply.feed(chunk)
            if at == pause_at:
                output += reply.wait(1)
        if fate == "timeout":
            output += reply.interrupt(Violation(Reason.TOTAL_TIMEOUT, 1, 1))
        output += reply.close({"end": AppExit.ENDED, "crash": AppExit.RAISED}.get(fate, AppExit.RETURNED))
        for violation in reply.violations:
            assert not violation.traceback, f"{violation.traceback}: {violation.error_message}"
        return reply, output


def _step(dice, structured):
    kind = dice.below(4) if structured else 0
    if kind == 3:
        return Call(dice.pick("rm", "ls"), dice.pick(*_ARGUMENTS))
    return (Think if kind == 2 else str)(dice.pick(*_TEXTS))


def draw_fate(dice, events):
    fate = dice.pick("end", "end", "end", "return", "crash", "timeout")
    return fate, events[: len(events) - dice.pick(0, dice.below(len(events) + 1))]


def check(data):
    dice = Dice(data)
    scene = Scene.drawn(dice)
    fate, events = draw_fate(dice, scene.events)
    results = []
    for chunks, pause_at in (
        (events, None),
        (dice.chunker()(b"".join(events)), None),
        (events, dice.below(32)),
    ):
        reply, output = scene.play(chunks, fate, pause_at)
        view = read(scene.dialect, output)
        assert not view.tail
        assert has_ended(scene.dialect, view) or not (reply.ended or events == scene.events)
        for seen in view.choices:
            calls = whole_calls(view, seen)
            assert len(calls) == len(seen.calls) or (scene.settings.release == "stream" and view.ending)
            takes_any_json = scene.dialect == "vercel"
            assert takes_any_json or all(isinstance(arguments, dict) for _, arguments in calls)
            own_calls = without_stand_ins(calls, TOOLS)
            assert scene.settings.ending == "auto" or own_calls == calls
        results.append(view)
    assert results[0] == results[1]
