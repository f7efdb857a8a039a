"""What a response is, going by its head and its first bytes. Clients ignore the content type."""

import re
from enum import Enum, auto

from guardmw.dialects.base import Dialect
from guardmw.dialects.routes import SIGNATURE_BYTES
from guardmw.wire.framing import BOM, JsonLines, begins_like_sse
from guardmw.wire.http import Head, media_type

# UTF-16 and UTF-32
_WIDE_CHARACTERS = re.compile(rb"(?:\0.|\xfe\xff)\0.|(?:.\0|\xff\xfe).\0|\0\0\xfe\xff", re.DOTALL)


class AppExit(Enum):
    """How the app left its response."""

    ENDED = auto()  # with the last of the body
    RETURNED = auto()  # without
    RAISED = auto()


class BodyKind(Enum):
    """How a body is framed."""

    STREAM = auto()
    DOCUMENT = auto()
    UNREADABLE = auto()


class Opening:
    """The app's head, and as much of the body as it takes to tell its kind."""

    def __init__(self, head: Head, dialect: Dialect, asked_for_stream: bool) -> None:
        self.head = head
        self.media_type = media_type(head.headers)
        self.says_stream = self.media_type == dialect.stream_framing.media_type
        self.first_bytes = b""
        self.exit: AppExit | None = None  # if the body ended before its kind was known
        self._expects_stream = asked_for_stream or self.says_stream
        self._may_be_document = bool(dialect.document_member)
        self._has_json_lines = dialect.stream_framing is JsonLines

    def is_keep_alive(self, data: bytes) -> bool:
        """Whether this is a blank line of the app's own, before anything else."""
        return not self.first_bytes and data.isspace() and data.endswith(b"\n")

    def feed(self, data: bytes, app_exit: AppExit | None) -> BodyKind | None:
        """None if only more bytes can tell. If none will, the content type decides after all."""
        self.first_bytes += data
        self.exit = app_exit
        kind = self._kind_by_bytes(self.first_bytes[:SIGNATURE_BYTES])
        if kind is None and not app_exit and len(self.first_bytes) <= SIGNATURE_BYTES:
            return None
        if kind is None and self.media_type.endswith("json") and not self.says_stream:
            kind = BodyKind.DOCUMENT
        if kind is None or (kind is BodyKind.DOCUMENT and not self._may_be_document):
            return BodyKind.STREAM if self.says_stream else BodyKind.UNREADABLE
        return kind

    def _kind_by_bytes(self, data: bytes) -> BodyKind | None:
        text = data.removeprefix(BOM).lstrip()
        if _WIDE_CHARACTERS.match(data):
            return BodyKind.UNREADABLE
        # So few bytes may be the start of a BOM, or of wide characters.
        if not text or (len(data) < 4 and (data[0] in b"\xef\xfe\xff" or b"\0" in data)):
            return None
        if text.startswith(b"{"):
            return BodyKind.STREAM if self._has_json_lines and self._expects_stream else BodyKind.DOCUMENT
        if self._has_json_lines:
            return BodyKind.UNREADABLE
        is_stream = self._expects_stream or text.startswith(b":") or begins_like_sse(text)
        if is_stream is None:
            return None
        return BodyKind.STREAM if is_stream else BodyKind.UNREADABLE
