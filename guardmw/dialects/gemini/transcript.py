"""The conversation of a Gemini request."""

from collections.abc import Iterator
from typing import Any

from guardmw.dialects.gemini.requests import as_list
from guardmw.dialects.gemini.spelling import get, key_in, spellings, without
from guardmw.dialects.history import PastCall
from guardmw.dialects.transcript import Message, Piece, Result, Role, Transcript, joined
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text


def _id_of(call: JSON) -> str:
    return as_text(call.get("id") or call.get("name"))


def _read_result(result: JSON) -> Result:
    """Clients wrap text as `output`, since the API takes only an object."""
    response = result.get("response")
    text = response["output"] if as_object(response).keys() == {"output"} else response  # type: ignore[index]
    return Result(_id_of(result), [as_arguments(text), *as_objects(result.get("parts"))])


def _parts_of(content: Any) -> list[JSON]:
    return [{"text": content}] if as_text(content) else as_objects(as_list(get(content, "parts")))


class GeminiTranscript(Transcript):
    member = "contents"
    tool_members = ("tools", *spellings("toolConfig"))

    def undescribed_tools(self) -> list[str]:
        groups = (without(group, "functionDeclarations") for group in as_objects(self._body.values("tools")))
        return [name for group in groups for name in group if group[name] is not None]

    def _read(self, item: JSON) -> Iterator[Message]:
        message = Message(Role.MODEL if item.get("role") == "model" else Role.USER, original=item)
        for part in _parts_of(item):
            if call := as_object(get(part, "functionCall")):
                arguments = as_arguments(call.get("args"))
                message.calls.append(PastCall(_id_of(call), as_text(call.get("name")), arguments))
            elif result := as_object(get(part, "functionResponse")):
                message.results.append(_read_result(result))
            else:
                is_text = "text" in part and not part.get("thought")
                message.content.append(as_text(part["text"]) if is_text else part)
        yield message

    def take_answer_format(self) -> Any:
        config = self._members[key := key_in(self._members, "generationConfig")]
        self._members[key] = without(config, "responseMimeType", "responseSchema", "responseJsonSchema")
        return get(config, "responseJsonSchema") or get(config, "responseSchema")

    def _write(self, message: Message) -> JSON:
        parts = [self._part(piece) for piece in joined(message.content)]
        return {"role": "model" if message.role is Role.MODEL else "user", "parts": parts}

    def _part(self, piece: Piece) -> JSON:
        return {"text": piece} if isinstance(piece, str) else piece

    def _instruct(self, items: list[Any], instructions: str) -> None:
        given = self._members.get(key := key_in(self._members, "systemInstruction"))
        parts = _parts_of(given)
        parts = self._extended(parts, instructions) if parts else [self._part(instructions)]
        self._members[key] = {**as_object(given), "parts": parts}
