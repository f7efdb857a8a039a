"""Gemini and Ollama, which send a call whole or not at all."""

from collections.abc import Iterator, Mapping
from typing import Any

from guardmw.testing._writers.base import Json, Part, Writer, data_event, decoded, encode


class _WholeCallWriter(Writer):
    """Keeps a call's tokens until its end."""

    def open(self, part: Part) -> Iterator[bytes]:
        self.keeps_tokens = part.kind == "call" or not self.request.get("stream")
        yield from ()


class GeminiWriter(_WholeCallWriter):
    """A call that is cut shows as the first of its pieces."""

    @staticmethod
    def streams(path: str, request: Mapping[str, Any]) -> bool:
        return not path.endswith(":generateContent")

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        yield b"" if part.kind == "call" else data_event(self._reply([self._part(part, token)]))

    def close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "call":
            yield data_event(self._reply([self._part(part, "")]))

    def finish(self) -> Iterator[bytes]:
        yield data_event(self._reply([{"text": ""}], finished=True))

    def whole(self) -> Json:
        return self._reply([self._part(part, part.text) for part in self.parts], finished=True)

    def _part(self, part: Part, text: str) -> Json:
        if part.kind != "call":
            return {"text": text} | ({"thought": True} if part.kind == "reasoning" else {})
        arguments = decoded(part)
        members = {"willContinue": True} if arguments is None else {"args": arguments}
        return {"functionCall": {"name": part.name, **members}}

    def _reply(self, parts: list[Json], finished: bool = False) -> Json:
        candidate: Json = {"content": {"parts": parts, "role": "model"}, "index": 0}
        usage = {"promptTokenCount": self.prompt_tokens, "candidatesTokenCount": self.output_tokens}
        usage["totalTokenCount"] = self.prompt_tokens + self.output_tokens
        if finished:
            candidate["finishReason"] = "MAX_TOKENS" if self.out_of_tokens else "STOP"
        return {
            "candidates": [candidate],
            "usageMetadata": usage,
            "modelVersion": self.model,
            "responseId": f"reply_{self.turn}",
        }


class OllamaWriter(_WholeCallWriter):
    """A call that is cut is left out."""

    media_type = "application/x-ndjson"

    @staticmethod
    def streams(path: str, request: Mapping[str, Any]) -> bool:
        return request.get("stream") is not False

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        key = "content" if part.kind == "text" else "thinking"
        yield b"" if part.kind == "call" else encode(self._line({key: token})) + b"\n"

    def close(self, part: Part) -> Iterator[bytes]:
        if calls := self._calls([part]):
            yield encode(self._line(calls)) + b"\n"

    def finish(self) -> Iterator[bytes]:
        yield encode(self._line({}) | self._ending()) + b"\n"

    def whole(self) -> Json:
        thinking = {"thinking": self.joined("reasoning")} if self.joined("reasoning") else {}
        message = {"content": self.joined("text"), **thinking, **self._calls(self.parts)}
        return self._line(message) | self._ending()

    def _calls(self, parts: list[Part]) -> Json:
        whole = [part for part in parts if part.kind == "call" and decoded(part) is not None]
        calls = [
            {"id": part.id, "function": {"name": part.name, "arguments": decoded(part)}} for part in whole
        ]
        return {"tool_calls": calls} if calls else {}

    def _line(self, members: Json) -> Json:
        message = {"role": "assistant", "content": "", **members}
        return {"model": self.model, "created_at": "2023-11-14T22:13:20Z", "message": message, "done": False}

    def _ending(self) -> Json:
        counts = {"prompt_eval_count": self.prompt_tokens, "eval_count": self.output_tokens}
        return {"done": True, "done_reason": "length" if self.out_of_tokens else "stop", **counts}
