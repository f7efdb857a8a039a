"""The wire dialects. Only this package knows the names of fields."""

import math
from typing import Any

from guardmw.dialects.ag_ui import AgUi
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.dialects.chat import Chat
from guardmw.dialects.completions import Completions
from guardmw.dialects.gemini import Gemini
from guardmw.dialects.gemini.tools import read_tools as read_gemini_tools
from guardmw.dialects.interactions import Interactions
from guardmw.dialects.messages import Messages
from guardmw.dialects.ollama import Ollama, OllamaGenerate
from guardmw.dialects.responses import Responses
from guardmw.dialects.text import PlainText
from guardmw.dialects.tools import ToolReader
from guardmw.dialects.vercel import Vercel
from guardmw.request import Request, Tool
from guardmw.wire.jsonio import dumps

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        Chat(),
        Completions(),
        Responses(),
        Messages(),
        Gemini(),
        Interactions(),
        Ollama(),
        OllamaGenerate(),
        Vercel(),
        AgUi(),
        PlainText(),
    )
}


def find_dialect(name: str) -> Dialect | None:
    """By its name in ROUTES, where `text:PATH` says where the token is in each event. Raises ValueError."""
    kind, colon, path = name.partition(":")
    return PlainText(path) if colon and kind == "text" else DIALECTS.get(name)


def read_any_tools(tools: Any) -> dict[str, Tool]:
    """A list of tools whose dialect is not known. Only Gemini declares them in a way of its own."""
    body, request = RequestBody(dumps({"tools": tools})), Request()
    ToolReader(request).read_list(body, "tools")
    read_gemini_tools(body, request, math.inf)
    return request.tools
