"""Renders a retry's request with each chat template in a folder. The prompt must only gain the note."""

import argparse
import json
import sys
from collections import Counter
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
LOOP = [SYSTEM, FIRST, call() | THOUGHTS, result(), call("abcdef002") | THOUGHTS, result("abcdef002")]
BOTH = call() | {"tool_calls": call()["tool_calls"] + call("abcdef002")["tool_calls"]}
CASES = {
    "a question": ([SYSTEM, FIRST], {}),
    "a later question": ([*LOOP, ANSWER, NEXT], {}),
    "a question in parts": ([SYSTEM, say("user", [{"type": "text", "text": "WORD-FIRST"}])], {}),
    "a result": (LOOP, {}),
    "two results": ([SYSTEM, FIRST, BOTH, result(), result("abcdef002")], {}),
    "a result in parts": (
        [*LOOP[:-1], LOOP[-1] | {"content": [{"type": "text", "text": "WORD-RESULT"}]}],
        {},
    ),
    "a result, then the system": ([*LOOP, say("system", "Be briefer.")], {}),
    "a result as text": (LOOP, {"backend": "prompt"}),
}
KEPT, RAISES, CHANGED, HIDDEN = "only gain the note", "raise", "change otherwise", "hide the note"


async def ask_twice(messages, settings):
    """The messages of both attempts, as the app gets them."""
    model = ScriptedModel(lambda request: ["Fine."] if model.replies else [Call("no_such_tool", {})])
    transport = httpx.ASGITransport(GuardMiddleware(model, retries=1, **settings))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        await client.post("/v1/chat/completions", json={"model": "m", "messages": messages, "tools": TOOLS})
    first, second = (json.loads(json.dumps(reply.request["messages"])) for reply in model.replies)
    return first, second


def judge(before, after):
    if after is None:
        return RAISES
    if OPENING not in after:
        return HIDDEN
    start = len(commonprefix([before, after]))  # noqa: RUF071  (not paths)
    is_insertion = after.endswith(before[start:]) and after[start:].lstrip("\n \\n").startswith(OPENING)
    return KEPT if is_insertion else CHANGED


def main():
    options = argparse.ArgumentParser("python -m benchmarks.notes", description=__doc__)
    options.add_argument("folder", type=Path, help="searched for *.jinja, at any depth")
    folder, counts = options.parse_known_args()[0].folder, {case: Counter() for case in CASES}
    if not (paths := sorted(folder.rglob("*.jinja"))):
        sys.exit(f"There is no *.jinja in {folder}.")
    pairs = [anyio.run(ask_twice, *case) for case in CASES.values()]
    for path in paths:
        prompts = [prompt for prompt, _ in by_template(path, [one for pair in pairs for one in pair])]
        for case, (messages, _), before, after in zip(CASES, pairs, prompts[::2], prompts[1::2], strict=True):
            # A template that leaves out the last message, as one without tools does, cannot serve the case.
            last_word = json.dumps(messages).rpartition("WORD-")[2].partition('"')[0].partition("\\")[0]
            if f"WORD-{last_word}" in (before or ""):
                counts[case][outcome := judge(before, after)] += 1
                if outcome != KEPT:
                    print(f"{path.stem}, after {case}: {outcome}", flush=True)
    print(f"\nOf the {len(paths)} templates, those that render the first attempt:")
    for case, outcomes in counts.items():
        print(
            f"  after {case}:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        )
    if any(outcomes.keys() - {KEPT} for outcomes in counts.values()):
        sys.exit("A retry harms a prompt.")


if __name__ == "__main__":
    main()
