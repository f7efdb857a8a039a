"""How each API spells a reply, as events and as one JSON body."""

from collections.abc import Collection

from guardmw.testing._writers.base import Writer
from guardmw.testing._writers.choices import ChatWriter, CompletionsWriter
from guardmw.testing._writers.front_ends import AgUiWriter, VercelWriter
from guardmw.testing._writers.interactions import InteractionsWriter
from guardmw.testing._writers.messages import MessagesWriter
from guardmw.testing._writers.responses import ResponsesWriter
from guardmw.testing._writers.whole_calls import GeminiWriter, OllamaWriter

WRITERS: dict[str, type[Writer]] = {
    "/chat/completions": ChatWriter,
    "/completions": CompletionsWriter,
    "/responses": ResponsesWriter,
    "/messages": MessagesWriter,
    ":streamGenerateContent": GeminiWriter,
    ":generateContent": GeminiWriter,
    "/interactions": InteractionsWriter,
    "/api/chat": OllamaWriter,
    "/vercel": VercelWriter,
    "/ag-ui": AgUiWriter,
}


def writer_for(path: str, request: Collection[str] = ()) -> type[Writer] | None:
    """The protocols of front ends have no path of their own, so their requests' members tell them too."""
    if "threadId" in request or "trigger" in request:
        return AgUiWriter if "threadId" in request else VercelWriter
    return next((writer for suffix, writer in WRITERS.items() if path.endswith(suffix)), None)
