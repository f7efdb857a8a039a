"""Whether a real model heeds a retry's note at the end of a tool's result, or in a turn of its own.

Most faults go away with another draw, which hides what a note does. So each question's tool gets a twin, the
first attempt is scripted to call the original, and the guard denies that. Only the note can tell the model to
use the twin. A reply is valid if its calls pass policy and schema, and right if they answer the question.
"""

import argparse
import json
import random
from dataclasses import replace

import anyio

from benchmarks import bfcl
from benchmarks.model import weights, wordings
from benchmarks.model.__main__ import FOLDER, create_client, report
from benchmarks.model.generation import Model

WAYS = {
    "note at the end": wordings.as_the_guard_does,
    "note in a new turn": wordings.in_a_new_turn,
    "no note": wordings.with_no_note,
}
LOG_IN = {
    "name": "log_in",
    "description": "Must be called once, before any other function.",
    "parameters": {},
}
LOGGED_IN = [
    {"role": "assistant", "content": '<tool_call>[{"name": "log_in", "arguments": {}}]</tool_call>'},
    {"role": "tool", "content": "Logged in. The other functions can now be called."},
]


class FirstCalling:
    """A model whose first reply is a call to this tool."""

    def __init__(self, model, tool):
        self.model = model
        self.script = [(f"<tool_call>{json.dumps({'name': tool, 'arguments': {}})}</tool_call>", "stop")]

    def reply(self, *asked):
        return self.script.pop() if self.script else self.model.reply(*asked)


def with_twin(question, after_result):
    twin = question.renamed(lambda name: f"backup_{name}")
    twin = replace(twin, tools=[*question.tools, *twin.tools])
    if not after_result:
        return twin
    tools = [{"type": "function", "function": LOG_IN}, *twin.tools]
    return replace(twin, tools=tools, messages=[*twin.messages, *LOGGED_IN])


async def ask_all(model, questions, given):
    outcomes = {way: [] for way in WAYS}
    for number, question in enumerate(questions, 1):
        tool, asked = question.answer[0].name, with_twin(question, given.after == "result")
        for way, wording in WAYS.items():
            # To log in again would be valid, and would say nothing of the note.
            settings = {"retries": 1, "deny_tools": [tool, LOG_IN["name"]]}
            client = create_client(FirstCalling(model, tool), given.temperature, wording, **settings)
            outcomes[way].append(await client.ask(asked))
        verdicts = ", ".join(results[-1].verdict for results in outcomes.values())
        print(f"{number:4} {question.id:22} {verdicts}", flush=True)
    return outcomes


def main():
    options = argparse.ArgumentParser("python -m benchmarks.model.heeding", description=__doc__)
    options.add_argument("--questions", type=int, default=15, help="of the 400 (15)")
    options.add_argument(
        "--after", choices=("result", "user"), default="result", help="what the note follows"
    )
    options.add_argument("--temperature", type=float, default=0.0, help="of the retry (0)")
    options.add_argument("--threads", type=int, default=2, help="for the model (2)")
    given = options.parse_args()
    if min(given.questions, given.threads) < 1 or not 0 <= given.temperature <= 2:
        options.error("--questions and --threads must be at least 1, and --temperature from 0 to 2")

    questions = [one.renamed(bfcl.without_dots) for one in bfcl.load_questions(["simple_python"]).values()]
    random.Random(0).shuffle(questions)
    print(f"Replies are kept in {FOLDER}, so a run can be stopped and resumed.", flush=True)
    outcomes = anyio.run(ask_all, Model(FOLDER, given.threads), questions[: given.questions], given)
    print(
        f"\n{weights.REPOSITORY} in 4 bits, at temperature {given.temperature:g}, after the {given.after}.\n"
    )
    report(outcomes)


if __name__ == "__main__":
    main()
