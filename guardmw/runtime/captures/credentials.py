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
    *(b'apikey"', b'api-key"', b'password"', b'credentials"'),
    *(b'secret"', b'secrets"', b'_token"', b'-token"', b'_key"', b'"key"', b'connection_string"'),
)
_SERVERS = (b'mcp_servers"', b'mcpservers"')
_OF_A_SERVER = {b'"url"', b'"env"', b'"args"', b'"command"'}  # these may have a key anywhere in them
_URL_USER = re.compile(rb':\\?/\\?/([^\s"/?#]+)@')  # with the password, or a token in the place of both
# How the names of the members with a URL end. One in the model's own text stays as it is.
_ADDRESSES = (b'url"', b'uri"', b'base"', b'endpoint"', b'host"', b'proxy"', b'dsn"')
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
    if not any(map(event.lower().__contains__, _SECRETS + _SERVERS)) and not _URL_USER.search(event):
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
        elif token[1] and around[-1] is not _Part.KEPT and name.endswith(_ADDRESSES):
            if user := _URL_USER.search(event, *token.span(2)):
                blanked[user.start(1) : user.end(1)] = b"*" * len(user[1])
        elif not token[1] and len(around) > 1:
            around.pop()
        name = b""
    return bytes(blanked)


def _part(around: _Part, name: bytes, is_object: bool) -> _Part:
    if around in (_Part.SECRET, _Part.KEPT):
        return around
    if name.endswith(_SECRETS) or (around is _Part.SERVERS and name in _OF_A_SERVER):
        return _Part.SECRET
    if is_object and name in _KEPT:
        return _Part.KEPT
    return _Part.SERVERS if name.endswith(_SERVERS) else around
