"""A Chat reply that is not streamed."""

from collections.abc import Sequence

from guardmw.dialects.chat.calls import CALL_KEYS, Calls
from guardmw.dialects.chat.message import REASONING_KEYS, read_texts, reasoning_members
from guardmw.dialects.choices import JSON, ChoiceDocument
from guardmw.dialects.jsonio import as_object, as_text
from guardmw.parts import Content, Finish, Output, Part, Release, Thought


class ChatDocument(ChoiceDocument):
    def read_choice(self, index: int, choice: JSON) -> list[Part]:
        message = as_object(choice.get("message"))
        return [*read_texts(index, message), *Calls(index, self.request).read(message, whole=True)]

    def render_choice(self, choice: JSON, outputs: Sequence[Output]) -> JSON:
        original = as_object(choice.get("message"))
        message = {key: value for key, value in original.items() if not (key in CALL_KEYS and value)}
        calls = Calls(0, self.request)
        for output in outputs:
            if isinstance(output, Release):
                member = calls.write(output, indexed=False)
                if "tool_calls" in member:
                    member["tool_calls"][:0] = message.get("tool_calls") or ()
                message |= member

        if as_text(original.get("content")):
            text = "".join(output.text for output in outputs if isinstance(output, Content))
            message["content"] = text or (None if calls.finish_reason else "")
        thought = "".join(output.text for output in outputs if isinstance(output, Thought))
        if thought or any(as_text(original.get(key)) for key in REASONING_KEYS):
            message |= reasoning_members(original, thought)

        rendered = dict(choice) if message == original else {**choice, "message": message}
        if calls.finish_reason and any(isinstance(output, Finish) and not output.cut for output in outputs):
            rendered["finish_reason"] = calls.finish_reason
        return rendered
