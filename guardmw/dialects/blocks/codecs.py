"""A reader and a writer, joined into a codec."""

from collections.abc import Sequence

from guardmw.dialects.blocks.reader import JSON
from guardmw.dialects.blocks.relay import Relay
from guardmw.dialects.blocks.writer import Writer
from guardmw.dialects.codec import NOTE_KEY, Codec, Dialect, DocumentCodec, Note
from guardmw.dialects.jsonio import as_object, dumps, load_event
from guardmw.parts import CallClosed, Failure, Finish, Fragment, Output, Part, Terminator, Usage
from guardmw.sse import Frame

DONE = "[DONE]"  # not part of either API, but gateways add it and clients stop at it


class BlockStream(Codec):
    def __init__(self, writer: Writer) -> None:
        super().__init__(writer.request)
        self._reader = writer.reader
        self._writer = writer
        self._relay = Relay(writer)
        self.noise_keys, self.keeps_tokens = writer.reader.noise_keys, writer.reader.keeps_tokens
        self._recognised = False
        self._kind = ""

    def read(self, frame: Frame) -> list[Part] | None:
        assert frame.data is not None
        self.token_key = None
        data = load_event(frame.data)
        if not isinstance(data, dict):
            if not (frame.data.startswith(b"[DONE]") and self._recognised) or self._writer.ended:
                return None
            data = {"type": DONE}
        kind = data.get("type")
        if not isinstance(kind, str):
            kind = "error" if data.get("error") else (frame.event or b"").decode(errors="replace")
        reader = self._reader
        if not (self._recognised or reader.recognises(kind)):
            return None
        self._recognised, self._kind = True, kind
        reader.parts, reader.events, reader.size = [], [], len(frame.raw)
        if kind == DONE:
            reader.add_echo(kind, data, part=Terminator())
        else:
            reader.read_event(kind, data)
        if reader.parts and isinstance(last := reader.parts[-1], Failure):
            last.raises = frame.event == b"error" and bool(data.get("error"))
        for event in reader.events:
            if event.data is data:
                event.frame = frame
        if reader.events:
            reader.events[-1].raw = frame.raw
        return reader.parts

    def write(self, outputs: Sequence[Output], unchanged: bool) -> bytes:
        reader = self._reader
        self._relay.write(reader.events, outputs, unchanged)
        self.token_key = reader.token_key(self._kind) if len(reader.parts) == 1 else None
        return self._take()

    def may_skip(self, forwarded: bool) -> bool:
        events, relay = self._reader.events, self._relay
        if isinstance(self._reader.parts[0], Fragment):
            return not events
        if len(events) != 1 or relay.waiting:
            return False
        return self._writer.keeps_place(events[0]) if forwarded else relay.adrift

    def insert(self, outputs: Sequence[Output]) -> bytes:
        self.token_key = None
        self._relay.write((), outputs)
        return self._take()

    def flush(self) -> bytes:
        self._relay.settle()
        return self._take()

    def soft_ending(self, note: Note, usage: Usage | None) -> bytes:
        owed = self.flush()
        if not self._writer.ended:
            self._writer.altered = True
            self._writer.end_softly(note, usage)
        return owed + self._take()

    def error_ending(self, message: str, note: Note, usage: Usage | None) -> bytes:
        owed = self.flush()
        if not self._writer.ended:
            self._writer.altered = True
            self._writer.end_with_error(message, note)
        return owed + self._take()

    def _take(self) -> bytes:
        self.held = self._reader.held + self._writer.held
        if self._relay.waiting:
            self.held += sum(len(event.raw) for event in self._relay.waiting)
        return self._relay.take()


class BlockDocument(DocumentCodec):
    def __init__(self, writer: Writer, dialect: Dialect) -> None:
        super().__init__(writer.request, dialect)
        self._writer = writer
        self._raw = b""
        self._document: JSON = {}

    def read(self, frame: Frame) -> list[Part] | None:
        self._raw, self._document = frame.raw, as_object(load_event(frame.raw))
        reader = self._writer.reader
        if not reader.read_document(self._document):
            return None
        # The finish is known in advance, so no call need wait for it and lose its place.
        if any(isinstance(part, Finish) and not part.cut for part in reader.parts):
            for part in reader.parts:
                if isinstance(part, CallClosed):
                    part.proven = True
        return reader.parts

    def render(self, outputs: Sequence[Output], note: Note | None) -> bytes:
        writer = self._writer
        relay = Relay(writer)
        relay.write(writer.reader.events, outputs)
        relay.settle()
        if not (note or writer.altered):
            return self._raw
        if note and not writer.ended:
            writer.end_softly(note, None)
        notes = (output.breach.note() for output in outputs if isinstance(output, Finish) and output.breach)
        document = writer.document()
        if note := note or next(notes, None):
            document = {**document, NOTE_KEY: note}
        return self._raw if document == self._document else dumps(document)
