"""The app's side of a reply."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from guardmw.parts import RECORD_BYTES, Call, Content, Fragment, Part, Progress
from guardmw.sse import Frame

JSON = dict[str, Any]


class Role(Enum):
    """When an event may go on to the client."""

    PLAIN = auto()  # once those before it have gone
    OPENING = auto()  # with its block's first text, since a block that holds only a call is left out
    TEXT = auto()  # once the guard has passed its text
    CLOSING = auto()  # once the guard holds none of its block's text
    ECHO = auto()  # when the guard gives its part back
    CALL = auto()  # never: it marks the place of a call, which is written afresh when released


@dataclass(eq=False, slots=True)
class Block:
    """One of the app's blocks. The client may see it as several, or not at all."""

    opening: JSON  # the event that opened it, or that should have
    is_text: bool = False
    call: Call | None = None
    waiting: list["Event"] = field(default_factory=list)  # unknown events about a call that is held


class Event(Struct):
    """An event that the app sent, or one that is implied by a larger event."""

    kind: str
    data: JSON
    role: Role = Role.PLAIN
    block: Any = None
    part: Part | None = None
    frame: Frame | None = None  # None if it is implied
    raw: bytes = b""  # the frame's bytes, on the last of its events


class Reader(ABC):
    """Turns the app's JSON into `parts` for the guard and `events` for the relay."""

    # See `Codec`.
    noise_keys: tuple[bytes, ...] = ()
    keeps_tokens = False

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.events: list[Event] = []
        self.envelope: JSON = {}  # the reply's own members, such as its id and usage
        self.held = 0
        self.size = 0  # of the frame being read, until it is counted in `held`

    @abstractmethod
    def recognises(self, kind: str) -> bool:
        """Whether an event of this type shows that the stream is in this dialect."""

    @abstractmethod
    def read_event(self, kind: str, data: JSON) -> None: ...

    @abstractmethod
    def read_document(self, document: JSON) -> bool:
        """False if it does not have this dialect's shape."""

    def token_key(self, kind: str) -> bytes | None:
        """See `Codec.token_key`. It is asked after a frame that gave exactly one part."""
        return None

    def add(self, kind: str, data: JSON, role: Role = Role.PLAIN, block: Block | None = None) -> None:
        self.events.append(Event(kind, data, role, block))

    def add_text(self, kind: str, data: JSON, block: Block, text: str) -> None:
        if text:
            part = Content(0, text)
            self.parts.append(part)
            self.events.append(Event(kind, data, Role.TEXT, block, part))
        else:
            self.add(kind, data, block=block)

    def add_echo(self, kind: str, data: JSON, block: Block | None = None, part: Part | None = None) -> None:
        part = part or Progress()
        self.parts.append(part)
        self.events.append(Event(kind, data, Role.ECHO, block, part))
        if block and block.call:
            self.keep()

    def keep(self) -> None:
        """Count one more thing from this frame that stays in memory."""
        self.held += self.size + RECORD_BYTES
        self.size = 0

    def add_call(self, block: Block, call: Call) -> None:
        block.call, call.origin = call, block
        self.parts.append(Fragment(call, ""))
        self.events.append(Event("", {}, Role.CALL, block))


def as_index(value: Any) -> int | None:
    return value if isinstance(value, int) else None
