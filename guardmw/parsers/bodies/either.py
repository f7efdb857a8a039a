"""A body that may be written in either of two ways."""

from dataclasses import dataclass

from guardmw.parsers.cursor import Cursor, Markers, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.quotations import RawSyntax
from guardmw.parsers.rows import CallSyntax


@dataclass(frozen=True)
class Either(CallSyntax):
    """`first` if the text begins with one of its leads, or else `second`."""

    first: CallSyntax
    second: CallSyntax

    @property
    def raw_syntax(self) -> RawSyntax | None:
        return self.first.raw_syntax or self.second.raw_syntax

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        is_first = yield from cursor.peek(cursor.markers(*self.first.leads))
        yield from (self.first if is_first else self.second).read(cursor, call, closers)
