"""Finds the `guardmw.reply` records in a log, whatever has prefixed or wrapped them."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec

from guardmw.checkpoints import decode_text
from guardmw.cli.terminal import CommandError
from guardmw.core.calls.tally import Outcome

STDIN = "-"

_EVENT = "guardmw.reply"
_BLOCK = 256 * 1024
_MAX_LINE = 1024 * 1024  # characters that are kept of a line's end; the largest record is far shorter
# Where formatters, docker, journald and log services put a line or its fields. A record's other members
# are never searched, since a client could write a record of its own into a model's name.
_WRAPPERS = (
    *("log", "message", "msg", "MESSAGE", "@message", "event", "line", "body", "text"),
    *("textPayload", "jsonPayload", "_source", "record", "extra", "fields", "attributes"),
)
_find_start = re.compile(r'\{"|\{ |guardmw\.\w+(?= \w+=)').search
_match_key = re.compile(r" (\w+)=").match
_decode_value = json.JSONDecoder().raw_decode

Count = Annotated[int, msgspec.Meta(ge=0, le=2**32)]


class Row(msgspec.Struct, gc=False):
    outcome: Outcome
    calls: Count
    tool: str | None = None
    cause: str | None = None
    fix: str | None = None


class Record(msgspec.Struct, gc=False):
    """The fields that a report needs."""

    request_id: str
    outcome: Outcome
    attempts: Annotated[int, msgspec.Meta(ge=1, le=2**32)]
    from_text: Count
    trips: Count
    tally: list[Row]
    model: str | None = None
    enforced: bool = True


# Not strict, since log services give every number back as a float or as text.
_decode_record = msgspec.json.Decoder(Record, strict=False).decode
_convert: Callable[[object], Record] = partial(msgspec.convert, type=Record, strict=False)


class Log:
    """One file, or standard input."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.position = 0  # in bytes
        self._records = 0
        self._unreadable = 0
        self._is_damaged = False

    def read(self) -> Iterator[list[Record]]:
        """The records of one block at a time."""
        rest = ""
        for text in chain(decode_text(self._blocks(), errors="replace"), ["\n"]):
            *lines, rest = (rest[-_MAX_LINE:] + text.replace("\r", "\n")).split("\n")
            found = [_record_in(line) for line in lines if _EVENT in line]
            records = [record for record in found if record]
            self._records += len(records)
            self._unreadable += len(found) - len(records)
            yield records

    def _blocks(self) -> Iterator[bytes]:
        try:
            with nullcontext(sys.stdin.buffer) if self.name == STDIN else open(self.name, "rb") as file:
                is_gzipped = file.peek(2).startswith(b"\x1f\x8b")  # type: ignore[union-attr]
                read = gzip.GzipFile(fileobj=file).read1 if is_gzipped else file.read
                for block in iter(partial(read, _BLOCK), b""):
                    self.position = file.tell() if file.seekable() else 0
                    # logrotate's copytruncate leaves zeros, which would pass for UTF-32.
                    yield (block.lstrip(b"\0") or b"\n") if block.startswith(bytes(4)) else block
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._is_damaged = True
        except OSError as error:
            raise CommandError(f"cannot read {self.name}: {error.strerror}") from None

    def problems(self, is_alone: bool) -> Iterator[str]:
        """`is_alone`: no log has a record, which the command says itself."""
        if self._is_damaged:
            yield "the gzip data is cut or damaged, so only its start is counted"
        if self._unreadable:
            yield f"lines skipped that name {_EVENT} but are not one whole record: {self._unreadable:,}"
            if not self._records:
                yield "each record must be one line, of JSON or from `logging`. For an array, use jq -c '.[]'"
        elif not (self._records or is_alone):
            yield f"it has no {_EVENT} record"


def size_of(logs: list[Log]) -> int | None:
    """In bytes, if all are files."""
    paths = [Path(log.name) for log in logs]
    with suppress(OSError):
        if all(path.is_file() for path in paths):
            return sum(path.stat().st_size for path in paths)
    return None


def _record_in(line: str) -> Record | None:
    """A record is a JSON object, or the `key=value` pairs that we give to `logging`."""
    if not (start := _find_start(line)):
        return None
    try:
        if start[0] == _EVENT:
            return _convert(_pairs(line, start.end()))
        if start[0].startswith("{"):
            text = line[start.start() : line.rfind("}") + 1]
            with suppress(msgspec.DecodeError):
                return _decode_record(text)
            return _unwrap(json.loads(text))
    except (ValueError, RecursionError, msgspec.ValidationError):
        pass
    return None


def _pairs(line: str, at: int) -> dict[str, Any]:
    fields = {}
    while key := _match_key(line, at):
        fields[key[1]], at = _decode_value(line, key.end())
    return fields


def _unwrap(value: object) -> Record | None:
    if isinstance(value, str):
        return _record_in(value) if _EVENT in value else None
    if not isinstance(value, dict):
        return None
    if "tally" in value:
        return _convert(value)
    return next(filter(None, (_unwrap(value[key]) for key in _WRAPPERS if key in value)), None)
