"""Gives defective conversations to each chat template in a folder, and mends those that it refuses."""

import argparse
import json
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from guardmw.cli.detect.probes import TOOLS
from guardmw.cli.detect.sources import load_template
from guardmw.core.refusals.history import mend
from guardmw.dialects.body import RequestBody
from guardmw.dialects.chat.conversation import ChatConversation
from guardmw.request import Request
from guardmw.runtime.workers.processes import Child

NAME = TOOLS[0]["function"]["name"]


def say(role, content):
    return {"role": role, "content": content}


def call(id="abcdef001", arguments="{}"):
    entry = {"id": id, "type": "function", "function": {"name": NAME, "arguments": arguments}}
    return {**say("assistant", ""), "tool_calls": [entry]}


def result(id="abcdef001"):
    return {**say("tool", "WORD-RESULT"), "tool_call_id": id}


SYSTEM, FIRST, NEXT = say("system", "Be brief."), say("user", "WORD-FIRST"), say("user", "WORD-NEXT")
ANSWER, LATE = say("assistant", "Done."), say("system", "WORD-LATE")
HEALTHY = [SYSTEM, FIRST, call(), result(), ANSWER, NEXT]
CASES = {
    "cut arguments": [SYSTEM, FIRST, call(arguments='{"port": "Vi'), result()],
    "a list as arguments": [SYSTEM, FIRST, call(arguments="[1]"), result()],
    "a call with no result": [SYSTEM, FIRST, call(), NEXT],
    "a result with no call": [SYSTEM, FIRST, ANSWER, result(), NEXT],
    "an empty turn": [SYSTEM, FIRST, say("assistant", ""), NEXT],
    "a late system message": [SYSTEM, FIRST, ANSWER, LATE, NEXT],
    "a system message after a result": [SYSTEM, FIRST, call(), result(), LATE],
    "two system messages": [SYSTEM, LATE, FIRST],
    "a developer message": [say("developer", "Be brief."), FIRST],
    "the user twice": [SYSTEM, FIRST, NEXT],
    "the model twice": [SYSTEM, FIRST, ANSWER, ANSWER, NEXT],
    "the model first": [SYSTEM, ANSWER, FIRST],
    "the user after a result": [SYSTEM, FIRST, call(), result(), NEXT],
    "another server's ids": [SYSTEM, FIRST, call("call_x-1"), result("call_x-1")],
    "those ids, and no result": [SYSTEM, FIRST, call("call_x-1"), NEXT],
}


def decoded(messages):
    """Servers decode a call's arguments before they render it."""
    messages = json.loads(json.dumps(messages))
    for entry in (entry for message in messages for entry in message.get("tool_calls", ())):
        with suppress(ValueError):
            entry["function"]["arguments"] = json.loads(entry["function"]["arguments"])
    return messages


def by_template(path, conversations):
    """For each, the prompt, or None and the error."""
    given = {"bos_token": "", "eos_token": "", "tools": TOOLS, "add_generation_prompt": True}
    contexts = [given | {"messages": decoded(messages)} for messages in conversations]
    child = Child("template_child.py", quiet=True)
    try:
        return child.ask((load_template(str(path)).source, contexts), 30)[0]
    finally:
        child.kill()


def by_mistral_common(messages):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import MistralRequestValidatorV3, ValidationMode

    try:
        request = ChatCompletionRequest.from_openai(messages, model="mistral")
        MistralRequestValidatorV3(ValidationMode.serving).validate_request(request)
    except Exception as error:
        return None, str(error)
    return json.dumps(messages), ""


def after_mending(messages, error):
    body = RequestBody(json.dumps({"messages": messages}).encode())
    items, defects = mend(ChatConversation(body), Request(model="local"), error)
    return items if defects else messages


def check(name, render, refused, mended):
    (healthy, _), *renderings = render([HEALTHY, *CASES.values()])
    if "WORD-RESULT" not in (healthy or ""):
        return False
    errors = {case: error for case, (prompt, error) in zip(CASES, renderings, strict=True) if prompt is None}
    again = render([after_mending(CASES[case], error) for case, error in errors.items()])
    for case, (prompt, error) in zip(errors, again, strict=True):
        refused[case] += 1
        words = [message["content"] for message in CASES[case] if message["content"].startswith("WORD")]
        if prompt and all(word in prompt for word in words):
            mended[case] += 1
        else:
            print(f"{name}, {case}: {error or 'a word is lost'}", flush=True)
    return True


def main():
    options = argparse.ArgumentParser("python -m benchmarks.histories", description=__doc__)
    options.add_argument("folder", type=Path, help="searched for *.jinja, at any depth")
    folder, refused, mended = options.parse_known_args()[0].folder, Counter(), Counter()
    if not (paths := sorted(folder.rglob("*.jinja"))):
        sys.exit(f"There is no *.jinja in {folder}.")
    judges = [(path.stem, partial(by_template, path)) for path in paths]
    if find_spec("mistral_common"):
        judges.append(("mistral-common", partial(map, by_mistral_common)))
    else:
        print("Install mistral-common for its validator to judge too.")
    count = sum(check(name, render, refused, mended) for name, render in judges)
    print(f"\nOf {count} judges that take a healthy conversation with a call:\nrefuse  take it mended")
    for case in CASES:
        print(f"{refused[case]:6}{mended[case]:6}  {case}")
    print(f"{refused.total():6}{mended.total():6}  in all")


if __name__ == "__main__":
    main()
