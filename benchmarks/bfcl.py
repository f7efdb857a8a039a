"""Questions of the Berkeley Function Calling Leaderboard, and whether calls answer them.

The questions and answers are the Gorilla team's, read from their `bfcl-eval` package. The comparison is
close to theirs, but it is not their checker, so its counts are not leaderboard scores.
"""

import json
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import NamedTuple

CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple")
LIVE_CATEGORIES = ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple")
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
OMITTED = ""  # among an argument's accepted values, this says that it may be left out
LOOSE_SPELLING = str.maketrans("'", '"', " ,./-_*^")


class Call(NamedTuple):
    name: str
    arguments: dict


@dataclass(frozen=True)
class Question:
    id: str
    messages: list[dict]
    tools: list[dict]  # as in a Chat Completions request
    answer: list[Call]  # with a list of accepted values for each argument

    def renamed(self, rename):
        tools = [_tool(tool["function"] | {"name": rename(tool["function"]["name"])}) for tool in self.tools]
        answer = [Call(rename(name), accepted) for name, accepted in self.answer]
        return Question(self.id, self.messages, tools, answer)

    def is_answered_by(self, calls):
        """Each call of the answer must be made, in any order, and no other."""
        unmatched = list(calls)
        for name, accepted in self.answer:
            for place, call in enumerate(unmatched):
                if call.name == name and _is_accepted(call.arguments, accepted):
                    del unmatched[place]
                    break
            else:
                return False
        return not unmatched


def without_dots(name):
    """OpenAI's API allows no dot in a tool's name, so BFCL shows `math.gcd` to most models as `math_gcd`."""
    return name.replace(".", "_")


def _is_accepted(value, accepted):
    match value, accepted:
        case dict(), dict():
            return all(_has_accepted_member(value, key, accepted.get(key, [])) for key in {*value, *accepted})
        case list(), list():
            return len(value) == len(accepted) and all(map(_is_accepted, value, accepted))
        case str(), str():
            return value.lower().translate(LOOSE_SPELLING) == accepted.lower().translate(LOOSE_SPELLING)
        case (bool(), _) | (_, bool()):
            return value is accepted
    return value == accepted


def _has_accepted_member(members, key, choices):
    if not isinstance(choices, list):  # a few answers give a nested member's only value bare
        choices = [choices]
    if key not in members:
        return OMITTED in choices
    return any(_is_accepted(members[key], choice) for choice in choices)


def json_schema(parameter):
    """BFCL names types as Python does."""
    schema = parameter | {"type": JSON_TYPES.get(parameter["type"], parameter["type"])}
    if schema["type"] == "any":
        del schema["type"]
    if "items" in schema:
        schema["items"] = json_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {key: json_schema(member) for key, member in schema["properties"].items()}
    return schema


def _tool(function):
    return {"type": "function", "function": function}


def read_rows(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def load_questions(categories=CATEGORIES):
    """By id. The package is never imported, so it can be installed without its many dependencies."""
    data = distribution("bfcl-eval").locate_file("bfcl_eval/data")
    questions = {}
    for category in categories:
        file = f"BFCL_v4_{category}.json"
        answers = {row["id"]: row["ground_truth"] for row in read_rows(data / "possible_answer" / file)}
        for row in read_rows(data / file):
            [messages] = row["question"]
            tools = [_tool(one | {"parameters": json_schema(one["parameters"])}) for one in row["function"]]
            answer = [Call(*entry) for call in answers[row["id"]] for entry in call.items()]
            questions[row["id"]] = Question(row["id"], messages, tools, answer)
    return questions
