"""Notices a model's reply to a request that is not guarded."""

from starlette.types import Message, Send

from guardmw.runtime.engine import Engine
from guardmw.runtime.unguarded import Sniffer
from guardmw.violations import Unguarded, UnguardedCause


def notice_websocket(engine: Engine, path: str) -> None:
    """Of the dialects, only Responses has a WebSocket form. A chat app's `/messages` is no model's."""
    dialect = engine.dialect_for("POST", path)
    if dialect and dialect.name == "responses":
        hint = "Responses over a WebSocket cannot be guarded; have the client use HTTP"
        engine.unguarded.report(path, Unguarded(UnguardedCause.UNKNOWN_REQUEST, hint=hint))


def watching(sniffer: Sniffer, send: Send) -> Send:
    """A `send` that changes nothing."""

    async def sniff_and_send(message: Message) -> None:
        if message["type"] == "http.response.start":
            sniffer.begin(message["status"], message.get("headers", ()))
        elif sniffer.is_looking and (body := message.get("body")):
            sniffer.feed(body)
        await send(message)

    return sniff_and_send
