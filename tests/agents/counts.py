"""Whether `guardmw report`, on the sidecar's log, tells what the scripted model did and was then asked."""

import json
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from guardmw.testing import Call
from tests.agents.faults import GEMINI_MALFORMED, cut, healthy, sloppy, sloppy_text

KEYS = "replies", "retries", "calls", "right", "repaired", "asked_again", "handed_back", "lost"


class Turn(NamedTuple):
    number: int  # among all the model's replies
    steps: list
    is_fault: bool


class Witness:
    """Stands between `ScriptedModel` and a script, and keeps the turns of the task."""

    def __init__(self, script):
        self._script, self._turns, self._replies = script, [], 0

    def __call__(self, request):
        faults_before, steps = self._script.faults_made, self._script(request)
        if self._script.has_tools(request):
            self._turns.append(Turn(self._replies, steps, self._script.faults_made > faults_before))
        self._replies += 1
        return steps

    def compare(self, log, replies):
        """`replies` are the model's. Return how the report's counts differ, if they do."""
        command = [sys.executable, "-m", "guardmw.cli", "report", "--json", log]
        total = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["total"]
        counts = Counter("retries" if _is_retry(reply) else "replies" for reply in replies)
        for turn, following in pairwise([*self._turns, None]):
            outcome = self._outcome(turn, replies[turn.number], following and replies[following.number])
            counts.update(dict.fromkeys(("calls", outcome), sum(map(_is_call, turn.steps))))
        reported, known = ({key: source[key] for key in KEYS} for source in (total, counts))
        # The model sees no stand-in if the agent quits, or discards a cut reply as Qwen Code does.
        if self._turns[-1].is_fault or (self._script.fault.steps is cut and known["handed_back"]):
            for one in reported, known:
                one["lost"] += one.pop("handed_back")
        return None if reported == known else f"guardmw report counts {reported}, but the model did {known}"

    def _outcome(self, turn, reply, following):
        steps = self._script.fault.steps
        if not turn.is_fault or steps is healthy:
            return "right"
        if steps in (sloppy, sloppy_text) and GEMINI_MALFORMED not in turn.steps:
            return "repaired"
        if following and _is_retry(following):
            return "asked_again"
        return "handed_back" if following and _stand_ins(following) > _stand_ins(reply) else "lost"


def _is_call(step):
    return (
        "<tool_call>" in step if isinstance(step, str) else isinstance(step, Call) or step is GEMINI_MALFORMED
    )


def _is_retry(reply):
    return "x-guardmw-attempt" in reply.headers


def _stand_ins(reply):
    return json.dumps(reply.request).count("guardmw_error_")
