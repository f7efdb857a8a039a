"""The events in a body. Like `reading`, this shares no code with the guard, so neither hides a fault."""

import json
import re

_FIELD = re.compile(rb"(?:^|[\r\n]|^\xef\xbb\xbf)(?:data|event):")
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL)


def is_stream(body):
    return bool(_FIELD.search(body))


def events(body):
    """The body in the pieces that a server writes: each SSE event, or all of it if it is not a stream."""
    return _EVENT.findall(body) if is_stream(body) else [body]


def data(event):
    lines = event.removeprefix(b"\xef\xbb\xbf").splitlines()
    return b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))


def json_object(text):
    """What `text` holds, or None if that is not a JSON object."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def objects(body):
    texts = map(data, events(body)) if is_stream(body) else [body]
    return list(filter(None, map(json_object, texts)))
