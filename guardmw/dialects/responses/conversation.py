"""The conversation in a Responses request: to be written as text, or to be mended."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar

from guardmw.dialects.body import RequestBody
from guardmw.dialects.conversation import Conversation, make_object
from guardmw.dialects.history import PastCall, Role
from guardmw.dialects.responses.items import CALL_TYPES, TOOL_ITEMS
from guardmw.dialects.transcript import Message, Transcript, is_system, read_content, read_result, role_of
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text, without

_OPENAI_ID = re.compile(r"(msg|fc|ctc)_\w{1,58}")


class ResponsesConversation(Conversation):
    """A call and a piece of reasoning are items of their own. So is a built-in tool's call, which stays."""

    member, system_member = "input", "instructions"
    call_id = result_id = "call_id"
    result_content = "output"
    text_types: ClassVar[dict[str, str]] = {
        "system": "input_text",
        "user": "input_text",
        "assistant": "output_text",
    }

    def __init__(self, body: RequestBody) -> None:
        super().__init__(body)
        kinds = (item.get("type") or item.get("role") for item in as_objects(self.items))
        self.has_hidden_items = any(kind in (None, "item_reference", "compaction") for kind in kinds)

    def role_of(self, item: JSON) -> Role:
        kind = as_text(item.get("type"))
        if kind in CALL_TYPES or kind == "reasoning" or kind.endswith("_call"):
            return Role.MODEL
        return Role.RESULT if kind.removesuffix("_output") in CALL_TYPES else super().role_of(item)

    def calls_in(self, item: JSON) -> list[JSON]:
        return [item] if as_text(item.get("type")) in CALL_TYPES else []

    def mend_arguments(self, call: JSON) -> bool:
        return call["type"] == "function_call" and make_object(call)

    def failed_result(self, call: JSON, text: str) -> JSON:
        return {"type": f"{call['type']}_output", "call_id": call.get("call_id"), "output": text}

    def is_signed(self, item: JSON) -> bool:
        return bool(item.get("encrypted_content"))

    def drop_foreign_ids(self) -> bool:
        taken, has_dropped = set[str](), False
        for item in as_objects(self.items):
            if "id" in item and ("role" in item or self.calls_in(item)):  # other kinds need their ids
                id = as_text(item["id"])
                if id in taken or not _OPENAI_ID.fullmatch(id):
                    del item["id"]
                    has_dropped = True
                taken.add(id)
        return has_dropped

    def says_something(self, item: JSON) -> bool:
        return bool(item.get("content")) if "role" in item else item.get("type") != "reasoning"

    def join(self, role: Role, items: list[JSON]) -> list[JSON]:
        """The calls go last, since a template wants their results right after them."""
        joined: list[JSON] = []
        in_order = sorted(items, key=lambda item: bool(self.calls_in(item)))
        for are_messages, group in groupby(in_order, lambda item: "role" in item):
            run = [*group]
            joined += (
                super().join(role, run) if are_messages and (len(run) > 1 or role is Role.SYSTEM) else run
            )
        return joined


class ResponsesTranscript(Transcript):
    member = "input"
    tool_members = (*Transcript.tool_members, "max_tool_calls")
    text_type = "input_text"
    format_member = "text"

    def messages(self) -> Iterator[Message]:
        text = self._body.text("input")
        return super().messages() if text is None else self._read({"role": "user", "content": text})

    def _read(self, item: JSON) -> Iterator[Message]:
        kind, id, members = as_text(item.get("type")), as_text(item.get("call_id")), {"type": "message"}
        if kind in CALL_TYPES:
            name = ".".join(filter(None, (as_text(item.get("namespace")), as_text(item.get("name")))))
            call = PastCall(id, name, as_arguments(item.get(CALL_TYPES[kind][1])))
            yield Message(Role.MODEL, calls=[call], members=members)
        elif kind.removesuffix("_output") in CALL_TYPES:
            yield Message(Role.USER, results=[read_result(id, item.get("output"))], members=members)
        elif kind == "configuration_update":
            if without(item, "type", "id", "tools"):
                yield Message(Role.OTHER, original=without(item, "tools"))
        elif kind not in (*TOOL_ITEMS, "tool_search_call"):  # the system prompt has these items' tools
            role = role_of(item) if "role" in item else Role.OTHER
            # With an id, a server takes a message for one of its own, whose content must be in parts.
            yield Message(
                role, read_content(item.get("content")), [], [], without(item, "id", "status"), item
            )

    def _write(self, message: Message) -> JSON:
        if message.role is Role.MODEL:  # the model's parts are text or a refusal
            message.content = [as_text(as_object(piece).get("refusal", piece)) for piece in message.content]
        return super()._write(message)

    def _instruct(self, items: list[Any], instructions: str) -> None:
        """A stored response keeps its items and not its `instructions`, so those are the better place."""
        if items and is_system(items[0]) and not self._body.has("instructions"):
            super()._instruct(items, instructions)
        else:
            self._members["instructions"] = self._extended(self._body.option("instructions"), instructions)
