"""Vercel's UI message stream and AG-UI. Both are always streamed."""

from collections.abc import Iterator, Mapping
from typing import Any

from guardmw.testing._writers.base import Json, Part, Writer, data_event, decoded


def _event(kind: str, /, **members: Any) -> bytes:
    return data_event({"type": kind, **members})


class _FrontEndWriter(Writer):
    """What the two share."""

    @staticmethod
    def streams(path: str, request: Mapping[str, Any]) -> bool:
        return True

    @property
    def part_id(self) -> str:
        return f"part_{self.turn}_{len(self.parts)}"

    def whole(self) -> Json:
        raise NotImplementedError


class VercelWriter(_FrontEndWriter):
    """One step, whose calls the front end runs."""

    def start(self) -> Iterator[bytes]:
        yield from (_event("start"), _event("start-step"))

    def open(self, part: Part) -> Iterator[bytes]:
        self.keeps_tokens = part.kind == "call"
        if part.kind == "call":
            yield _event("tool-input-start", toolCallId=part.id, toolName=part.name)
        else:
            yield _event(f"{part.kind}-start", id=self.part_id)

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        if part.kind == "call":
            yield _event("tool-input-delta", toolCallId=part.id, inputTextDelta=token)
        else:
            yield _event(f"{part.kind}-delta", id=self.part_id, delta=token)

    def close(self, part: Part) -> Iterator[bytes]:
        if part.kind != "call":
            yield _event(f"{part.kind}-end", id=self.part_id)
        elif (arguments := decoded(part)) is not None:
            yield _event("tool-input-available", toolCallId=part.id, toolName=part.name, input=arguments)

    def finish(self) -> Iterator[bytes]:
        reason = "length" if self.out_of_tokens else "tool-calls" if self.calls else "stop"
        yield from (_event("finish-step"), _event("finish", finishReason=reason), b"data: [DONE]\n\n")


class AgUiWriter(_FrontEndWriter):
    """One run. As real servers do, it ends a call that is cut like any other."""

    @property
    def _ids(self) -> Json:
        return {"threadId": self.request.get("threadId", "thread"), "runId": self.request.get("runId", "run")}

    def start(self) -> Iterator[bytes]:
        yield _event("RUN_STARTED", **self._ids)

    def open(self, part: Part) -> Iterator[bytes]:
        if part.kind == "call":
            yield _event("TOOL_CALL_START", toolCallId=part.id, toolCallName=part.name)
        elif part.kind == "text":
            yield _event("TEXT_MESSAGE_START", messageId=self.part_id, role="assistant")
        else:
            yield _event("REASONING_START", messageId=self.part_id)
            yield _event("REASONING_MESSAGE_START", messageId=self.part_id, role="reasoning")

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        if part.kind == "call":
            yield _event("TOOL_CALL_ARGS", toolCallId=part.id, delta=token)
        else:
            yield _event(f"{part.kind.upper()}_MESSAGE_CONTENT", messageId=self.part_id, delta=token)

    def close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "call":
            yield _event("TOOL_CALL_END", toolCallId=part.id)
            return
        yield _event(f"{part.kind.upper()}_MESSAGE_END", messageId=self.part_id)
        if part.kind == "reasoning":
            yield _event("REASONING_END", messageId=self.part_id)

    def finish(self) -> Iterator[bytes]:
        if self.out_of_tokens:
            yield _event("RUN_ERROR", message="The model ran out of tokens.")
        else:
            yield _event("RUN_FINISHED", **self._ids)
