"""What every wire dialect provides."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from guardmw.dialects.body import Body
from guardmw.dialects.jsonio import dumps
from guardmw.parts import Output, Part, Request, Usage
from guardmw.sse import Frame

Note = dict[str, Any]  # `Breach.note()`, sent under NOTE_KEY
NOTE_KEY = "guardmw"


class Codec(ABC):
    """Reads one reply and writes what the client gets of it.

    Each `read` that returns parts is followed by one `write`. Should the guard trip in between, that
    `write` gets only what passed, and an ending follows. A codec writes no call and no finish of its
    own accord: only the `Release` and `Finish` outputs that it is given.
    """

    # Set by `read` when the frame carried one token under this JSON key, such as b'"content"', and
    # nothing else that matters. Frames that differ only in that string may then skip the codec:
    # they are forwarded or dropped whole.
    token_key: bytes | None = None

    # Members whose values change from frame to frame and do not matter, such as padding.
    noise_keys: tuple[bytes, ...] = ()

    # Whether the codec needs the text of skipped frames. It gets many at a time, joined into one frame.
    keeps_tokens = False

    # Bytes of the reply that the codec is keeping. They count toward MAX_HELD_BYTES.
    held: int = 0

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def read(self, frame: Frame) -> list[Part] | None:
        """Decode a frame that has data. None: it is not of this dialect, and is forwarded as it is."""

    @abstractmethod
    def write(self, outputs: Sequence[Output], unchanged: bool) -> bytes:
        """Encode `outputs` in place of the frame just read. `unchanged`: they equal its parts."""

    @abstractmethod
    def insert(self, outputs: Sequence[Output]) -> bytes:
        """Encode outputs that answer no frame."""

    @abstractmethod
    def soft_ending(self, note: Note, usage: Usage | None) -> bytes:
        """End the reply as the token limit would. Nothing, if the client has had its ending."""

    @abstractmethod
    def error_ending(self, message: str, note: Note, usage: Usage | None) -> bytes:
        """End the reply with an error. Nothing, if the client has had its ending."""

    def may_skip(self, forwarded: bool) -> bool:
        """With a `token_key`: whether frames like the last may now be forwarded, or else dropped."""
        return True

    def end_of_body(self) -> list[Part]:
        """The parts implied by a body that ends in good order."""
        return []

    def flush(self) -> bytes:
        """Whatever is still owed to the client when the body has ended without a trip."""
        return b""


class DocumentCodec(Codec):
    """A reply that is not streamed: one frame in, and one document out at the end."""

    def __init__(self, request: Request, dialect: "Dialect") -> None:
        super().__init__(request)
        self._dialect = dialect
        self._outputs: list[Output] = []

    @abstractmethod
    def render(self, outputs: Sequence[Output], note: Note | None) -> bytes:
        """Rebuild the document from `outputs`; its own bytes, if that changes nothing.

        With a `note`, whatever has no `Finish` among them gets the soft ending.
        """

    def write(self, outputs: Sequence[Output], unchanged: bool) -> bytes:
        return self.insert(outputs)

    def insert(self, outputs: Sequence[Output]) -> bytes:
        self._outputs += outputs
        return b""

    def soft_ending(self, note: Note, usage: Usage | None) -> bytes:
        return self.render(self._outputs, note)

    def error_ending(self, message: str, note: Note, usage: Usage | None) -> bytes:
        return self._dialect.error_body(502, note["reason"], message, note)

    def flush(self) -> bytes:
        return self.render(self._outputs, None)


class Dialect(ABC):
    name: ClassVar[str]

    # The request's members that this dialect reads. With none, the body is left alone.
    members: ClassVar[tuple[str, ...]] = ()

    # Whether a reply has a place for calls and reasoning.
    structured: ClassVar[bool] = True

    @abstractmethod
    def read_request(self, body: Body) -> Request | None:
        """None if the body does not have this dialect's shape."""

    @abstractmethod
    def prompt_texts(self, body: Body) -> Iterator[str]:
        """The text of the messages and tools, without images and other media."""

    @abstractmethod
    def stream_codec(self, request: Request) -> Codec: ...

    def prompt_ids(self, body: Body) -> int:
        """How many tokens of the prompt came as ids, not as text."""
        return 0

    def document_codec(self, request: Request) -> Codec | None:
        return None

    def bypass_vllm_parser(self, body: Body) -> bytes | None:
        """The request that makes vLLM leave calls in the text, or None to send it as it is."""
        return None

    def error_body(self, status: int, code: str, message: str, note: Note | None = None) -> bytes:
        """The JSON body of an HTTP error."""
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"error": {"message": message, "type": kind, "code": code, "param": None}}
        return dumps(error if note is None else {**error, NOTE_KEY: note})


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
