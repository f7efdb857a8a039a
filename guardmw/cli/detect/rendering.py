"""Has a chat template write the probes, in a child process, and cuts out what a model would write."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import takewhile
from typing import Any

from guardmw.cli.detect.probes import PLAIN, PROBES, TOOLS, Call
from guardmw.cli.detect.ranking import THOUGHT, Evidence, Sample
from guardmw.cli.detect.sources import ChatTemplate
from guardmw.runtime.workers.processes import Child, ChildDied

TIMEOUT = 10.0  # for all the probes, which take a real template about 0.3 s

_QUESTION = {"role": "user", "content": "Please keep the harbour log."}
_THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "tool_plan"), THOUGHT)
_OPEN_MARKER = re.compile(r"[<\[][^<>\[\]]{0,64}\Z")


@dataclass
class Rendered:
    """What a template made of the probes."""

    # One for arguments given as objects, and one as JSON text, as some templates want them. If it wrote any.
    evidence: list[Evidence]
    offers_tools: bool


def render_probes(template: ChatTemplate) -> Rendered:
    """Raises ValueError if the template cannot be rendered at all."""
    ways = [_conversations(spell) for spell in (dict, _as_json)]
    conversations = [[_QUESTION], *(messages for way in ways for messages in way.values())]
    (prompt, cause), *renderings = _render(template, conversations)
    if prompt is None:
        raise ValueError(f"the template cannot be rendered: {cause}")
    texts, evidence = (text for text, _ in renderings), []
    for way in ways:
        samples = {name: _cut_out(prompt, next(texts), PROBES.get(name, PROBES[PLAIN])) for name in way}
        thinking = samples.pop(THOUGHT)
        if written := {name: sample for name, sample in samples.items() if sample}:
            evidence.append(Evidence(written, thinking, prompt))
    return Rendered(evidence, offers_tools="ring_bell" in prompt)


def _as_json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def _conversations(spell: Callable[[dict[str, Any]], object]) -> dict[str, list[dict[str, Any]]]:
    def answer(calls: list[Call]) -> dict[str, Any]:
        entries = [
            # Mistral's templates want ids of nine characters.
            {
                "id": f"probe000{at}",
                "type": "function",
                "function": {"name": name, "arguments": spell(values)},
            }
            for at, (name, values) in enumerate(calls)
        ]
        return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": entries}

    answers = {name: answer(calls) for name, calls in PROBES.items()}
    answers[THOUGHT] = answers[PLAIN] | _THOUGHTS
    return {name: [_QUESTION, message] for name, message in answers.items()}


def _render(
    template: ChatTemplate, conversations: list[list[dict[str, Any]]]
) -> list[tuple[str | None, str]]:
    if not find_spec("jinja2"):
        raise ValueError("reading a template needs the detect extra: pip install 'guardmw[detect]'")
    common = {"bos_token": "", "eos_token": "", **template.tokens, "tools": TOOLS, "datetime": "2025-01-01"}
    common["functions"] = json.dumps(TOOLS)  # FireFunction's name for them
    contexts = [
        {**common, "messages": messages, "add_generation_prompt": len(messages) == 1}
        for messages in conversations
    ]
    child = Child("template_child.py", quiet=True)
    try:
        return list(child.ask((template.source, contexts), TIMEOUT)[0])
    except ChildDied as death:
        cause = f"takes over {TIMEOUT:g} s" if death.seconds >= TIMEOUT else "needs too much memory"
        raise ValueError(f"the template cannot be rendered: it {cause}") from None
    finally:
        child.kill()


def _cut_out(prompt: str, conversation: str | None, calls: list[Call]) -> Sample | None:
    """The text from where the conversation parts from the prompt. None if it leaves out a name or a key."""
    if conversation is None:
        return None
    prompt, conversation = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, conversation))
    same = len(list(takewhile(bool, map(str.__eq__, prompt, conversation))))
    if same < len(prompt) and (marker := _OPEN_MARKER.search(prompt, max(0, same - 65), same)):
        same = marker.start()  # they part inside one, as `<think>` and `<tool_call>` do
    text = conversation[same:]
    is_whole = all(word in text for name, arguments in calls for word in (name, *arguments))
    return Sample(text, calls, prompt[:same]) if is_whole else None
