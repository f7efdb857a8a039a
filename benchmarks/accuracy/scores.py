"""What one parser makes of one model's replies."""

import json
from dataclasses import dataclass

import guardmw
from benchmarks.bfcl import Call

CHUNK = 4  # characters, about a token


@dataclass(frozen=True)
class Score:
    parser: str | None  # None if the project has none that reads the model's form
    right: set[str]  # the questions' ids
    stopped: int = 0  # replies on which the parser ran out of time


def score_guardmw(model, replies, repair):
    return Score(
        model.format,
        {one.question.id for one in replies if one.question.is_answered_by(_calls(model, one, repair))},
    )


def _calls(model, reply, repair):
    parser = guardmw.create_parser(model.format, reply.question.tools, repair=repair)
    chunks = [reply.text[start : start + CHUNK] for start in range(0, len(reply.text), CHUNK)]
    for events in [*map(parser.feed, chunks), parser.close()]:
        for event in events:
            match event:
                case guardmw.CallStart(name=name):
                    fragments = []
                case guardmw.Arguments(json_fragment=fragment):
                    fragments.append(fragment)
                case guardmw.CallEnd():
                    yield Call(name, json.loads("".join(fragments) or "{}"))
