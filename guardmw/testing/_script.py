"""Turns steps into bytes and pauses, without I/O."""

import json
import math
import re
from collections.abc import Iterator, Sequence

from guardmw.testing._steps import (
    Arguments,
    Call,
    Crash,
    Drop,
    OutOfTokens,
    Replay,
    RunAway,
    Sleep,
    Stall,
    Step,
    Think,
)
from guardmw.testing._writers.base import Kind, Part, Writer, encode

AFTER_EVENT = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")


class Performance:
    """One run through a script."""

    def __init__(self, writer: Writer, token_size: int) -> None:
        self.writer = writer
        self.token_size = token_size
        self.part: Part | None = None
        self.dropped = False

    def stream(self, steps: Sequence[Step]) -> Iterator[bytes | Sleep]:
        if not (steps and isinstance(steps[0], Replay)):
            yield from self.writer.start()
        step = None
        for step in unroll(steps):
            if isinstance(step, Drop):
                self.dropped = True
                return
            if isinstance(step, OutOfTokens):
                self.writer.out_of_tokens = True
                break
            yield from self.perform(step)
        if not isinstance(step, Replay):
            yield from self.close_part()
            yield from self.writer.finish()

    def whole(self, steps: Sequence[Step]) -> Iterator[bytes | Sleep]:
        """The same pauses as the stream has, an empty chunk for each of its events, then a single body."""
        # Nobody sees the tokens of this runaway, so there is no need to pile them up.
        steps = [Stall() if isinstance(step, RunAway) else step for step in steps]
        for item in self.stream(steps):
            yield item if isinstance(item, Sleep) else b""
        if captures := [step.capture for step in steps if isinstance(step, Replay)]:
            yield b"".join(captures)
        else:
            body = encode(self.writer.whole())
            yield body[: len(body) // 2] if self.dropped else body

    def perform(self, step: Step) -> Iterator[bytes | Sleep]:
        match step:
            case str(text):
                yield from self.write("text", text)
            case Think(text):
                yield from self.write("reasoning", text)
            case Call(name, arguments, call_id):
                yield from self.open_part(
                    Part("call", name, call_id or f"call_{self.writer.turn}_{self.writer.calls}")
                )
                if isinstance(arguments, str):
                    yield from self.write("call", arguments)
                else:
                    yield from self.write("call", json.dumps(dict(arguments), ensure_ascii=False))
                    yield from self.close_part()
            case Arguments(text):
                if self.part is None or self.part.kind != "call":
                    raise ValueError("Arguments must follow a Call whose arguments are a string")
                yield from self.write("call", text)
            case Sleep():
                yield step
            case Stall():
                yield Sleep(math.inf)
            case Crash(message):
                raise RuntimeError(message)
            case Replay(capture, None):
                yield from filter(None, AFTER_EVENT.split(capture))
            case Replay(capture, int(size)):
                yield from (capture[start : start + size] for start in range(0, len(capture), size))
            case _:
                raise TypeError(f"{step!r} is not a step of a script")

    def write(self, kind: Kind, text: str) -> Iterator[bytes]:
        if self.part is None or self.part.kind != kind:
            yield from self.open_part(Part(kind))
        part = self.writer.parts[-1]
        for start in range(0, len(text), self.token_size):
            token = text[start : start + self.token_size]
            self.writer.output_tokens += 1
            if self.writer.keeps_tokens:
                part.tokens.append(token)
            yield from self.writer.delta(part, token)

    def open_part(self, part: Part) -> Iterator[bytes]:
        yield from self.close_part()
        self.part = part
        self.writer.parts.append(part)
        self.writer.calls += part.kind == "call"
        yield from self.writer.open(part)

    def close_part(self) -> Iterator[bytes]:
        part, self.part = self.part, None
        if part is not None:
            part.cut = self.writer.out_of_tokens
            yield from self.writer.close(part)


def unroll(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        while isinstance(step, RunAway):
            yield from unroll(step.steps)
        yield step
