"""A reply that is a run of messages, each with a header that says what it holds. The headers are dropped."""

from typing import NoReturn

from guardmw.parsers.cursor import Ended, Reading
from guardmw.parsers.events import Reasoning, Text
from guardmw.parsers.headers import CALLS, PROSE_AND_CALLS, RECIPIENT, THINKING
from guardmw.parsers.rows import MessageFormat, MessageKind
from guardmw.parsers.sections import SectionReader

_NO_CALL = "a message to a tool holds no call"


class MessageReader(SectionReader):
    """Text with no header may hold calls, since a server may have stripped the header's markers."""

    _format: MessageFormat

    def read(self, starts_in_reasoning: bool) -> Reading[NoReturn]:
        format, cursor, emitter = self._format, self._cursor, self._emitter
        self._triggers = triggers = self._compiled.forms_by_trigger
        boundaries = cursor.markers(*format.starts, *format.ends)
        self._boundaries_and_triggers = cursor.markers(*boundaries.texts, *triggers)
        kind = yield from self._begin_message()
        if kind is None and format.prompt_opens_call and triggers:
            yield from self._read_calls(list(format.forms), "")
        kind = kind or (THINKING if starts_in_reasoning else PROSE_AND_CALLS)
        while True:
            emitter.prose_kind = Reasoning if kind is THINKING else Text
            markers = self._boundaries_and_triggers if kind is PROSE_AND_CALLS else boundaries
            marker = yield from emitter.read_prose(markers)
            if marker in format.ends:
                cursor.at, kind = cursor.at + len(marker), PROSE_AND_CALLS
                emitter.drop_gap()
                emitter.framing(marker)
            elif marker in format.starts and (next_kind := (yield from self._begin_message())):
                kind = next_kind
            elif marker in triggers:
                yield from self._read_calls(triggers[marker], marker)
            else:
                emitter.prose(marker)
                cursor.at += len(marker)

    def _begin_message(self) -> Reading[MessageKind | None]:
        """Read a header, and the first calls of a message to a tool. Return what the rest may hold."""
        kind, header = yield from self._peek_header()
        if kind is None:
            return None
        self._emitter.drop_gap()
        if kind is CALLS and self._triggers:
            yield from self._read_message_to_tool(header)
        else:
            self._cursor.at += len(header)
            self._emitter.framing(header)
        return PROSE_AND_CALLS if kind is CALLS else kind

    def _peek_header(self) -> Reading[tuple[MessageKind | None, str]]:
        cursor = self._cursor
        try:
            for header in self._format.headers:
                if found := (yield from header.pattern.peek(cursor)):
                    return header.kind, found[0].removesuffix(header.body_opener)
        except Ended:
            if cursor.cut and cursor.unread.lstrip().startswith((*self._format.starts, RECIPIENT)):
                cursor.at = len(cursor.text)  # half a header is not prose
            raise
        return None, ""

    def _read_message_to_tool(self, header: str) -> Reading[None]:
        """Hold a message to a tool until its calls begin. If none does, it is a malformed call."""
        cursor, emitter = self._cursor, self._emitter
        emitter.prose_kind = Text
        call = emitter.begin_call()
        call.commit_if_marked()
        cursor.at += len(header)
        try:
            while not (marker := cursor.copy_until(self._boundaries_and_triggers, lambda text: None)):
                yield None
        except Ended:
            if not cursor.cut:
                cursor.at = len(cursor.text)
                emitter.fail_call(_NO_CALL)
            raise
        if marker not in self._triggers:
            emitter.fail_call(_NO_CALL)
            return
        if (prose := cursor.recorded.read().removeprefix(header)).strip():
            emitter.drop_call(header)
            emitter.prose(prose)
            call = emitter.begin_call()
            call.commit_if_marked()
        yield from self._read_calls(self._triggers[marker], marker, announced=call)
