"""A request's conversation as one list of items, for code that changes it and knows no dialect.

Unlike a `Transcript`, it loses nothing: an item is a message or a tool's result in the dialect's own JSON.
Changes are made in place, so the body must have been decoded for this alone.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from guardmw.dialects.body import RequestBody
from guardmw.dialects.history import ROLES, Role
from guardmw.dialects.transcript import TEXT_TYPES, read_result
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_text, dumps


def as_object_text(arguments: Any) -> str:
    """A call's arguments as the text of a JSON object.

    Text that is none becomes the only member of one, so the model still sees what it wrote.
    """
    text = as_arguments(arguments)
    if text.strip() in ("", "null"):
        return "{}"
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text.encode(errors="replace"), type=msgspec.Raw)  # which builds no values
        if text.lstrip().startswith("{"):
            return text
    return dumps({"invalid_arguments": text}).decode()


def make_object(function: JSON) -> bool:
    """Make its `arguments` the text of a JSON object. False if they were."""
    before = function.get("arguments")
    function["arguments"] = as_object_text(before)
    return bool(function["arguments"] != before)


def _is_blank(part: Any) -> bool:
    return as_object(part).get("type") in TEXT_TYPES and not as_text(part.get("text")).strip()


class Conversation(ABC):
    """Holds what Chat, Responses and Messages share: a message has a role, and a text or a list of parts."""

    member: ClassVar[str] = "messages"
    system_member: ClassVar[str] = ""  # a system prompt outside the conversation
    may_begin_with_system: ClassVar[bool] = True  # if not, `to_bytes` moves that message to `system_member`
    call_id: ClassVar[str] = "id"  # the member of a call that has its id
    result_id: ClassVar[str]  # and that of a result
    result_content: ClassVar[str] = "content"
    text_types: ClassVar[dict[str, str]] = {}  # of a part, by role, where that is not `text`
    results_may_wait: ClassVar[bool] = True  # the model's next item may come before a call's result

    def __init__(self, body: RequestBody) -> None:
        self._body = body
        self.items: list[Any] = body.values(self.member)
        self.has_system_prompt = body.has(self.system_member)
        self.has_hidden_items = False  # some items only refer to ones that the server keeps

    def to_bytes(self, items: list[Any]) -> bytes:
        return self._body.replace(**{self.member: items})

    def make_system_prompt_an_item(self) -> None:
        if self.has_system_prompt:
            self.items.insert(0, self.message(Role.SYSTEM, self._body.option(self.system_member)))
            self._body, self.has_system_prompt = RequestBody(self._body.without([self.system_member])), False

    def role_of(self, item: JSON) -> Role:
        role = ROLES.get(as_text(item.get("role")), Role.OTHER)
        return Role.OTHER if role is Role.SYSTEM and item.get("content") is None else role

    @abstractmethod
    def calls_in(self, item: JSON) -> list[JSON]:
        """The calls that the client must answer."""

    @abstractmethod
    def mend_arguments(self, call: JSON) -> bool:
        """Make the call's arguments an object. False if they were one."""

    @abstractmethod
    def failed_result(self, call: JSON, text: str) -> JSON: ...

    @abstractmethod
    def is_signed(self, item: JSON) -> bool:
        """Whether the item has reasoning whose signature may cover all earlier items."""

    def drop_foreign_ids(self) -> bool:
        """Leave out the items' own ids that come twice or that another server gave. False if none."""
        return False

    def says_something(self, item: JSON) -> bool:
        """Whether an item of the model's has more than reasoning."""
        return bool(item.get("content") or self.calls_in(item))

    def drop_blanks(self, item: JSON) -> bool:
        """Leave out the parts of a message that have nothing in them. False if there were none."""
        content = item.get("content")
        if isinstance(content, list):
            item["content"] = [part for part in content if not _is_blank(part)]
        elif as_text(content).isspace() and not self.calls_in(item):
            item["content"] = ""
        return item.get("content") != content

    def is_empty(self, item: JSON) -> bool:
        return "role" in item and not (item.get("content") or self.says_something(item))

    def message(self, role: Role, *contents: Any) -> JSON:
        """A message of these texts and lists of parts."""
        name = next(name for name in ROLES if ROLES[name] is role)
        contents = tuple(content for content in contents if content)
        if all(isinstance(content, str) for content in contents):
            return {"role": name, "content": "\n\n".join(contents)}
        parts: list[Any] = []
        for content in contents:
            text = {"type": self.text_types.get(name, "text"), "text": content}
            parts += content if isinstance(content, list) else [text]
        return {"role": name, "content": parts}

    def join(self, role: Role, items: list[JSON]) -> list[JSON]:
        """Messages in a row as one."""
        return [items[0] | self.message(role, *(item.get("content") for item in items))]

    def as_users(self, system_message: JSON, label: str) -> JSON:
        return self.message(Role.USER, label, system_message["content"])

    def quote(self, result: JSON, before: str, after: str) -> JSON:
        """A user's message with a result in it. Each line is marked, so that none can pass for `after`."""

        def mark(text: str) -> str:
            return "> " + "\n> ".join(text.splitlines())

        pieces = read_result("", result.get(self.result_content)).content
        return self.message(
            Role.USER, before, *(mark(p) if isinstance(p, str) else [p] for p in pieces), after
        )
