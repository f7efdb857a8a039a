"""OpenAI's legacy Completions: text alone, so only the timers and the limits on text apply."""

from collections.abc import Iterator, Sequence

from guardmw.dialects.body import Body
from guardmw.dialects.choices import JSON, ChoiceDocument, ChoiceStream, cut_reason, read_finish, read_options
from guardmw.dialects.codec import Codec, Dialect
from guardmw.dialects.jsonio import as_text
from guardmw.dialects.prompts import message_texts
from guardmw.parts import Content, Finish, Output, Part, Request


def _read_text(index: int, choice: JSON) -> list[Part]:
    return [Content(index, text)] if (text := as_text(choice.get("text"))) else []


def _joined(outputs: Sequence[Output]) -> str:
    return "".join(output.text for output in outputs if isinstance(output, Content))


class CompletionsStream(ChoiceStream):
    chunk_type = "text_completion"
    id_prefix = "cmpl-"

    def read_choice(self, index: int, choice: JSON) -> list[Part]:
        self.token_key = b'"text"'
        return _read_text(index, choice) + read_finish(index, choice)

    def write_choice(self, index: int, choice: JSON, outputs: Sequence[Output]) -> list[JSON]:
        reason = None
        for output in outputs:
            if isinstance(output, Finish):
                reason = cut_reason(choice) if output.cut else choice.get("finish_reason")
        replacement = {"logprobs": None, **choice, "index": index, "text": _joined(outputs)}
        return [{**replacement, "finish_reason": reason}] if outputs else []


class CompletionsDocument(ChoiceDocument):
    def read_choice(self, index: int, choice: JSON) -> list[Part]:
        return _read_text(index, choice)

    def render_choice(self, choice: JSON, outputs: Sequence[Output]) -> JSON:
        return {**choice, "text": _joined(outputs)} if as_text(choice.get("text")) else dict(choice)


class Completions(Dialect):
    name = "completions"
    members = ("model", "stream", "stream_options", "n", "prompt", "suffix")
    structured = False

    def read_request(self, body: Body) -> Request | None:
        return read_options(body) if body.has("prompt") else None

    def prompt_texts(self, body: Body) -> Iterator[str]:
        yield from message_texts(body.values("prompt"))
        yield from message_texts(body.values("suffix"))

    def prompt_ids(self, body: Body) -> int:
        items = (item if isinstance(item, list) else [item] for item in body.values("prompt"))
        return sum(isinstance(token, int) for item in items for token in item)

    def stream_codec(self, request: Request) -> Codec:
        return CompletionsStream(request)

    def document_codec(self, request: Request) -> Codec:
        return CompletionsDocument(request, self)
