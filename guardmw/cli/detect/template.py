"""Finds the format from a chat template, which is made to write the probes in a child process."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import takewhile

from guardmw.cli.detect.probes import PLAIN, PROBES, TOOLS, Call
from guardmw.cli.detect.ranking import (
    BUILT_IN,
    THOUGHT,
    Evidence,
    Finding,
    Fit,
    Sample,
    opens_reasoning,
    rank,
)
from guardmw.cli.detect.sources import ChatTemplate, load_template
from guardmw.runtime.workers.processes import Child, ChildDied
from guardmw.settings.formats import format_of_checkpoint
from guardmw.wire.jsonio import JSON

TIMEOUT = 10.0  # for all the probes, which take a real template about 0.3 s

_QUESTION = {"role": "user", "content": "Please keep the harbour log."}
_THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "tool_plan"), THOUGHT)
_OPEN_MARKER = re.compile(r"[<\[][^<>\[\]]{0,64}\Z")
_ASK_A_SERVER = "Ask a server that runs the model: guardmw detect --upstream URL --model NAME"


def detect_from_template(source: str) -> Finding:
    """Raises ValueError if there is no template, or if it cannot be rendered."""
    prompt, evidence = render_probes(load_template(source))
    formats = list(BUILT_IN)
    with suppress(ValueError):
        formats.append(format_of_checkpoint(source))
    if not evidence:
        habit = "offers tools but never writes a call" if offers_tools(prompt) else "has no tools or calls"
        return Finding(notes=[f"The template {habit}.", _ASK_A_SERVER])
    best, *others = rank(evidence, source, formats)
    if 2 * best.right < len(best.readings):
        example = next(iter(best.evidence.samples.values())).text.strip()[:200]
        return Finding(notes=[f"No format reads the template's calls, such as: {example}", _ASK_A_SERVER])
    return _describe(best, others)


def _describe(best: Fit, others: list[Fit]) -> Finding:
    name, count = best.format.name, len(best.readings)
    note = f"{name} reads back {best.right} of the template's {count} probe calls."
    finding = Finding({"format": name}, [note])
    if opens_reasoning(best.format, best.evidence.prompt):
        finding.settings["starts_in_reasoning"] = "true"
        finding.notes.append("The prompt opens a think block, unless a request turns thinking off.")
    if equals := dict.fromkeys(fit.format.name for fit in others if fit.rank == best.rank).keys() - {name}:
        finding.notes.append(f"These read them just as well: {', '.join(sorted(equals))}.")
    if other := _asked_for(best):
        finding.warnings.append(f"The template's calls have no marker, yet its prompt asks for {other}'s.")
    if best.misread:
        finding.warnings.append(f"{name} misreads the probes with {'; '.join(best.misread)}.")
    return finding


def _asked_for(best: Fit) -> str | None:
    """A template may show earlier calls in one way, and tell the model to write them in another."""
    own = {marker for form in best.format.forms for marker in form.triggers}
    text = next(iter(best.evidence.samples.values())).text
    if best.format.always_splits or any(marker in text for marker in own):
        return None
    for format in BUILT_IN:
        markers = {marker for form in format.forms if not form.needs_declared for marker in form.triggers}
        if any(marker in best.evidence.prompt for marker in markers - own):
            return format.name
    return None


def render_probes(template: ChatTemplate) -> tuple[str, list[Evidence]]:
    """The template's prompt, and the calls that it writes. Raises ValueError if it cannot be rendered."""
    # Some templates want arguments as objects, and some as JSON text.
    ways = [_conversations(spell) for spell in (dict, partial(json.dumps, ensure_ascii=False))]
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
    return prompt, evidence


def offers_tools(prompt: str) -> bool:
    return "ring_bell" in prompt


def _conversations(spell: Callable[[JSON], object]) -> dict[str, list[JSON]]:
    def answer(calls: list[Call]) -> JSON:
        functions = ({"name": name, "arguments": spell(values)} for name, values in calls)
        # Mistral's templates want ids of nine characters.
        entries = [
            {"id": f"probe000{at}", "type": "function", "function": one} for at, one in enumerate(functions)
        ]
        return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": entries}

    answers = {name: answer(calls) for name, calls in PROBES.items()}
    answers[THOUGHT] = answers[PLAIN] | _THOUGHTS
    return {name: [_QUESTION, message] for name, message in answers.items()}


def _render(template: ChatTemplate, conversations: list[list[JSON]]) -> list[tuple[str | None, str]]:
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
