"""What repair and retries add to the valid and right calls of a real model behind the guard."""

import argparse
import random
from collections import Counter
from pathlib import Path

import anyio

from benchmarks import bfcl
from benchmarks.model import weights, wordings
from benchmarks.model.app import create_app
from benchmarks.model.client import Client
from benchmarks.model.generation import Model

FOLDER = Path(__file__).parents[2] / ".bench-model"
WAYS = {
    "no recovery": {"repair": "off"},
    "repair": {},
    "repair and retries": {"retries": 2},
    # The control, which tells the worth of the guard's note from that of another draw.
    "repair and resends": {"resends": 2},
}
ROW = "{:20} {:>6} {:>6} {:>12}  {}"


def draw_questions(count):
    """Always in one order, so that a longer run begins with the replies of a shorter one."""
    questions = list(bfcl.load_questions().values())
    random.Random(0).shuffle(questions)
    return [question.renamed(bfcl.without_dots) for question in questions[:count]]


def create_client(model, temperature, wording=wordings.as_the_guard_does, **recovery):
    return Client(create_app(model, wording), temperature, **recovery)


async def ask_all(model, ways, questions, temperature):
    """The ways take turns on each question, while llama.cpp still has its prompt in memory."""
    clients = {way: create_client(model, temperature, **recovery) for way, recovery in ways.items()}
    outcomes = {way: [] for way in ways}
    for number, question in enumerate(questions, 1):
        for way, client in clients.items():
            outcomes[way].append(await client.ask(question))
        verdicts = ", ".join(results[-1].verdict for results in outcomes.values())
        print(f"{number:4} {question.id:22} {verdicts}", flush=True)
    return outcomes


def report(outcomes):
    print(ROW.format("", "valid", "right", "generations", "not valid"))
    for way, results in outcomes.items():
        valid = sum(result.is_valid for result in results)
        right = sum(result.verdict == "right" for result in results)
        faults = Counter(result.verdict for result in results if not result.is_valid)
        causes = ", ".join(f"{fault} {count}" for fault, count in faults.most_common())
        print(ROW.format(way, valid, right, sum(result.generations for result in results), causes).rstrip())


def main(command="python -m benchmarks.model", description=__doc__, ways=WAYS, questions=50):
    options = argparse.ArgumentParser(command, description=description)
    options.add_argument("--questions", type=int, default=questions, help="of the 1,000 (%(default)s)")
    options.add_argument("--temperature", type=float, default=0.7, help="of every attempt (0.7)")
    options.add_argument("--threads", type=int, default=1, help="for the model (1)")
    given = options.parse_args()
    if min(given.questions, given.threads) < 1 or not 0 <= given.temperature <= 2:
        options.error("--questions and --threads must be at least 1, and --temperature from 0 to 2")

    drawn = draw_questions(given.questions)
    print(f"Replies are kept in {FOLDER}, so a run can be stopped and resumed.", flush=True)
    outcomes = anyio.run(ask_all, Model(FOLDER, given.threads), ways, drawn, given.temperature)
    print(f"\n{weights.REPOSITORY} in 4 bits, at temperature {given.temperature:g}.")
    print(f"{len(drawn)} questions of the Berkeley Function Calling Leaderboard. Not its scores.\n")
    report(outcomes)


if __name__ == "__main__":
    main()
