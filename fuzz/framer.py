"""The SSE framer, against the WHATWG rules applied to the whole input."""

import re

from fuzz.dice import Dice
from guardmw.wire.framing import EventStream


def seeds():
    for end in (b"\n", b"\r\n", b"\r"):
        lines = b"\xef\xbb\xbfevent: a\ndata: 1\ndata\n\n: ping\nid: 1\nretry: 5\n\ndata:2\n:\n\n\ndata: 3\n"
        yield b"\0\0" + lines.replace(b"\n", end)


def dispatched(stream):
    events, name, data = [], None, []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        field, _, value = line.partition(b":")
        if not line:
            events += [(name, b"\n".join(data))] if data else []
            name, data = None, []
        elif field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    return events


def check(data):
    dice = Dice(data)
    chunks, stream = dice.chunker(), dice.rest()
    for pieces in ([stream], chunks(stream)):
        framing = EventStream()
        frames = [frame for piece in pieces for frame in framing.feed(piece)]
        pending, tail = framing.pending_bytes, framing.take_pending()
        assert pending == len(tail) and b"".join(frame.raw for frame in frames) + tail == stream
        if tail.endswith(b"\r\n\r"):  # it was waiting for the LF
            frames.append(framing.parse(tail))
        events = [(frame.name, frame.data) for frame in frames if frame.data is not None]
        is_json_lines = (
            not (framing.saw_event or framing.is_between_lines) and b"data:" in stream and b'{"' in stream
        )
        assert events == dispatched(stream) or is_json_lines
