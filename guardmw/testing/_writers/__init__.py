"""How each API spells a reply, as events and as one JSON body."""

from guardmw.testing._writers.base import Writer
from guardmw.testing._writers.choices import ChatWriter, CompletionsWriter
from guardmw.testing._writers.messages import MessagesWriter
from guardmw.testing._writers.responses import ResponsesWriter

WRITERS: dict[str, type[Writer]] = {
    "/chat/completions": ChatWriter,
    "/completions": CompletionsWriter,
    "/responses": ResponsesWriter,
    "/messages": MessagesWriter,
}


def writer_for(path: str) -> type[Writer] | None:
    return next((writer for suffix, writer in WRITERS.items() if path.endswith(suffix)), None)
