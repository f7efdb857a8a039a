"""A parser that hands out repaired calls, for programs that have no guard around it."""

from collections.abc import Iterator, Mapping
from typing import Any

from guardmw.buffer import TextBuffer
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    MeasuredEvent,
    ParserEvent,
    RepairKind,
    Slip,
    TakeBack,
)
from guardmw.parsers.fingerprint import Respellings, fingerprint
from guardmw.parsers.names import id_for_name
from guardmw.parsers.parameters import Tools
from guardmw.parsers.repair.arguments import repair_arguments


class RepairingParser:
    """Gives a call's events only once it is whole, since a repair may change any of it."""

    def __init__(
        self, parser: FormatParser, schemas: Mapping[str, Any], kinds: frozenset[RepairKind]
    ) -> None:
        self._parser = parser
        self._tools = Tools(schemas, repairs_names=RepairKind.NAMES in kinds)
        self._kinds = kinds
        self._respellings = Respellings()
        self._start = CallStart("")
        self._repairs: set[RepairKind] = set()
        self._arguments = TextBuffer()

    def feed(self, text: str, /) -> list[ParserEvent]:
        return list(self._repaired(self._parser.feed(text)))

    def close(self, cut: bool = False) -> list[ParserEvent]:
        return list(self._repaired(self._parser.close(cut)))

    def _repaired(self, events: list[MeasuredEvent]) -> Iterator[ParserEvent]:
        for event in events:
            if isinstance(event, Arguments):
                self._arguments.write(event.json_fragment)
            elif isinstance(event, TakeBack):
                self._arguments.take_back(event.size)
            elif isinstance(event, CallStart):
                self._start, self._arguments, self._repairs = event, TextBuffer(), set()
            elif isinstance(event, Slip):
                self._repairs.add(event.kind)
            elif isinstance(event, CallEnd):
                yield from self._whole_call()
            elif not isinstance(event, CallStats):
                yield event

    def _whole_call(self) -> Iterator[ParserEvent]:
        written, id = self._start.name, self._start.id
        name = self._tools.declared_name(written) or written
        if name != written:
            self._repairs.add(RepairKind.NAMES)
            id = id_for_name(id, name)
        schema = self._tools.parameters(name).root
        arguments, kinds = repair_arguments(self._arguments.read(), schema, self._kinds, name)
        self._arguments.clear()
        if not self._respellings.add(fingerprint(name, arguments), self._repairs | kinds):
            yield from (CallStart(name, id), Arguments(arguments), CallEnd())
