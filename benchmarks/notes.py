"""Renders a retry's request with each chat template in a folder. The prompt must only gain the note."""

import argparse
import logging
import sys
from collections import Counter
from itertools import chain
from os.path import commonprefix
from pathlib import Path

import anyio
import httpx

from benchmarks.histories import ANSWER, FIRST, NEXT, SYSTEM, by_template, call, result, say
from guardmw import GuardMiddleware
from guardmw.cli.detect.probes import TOOLS
from guardmw.core.retry.notes import OPENING
from guardmw.testing import Call, ScriptedModel

THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "WORD-THOUGHT")
LAST, IN_PARTS = {"content": "WORD-LAST"}, {"content": [{"type": "text", "text": "WORD-LAST"}]}
LOOP = [SYSTEM, FIRST, call() | THOUGHTS, result(), call("abcdef002") | THOUGHTS, result("abcdef002") | LAST]
BOTH = call() | {"tool_calls": call()["tool_calls"] + call("abcdef002")["tool_calls"]}
CASES = {
    "a question": ([SYSTEM, FIRST | LAST], {}),
    "a later question": ([SYSTEM, FIRST, call() | THOUGHTS, result(), ANSWER, NEXT | LAST], {}),
    "a question in parts": ([SYSTEM, FIRST | IN_PARTS], {}),
    "a result": (LOOP, {}),
    "two results": ([SYSTEM, FIRST, BOTH, result(), LOOP[-1]], {}),
    "a result in parts": ([*LOOP[:-1], LOOP[-1] | IN_PARTS], {}),
    "a result, then the system": ([*LOOP, say("system", "Be briefer.")], {}),
    "a result as text": (LOOP, {"backend": "prompt"}),
}
CONTROL = "a result, if the note were a new turn"
KEPT, RAISES, CHANGED, HIDDEN = "only gain the note", "raise", "change otherwise", "hide the note"


async def ask_twice(messages, settings):
    """The messages of both attempts, as the app gets them."""
    model = ScriptedModel(lambda request: ["Fine."] if model.replies else [Call("no_such_tool", {})])
    transport = httpx.ASGITransport(GuardMiddleware(model, retries=1, **settings))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        await client.post("/v1/chat/completions", json={"model": "m", "messages": messages, "tools": TOOLS})
    first, second = (reply.request["messages"] for reply in model.replies)
    return first, second


def judge(before, after, is_a_turn):
    if after is None:
        return RAISES
    if OPENING not in after:
        return HIDDEN
    if is_a_turn:  # which has markers of its own, so only the prompt's beginning is compared
        return KEPT if after.startswith(before.rpartition(LAST["content"])[0]) else CHANGED
    start = len(commonprefix([before, after]))  # noqa: RUF071  (not paths)
    is_insertion = after.endswith(before[start:]) and after[start:].lstrip("\n \\n").startswith(OPENING)
    return KEPT if is_insertion else CHANGED


def main():
    options = argparse.ArgumentParser("python -m benchmarks.notes", description=__doc__)
    options.add_argument("folder", type=Path, help="searched for *.jinja, at any depth")
    folder = options.parse_known_args()[0].folder
    if not (paths := sorted(folder.rglob("*.jinja"))):
        sys.exit(f"There is no *.jinja in {folder}.")
    logging.getLogger("guardmw").disabled = True
    pairs = {case: anyio.run(ask_twice, *CASES[case]) for case in CASES}
    pairs[CONTROL] = LOOP, [*LOOP, say("user", OPENING)]
    counts = {case: Counter() for case in pairs}
    for path in paths:
        prompts = [prompt for prompt, _ in by_template(path, [*chain(*pairs.values())])]
        for case, before, after in zip(pairs, prompts[::2], prompts[1::2], strict=True):
            if LAST["content"] in (before or ""):
                counts[case][outcome := judge(before, after, is_a_turn=case == CONTROL)] += 1
                if outcome != KEPT and case != CONTROL:
                    print(f"{path.stem}, after {case}: {outcome}", flush=True)
    print(f"\nOf the {len(paths)} templates, those that show the first attempt's last message:")
    for case, outcomes in counts.items():
        print(f"  after {case}:", ", ".join(f"{n} {outcome}" for outcome, n in outcomes.most_common()))
    if any(counts[case].keys() - {KEPT} for case in CASES):
        sys.exit("A retry harms a prompt.")


if __name__ == "__main__":
    main()
