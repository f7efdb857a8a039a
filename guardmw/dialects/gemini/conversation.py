"""The conversation in a Gemini request: to be written as text, or to be given a note."""

from collections.abc import Iterator
from typing import Any

from guardmw.dialects.gemini.spelling import as_list, both_cases, get, key_in, without
from guardmw.dialects.history import PastCall, Role, append_note
from guardmw.dialects.transcript import Message, Piece, Result, Transcript, joined
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text

_NOTE_MEMBER = "guardmw_note"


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
    tool_members = ("tools", *both_cases("toolConfig"))

    def undescribed_tools(self) -> list[str]:
        groups = (without(group, "functionDeclarations") for group in as_objects(self._body.values("tools")))
        return [name for group in groups for name in group if group[name] is not None]

    def _read(self, item: JSON) -> Iterator[Message]:
        message = Message(Role.MODEL if item.get("role") == "model" else Role.USER, original=item)
        for part in _parts_of(item):
            if call := as_object(get(part, "functionCall")):
                message.calls.append(PastCall.of(_id_of(call), call.get("name"), call.get("args")))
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


def parts_with_note(parts: list[JSON], note: str) -> list[JSON]:
    last, key = parts[-1], key_in(parts[-1], "functionResponse")
    if result := as_object(last.get(key)):
        response = _response_with_note(as_object(result.get("response")), note)
        return [*parts[:-1], {**last, key: {**result, "response": response}}]
    if isinstance(last.get("text"), str):
        return [*parts[:-1], {**last, "text": append_note(last["text"], note)}]
    return [*parts, {"text": note}]


def _response_with_note(response: JSON, note: str) -> JSON:
    """Where a response has `error` or `output`, the API takes that member for the whole result."""
    for key in ("error", "output"):
        if isinstance(value := response.get(key), str):
            return {**response, key: append_note(value, note)}
        if isinstance(value, dict):
            return {**response, key: {**value, _NOTE_MEMBER: note}}
    return {**response, _NOTE_MEMBER: note}
