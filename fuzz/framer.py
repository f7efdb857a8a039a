"""The SSE framer, against the WHATWG rules applied to the whole input."""

import re

from fuzz.dice import Dice
from guardmw.sse import EventTooLarge, Framer


def seeds():
    for end in (b"\n", b"\r\n", b"\r"):
        lines = b"\xef\xbb\xbfevent: a\ndata: 1\ndata\n\n: ping\nid: 1\nretry: 5\n\ndata:2\n:\n\n\ndata: 3\n"
        yield b"\0\0\0" + lines.replace(b"\n", end)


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
    chunks, limit, stream = dice.chunker(), dice.pick(4096, 16), dice.rest()
    for pieces in ([stream], chunks(stream)):
        framer, frames = Framer(limit), []
        try:
            for piece in pieces:
                frames += framer.feed(piece)
                assert framer.pending <= limit
        except EventTooLarge as error:
            assert limit < error.size <= len(stream)
            continue
        tail = framer.close()
        assert b"".join(frame.raw for frame in frames) + tail == stream
        assert all(len(frame.raw) <= limit for frame in frames)
        if tail.endswith(b"\r\n\r"):  # the framer was waiting for its LF
            frames.append(framer.parse(tail))
        assert [(frame.event, frame.data) for frame in frames if frame.data is not None] == dispatched(stream)
