"""What every wire dialect provides."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Generic

from guardmw.dialects import history
from guardmw.dialects.body import THINKING_MEMBERS, RequestBody
from guardmw.dialects.conversation import Conversation
from guardmw.dialects.history import Entry, Turn
from guardmw.dialects.prompts import message_texts, tool_texts
from guardmw.dialects.tools import declarations
from guardmw.dialects.transcript import Transcript
from guardmw.events import Ending, Event, Finish, Usage
from guardmw.request import Request
from guardmw.wire.framing import EventStream, Frame, Notes, StreamFraming
from guardmw.wire.jsonio import JSON, as_object, dumps

DETAILS_KEY = "guardmw"  # the member of an ending that says why
DONE = b"[DONE]"


class Binding(StrEnum):
    """What ties a reply to its attempt, so that no other can honestly go on from it. In the log's words."""

    SERVER_TOOL = "the server has run a tool"
    SIGNED_REASONING = "the reasoning is signed or encrypted"
    STORED = "the server keeps the reply under the id that the client has"


class Reader(ABC, Generic[Notes]):
    """The app's side of a reply. It tells the writer things only in a frame's `notes` and in events."""

    held_bytes = 0  # of the reply, kept here; they count toward MAX_HELD_BYTES
    awaits_tool = False  # the server is running one, so its silence is not idleness

    @abstractmethod
    def read(self, frame: Frame[Notes]) -> list[Event] | None:
        """Decode a frame that has data. None: it is not of this dialect."""

    def read_end(self) -> list[Event]:
        """The events implied by a body that ends in good order."""
        return []

    def binding(self) -> Binding | None:
        """As far as the reply has been read. Asked only after a fault."""
        return None


class Writer(ABC, Generic[Notes]):
    """The client's side of a reply.

    Each frame that the reader knew comes here once, with what the guard made of its events, unless the
    frame `is_routine` and is unchanged. After a trip the events are only those that had passed. A writer
    adds no call and no finish of its own accord.
    """

    held_bytes = 0
    bare_error = b""  # after an error ending: the same error, for clients that cannot read one in an event

    @abstractmethod
    def write(self, frame: Frame[Notes] | None, events: Sequence[Event]) -> bytes:
        """Encode `events` in place of `frame`, or between two frames."""

    def forward(self, frame: Frame[Notes], events: Sequence[Event]) -> bytes:
        """The same, when the guard has changed nothing, so that the frame's own bytes may do."""
        return self.write(frame, events)

    def may_repeat(self, frame: Frame[Notes]) -> bool:
        """Whether frames like this token's, which was just forwarded, would go out as they are too."""
        return frame.is_routine

    @abstractmethod
    def end(self, ending: Ending) -> bytes:
        """End the reply early. Nothing, if the client has had its ending."""

    def flush(self) -> bytes:
        """Whatever is still owed to the client when the body has ended without a trip."""
        return b""

    def keep_alive(self) -> bytes:
        """An event that adds nothing to the reply, but that clients count as a chunk. Empty if none."""
        return b""

    def start_over(self, usage: JSON) -> bytes:
        """Close what a failed attempt left open. The frames of another follow, and continue this reply.

        The client has had no call and no finish. `usage` is that of the attempts so far.
        """
        return b""


# Gives the document that the events make of a frame. With an ending's details, whatever has no `Finish`
# gets the soft ending.
Render = Callable[[Frame[Notes], Sequence[Event], JSON | None], JSON]


class DocumentWriter(Writer[Notes]):
    """A reply that is not streamed: one frame in, and one document out at the end."""

    def __init__(self, render: Render[Notes]) -> None:
        self._render = render
        self._frame: Frame[Notes] = Frame(b"")
        self._events: list[Event] = []

    def write(self, frame: Frame[Notes] | None, events: Sequence[Event]) -> bytes:
        self._frame = frame or self._frame
        self._events += events
        return b""

    def start_over(self, usage: JSON) -> bytes:
        self._events.clear()
        return b""

    def flush(self) -> bytes:
        frame = self._frame
        document = self._render(frame, self._events, None)
        return frame.raw if document == frame.value else dumps(document)

    def end(self, ending: Ending) -> bytes:
        return dumps(self._render(self._frame, self._events, ending.details))


class Dialect(ABC):
    """One API: how to read its requests, and the readers and writers of its replies."""

    name: str
    option = ""  # what follows the name in ROUTES
    members: tuple[str, ...] = ()  # of a request, that are read
    prompt_members: tuple[str, ...] = ()
    tool_members: ClassVar[tuple[str, ...]] = ()
    history_member = "messages"
    transcript: ClassVar[type[Transcript] | None] = None  # for BACKEND=prompt
    echoed_defaults: ClassVar[JSON] = {}  # of the members that BACKEND may change and that a reply repeats
    has_calls: ClassVar[bool] = True  # whether calls and reasoning may be parsed from its text
    stream_framing: ClassVar[type[StreamFraming]] = EventStream
    releases: ClassVar[tuple[str, ...]] = ("call", "reply", "stream")  # any other RELEASE counts as `call`
    identity_members: ClassVar[tuple[str, ...]] = ("id", "created", "created_at")  # the id first
    reply_member: ClassVar[str] = ""  # of an event that wraps the reply
    usage_keys: ClassVar[tuple[str, ...]] = ("prompt_tokens", "completion_tokens", "total_tokens")
    usage_member: ClassVar[str] = "usage"
    document_member: ClassVar[bytes | None] = None  # a key of every unstreamed reply; None if all stream
    conversation: ClassVar[type[Conversation] | None] = None  # if a refused one can be mended
    # What to do if its reply cannot be read. `{route}` is filled in.
    unknown_hint: ClassVar[str | None] = None
    # Matches near the start of its replies, and of no others.
    signature: ClassVar[re.Pattern[bytes] | None] = None

    @property
    def reads_request(self) -> bool:
        """If not, any request counts, and its body is left alone."""
        return bool(self.members)

    @abstractmethod
    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        """None if the body does not have this dialect's shape. Raises TooManyItems."""

    def read_path(self, path: str, request: Request) -> None:  # noqa: B027  (most paths say nothing)
        """Add to a request what its path says."""

    @abstractmethod
    def reader(self, request: Request, streamed: bool) -> Reader: ...

    @abstractmethod
    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        """`parsed`: a parser reads the text, so the guard may hold it back or turn it into calls."""

    def prompt_texts(self, body: RequestBody) -> Iterator[str]:
        """The text of the messages and tools, without images and other media."""
        for member in self.prompt_members:
            yield from message_texts(body.values(member))
        for member in self.tool_members:
            yield from tool_texts(body.values(member))

    def without_prompts(self, body: RequestBody) -> JSON:
        """A request that reads as this one does, apart from its prompts and the members that we ignore."""
        emptied = {name: [] if body.is_array(name) else "" for name in self.prompt_members if body.has(name)}
        tools = {name: declarations(body, name) for name in self.tool_members if body.has(name)}
        switches = body.only_switches() if set(THINKING_MEMBERS) <= set(self.members) else {}
        return body.only(name for name in self.members if name not in emptied) | emptied | tools | switches

    def count_prompt_ids(self, body: RequestBody) -> int:
        """How many tokens of the prompt came as ids, not as text."""
        return 0

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        """The speaker, calls and results of one message in `history_member`, in their order."""
        return iter(())

    def last_turns(self, body: RequestBody) -> Iterator[Turn]:
        """The model's turns that made calls, from the latest back."""
        return history.last_turns(body, self.history_member, self.read_entries)

    def ends_with_user(self, body: RequestBody) -> bool:
        """Whether the last word is the user's own, and not a tool's result."""
        return history.ends_with_user(body.values(self.history_member))

    def with_note(self, body: RequestBody, note: str) -> bytes:
        """The request that asks again. Only one that `may_be_retried` gets here."""
        return history.with_note(body, self.history_member, note)

    def reply_in(self, event: JSON) -> JSON:
        """The object in an event or a document that has the reply's id and usage, if it has them."""
        return as_object(event.get(self.reply_member)) or event

    def usage_in(self, reply: JSON) -> JSON:
        return as_object(reply.get(self.usage_member))

    def usage_members(self, usage: JSON) -> JSON:
        """The members that give a reply this usage."""
        return {self.usage_member: usage}

    def usage_of(self, counted: Usage) -> JSON:
        """Our own count, as this API reports usage."""
        return counted.named(*self.usage_keys)

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        """The members that make vLLM leave calls in the text. Empty if the request must stay as it is."""
        return {}

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        """The JSON body of an HTTP error."""
        return dumps(openai_error(status, code, message, details))


def details_member(events: Sequence[Event], details: JSON | None = None) -> JSON:
    """The member that says why a reply ends: our ending's `details`, or those of a withheld call."""
    for event in events:
        if not details and isinstance(event, Finish) and event.violation:
            details = event.violation.wire_details()
    return {DETAILS_KEY: details} if details else {}


def openai_error(status: int, code: str, message: str, details: JSON | None) -> JSON:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"error": {"message": message, "type": kind, "code": code, "param": None}}
    return error if details is None else {**error, DETAILS_KEY: details}


def bypass_by_tool_choice(body: RequestBody) -> dict[str, Any]:
    """`bypass_vllm_parser` for OpenAI's two APIs."""
    if body.has("tool_choice") and body.option("tool_choice") != "auto":
        return {}
    return {"tool_choice": "none", "skip_special_tokens": False}


def only_signatures(members: JSON) -> JSON:
    """Gemini refuses a history in which a call lacks its thought signature, so a stand-in keeps that."""
    nested = {key: only_signatures(value) for key, value in members.items() if isinstance(value, dict)}
    is_signature = {key: key.lower().replace("_", "") == "thoughtsignature" for key in members}
    return {key: nested.get(key) or members[key] for key in members if is_signature[key] or nested.get(key)}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def model_in_path(path: str) -> str | None:
    """Google's APIs name the model there, as in `/models/MODEL:generateContent`."""
    found = re.search(r"/(?:models|tunedModels|endpoints)/([^:]+):\w+/*\Z", path[-512:])
    return found[1] if found else None
