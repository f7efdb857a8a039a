"""A request's conversation in no dialect's terms, so that its tools, calls and results can become text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from guardmw.dialects.body import RequestBody
from guardmw.dialects.history import ROLES, PastCall, Role
from guardmw.violations import Reason, Violation
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_text, without

Piece = str | JSON  # text, or a part of another kind as the dialect writes it

TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA = ("image", "input_image", "input_audio", "audio", "video", "file", "input_file", "document")
_DESCRIBED_TOOLS = ("function", "custom", "namespace")


class Result(NamedTuple):
    """What the client answered to the call with this id."""

    id: str
    content: list[Piece]


class Message(Struct):
    """One message or item. The name of a call has its namespace, as in `crm.lookup`."""

    role: Role
    content: list[Piece] = []
    calls: list[PastCall] = []
    results: list[Result] = []
    members: JSON = {}  # those that stay if the message is written anew
    original: JSON | None = None  # what goes to the app, unless the message is changed


class Transcript(ABC):
    """Reads one request's messages, and writes the request again with other ones and no tools."""

    member: ClassVar[str] = "messages"
    tool_members: ClassVar[tuple[str, ...]] = ("tools", "tool_choice", "parallel_tool_calls")
    text_type: ClassVar[str] = "text"
    format_member: ClassVar[str]  # the member in which `format` may demand an answer in JSON

    def __init__(self, body: RequestBody) -> None:
        self._body = body
        self._members = body.without(self.tool_members)

    @property
    def mentions_tools(self) -> bool:
        return any(map(self._body.has, self.tool_members))

    def undescribed_tools(self) -> list[str]:
        """The tools that the request gives by a type alone, for the provider to describe or to run."""
        kinds = ((tool, tool.text("type")) for tool in self._body.children("tools"))
        return [tool.text("name") or kind for tool, kind in kinds if kind and kind not in _DESCRIBED_TOOLS]

    def messages(self) -> Iterator[Message]:
        for item in self._body.values(self.member):
            if not isinstance(item, dict):
                raise Violation(
                    Reason.UNSUPPORTED_REQUEST, detail=f"an entry of {self.member} is not an object"
                )
            yield from self._read(item)

    @abstractmethod
    def _read(self, item: JSON) -> Iterator[Message]: ...

    def take_answer_format(self) -> Any:
        """Remove the demand for an answer in JSON, and return its schema or None."""
        options = self._members[self.format_member]
        self._members[self.format_member] = without(options, "format")
        return options["format"].get("schema")

    def write(self, messages: Iterable[Message], instructions: str) -> JSON:
        """The messages must have no calls or results left. `instructions` end the system prompt."""
        items = [self._write(one) if one.original is None else one.original for one in messages]
        if instructions:
            self._instruct(items, instructions)
        return self._members | {self.member: items}

    def _write(self, message: Message) -> JSON:
        """Content that is all text is one string, which every server takes."""
        pieces = joined(message.content)
        parts = [self._part(piece) for piece in pieces]
        is_text = all(isinstance(piece, str) for piece in pieces)
        content = "".join(map(as_text, pieces)) if is_text else parts
        return {
            "role": "assistant" if message.role is Role.MODEL else "user",
            **message.members,
            "content": content,
        }

    def _part(self, piece: Piece) -> JSON:
        return {"type": self.text_type, "text": piece} if isinstance(piece, str) else piece

    def _instruct(self, items: list[Any], instructions: str) -> None:
        """Extend the system message if there is one, since many templates refuse a second."""
        if items and is_system(items[0]):
            items[0] = {**items[0], "content": self._extended(items[0].get("content"), instructions)}
        else:
            items.insert(0, {"role": "system", "content": instructions})

    def _extended(self, content: Any, text: str) -> Any:
        if content and isinstance(content, list):
            return [*content, self._part(f"\n\n{text}")]
        return f"{content}\n\n{text}" if as_text(content) else text


def is_system(item: Any) -> bool:
    return as_object(item).get("role") in ("system", "developer")


def role_of(item: JSON) -> Role:
    return ROLES.get(as_text(item.get("role")), Role.SYSTEM)


def read_content(content: Any) -> list[Piece]:
    """A string, or a list of typed parts."""
    parts = content if isinstance(content, list) else [content] if content is not None else []
    return [_read_part(part) for part in parts]


def _read_part(part: Any) -> Piece:
    if not (isinstance(part, dict) and "type" in part):
        return as_arguments(part)
    return as_text(part.get("text")) if part["type"] in TEXT_TYPES else part


def read_result(id: Any, content: Any) -> Result:
    """Only media stay parts. Any other kind has text to be quoted, or is valid only inside a result."""
    pieces = read_content(content)
    return Result(
        as_text(id), [piece if _is_media(as_object(piece)) else as_arguments(piece) for piece in pieces]
    )


def _is_media(part: JSON) -> bool:
    has_text = as_object(part.get("source")).get("type") in ("text", "content")
    return as_text(part.get("type")).removesuffix("_url") in _MEDIA and not has_text


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Each run of text as one piece, with a line end wherever two met."""
    runs: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        alike = [*run]
        runs += ["\n".join(map(as_text, alike))] if is_text else alike
    return runs
