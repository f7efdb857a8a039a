"""Blanks the credentials in a request, and in a reply that repeats them.

A reply may be cut anywhere and must replay to the same sizes, so its JSON is scanned and not decoded,
and each byte of a secret becomes an asterisk.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto

# How the names of members end, in lower case and with their closing quote.
_SECRETS = (
    *(b'authorization"', b'authentication"', b'authconfig"', b'auth_config"', b'headers"', b'server_url"'),
    *(b'apikey"', b'api_key"', b'api-key"', b'access_key"', b'secret_key"', b'password"', b'credentials"'),
    *(b'secret"', b'secrets"', b'authorization_token"', b'auth_token"', b'access_token"', b'session_token"'),
)
_SERVERS = (b'mcp_servers"', b'mcpservers"')  # whose URLs may have a key anywhere in them
# A replay needs these objects as they are: a schema's members, and the arguments that a model wrote.
_KEPT = {b'"properties"', b'"$defs"', b'"definitions"', b'"arguments"', b'"args"', b'"input"'}
_TOKEN = re.compile(rb'("((?:[^"\\\r\n]++|\\.?)*+)"?)(\s*+:)?|[][{}]')
_EVENT_END = re.compile(rb"(\n\r?\n|\r\r)")


class _Part(Enum):
    """What a JSON value is to the scan."""

    OTHER = auto()
    SERVERS = auto()
    SECRET = auto()
    KEPT = auto()


def blank_reply(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """`pieces` are a reply, cut anywhere. Each event is scanned alone, so a broken one hides no other."""
    begun: list[bytes] = []
    for piece in pieces:
        begun.append(piece)
        if _EVENT_END.search(piece):
            *events, rest = _EVENT_END.split(b"".join(begun))
            yield b"".join(map(blank, events))
            begun = [rest]
    yield b"".join(map(blank, _EVENT_END.split(b"".join(begun))))


def blank(event: bytes) -> bytes:
    """`event` may also be a whole document."""
    if not any(map(event.lower().__contains__, _SECRETS + _SERVERS)):
        return event
    blanked, around, name = bytearray(event), [_Part.OTHER], b""
    for token in _TOKEN.finditer(event):
        if token[3]:
            name = token[1].lower()
            continue
        if token[0] in (b"{", b"["):
            around.append(_part(around[-1], name, is_object=token[0] == b"{"))
        elif token[1] and _part(around[-1], name, is_object=False) is _Part.SECRET:
            blanked[token.start(2) : token.end(2)] = b"*" * len(token[2])
        elif not token[1] and len(around) > 1:
            around.pop()
        name = b""
    return bytes(blanked)


def _part(around: _Part, name: bytes, is_object: bool) -> _Part:
    if around in (_Part.SECRET, _Part.KEPT):
        return around
    if name.endswith(_SECRETS) or (around is _Part.SERVERS and name == b'"url"'):
        return _Part.SECRET
    if is_object and name in _KEPT:
        return _Part.KEPT
    return _Part.SERVERS if name.endswith(_SERVERS) else around
