"""A request and a scripted reply in each dialect. The soak and the fuzzers use these too."""

from guardmw.testing import Drop
from guardmw.testing._script import Performance, unroll
from guardmw.testing._writers import writer_for

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "text": "/generate",
    "gemini": "/v1beta/models/m:streamGenerateContent",
    "interactions": "/v1beta/interactions",
    "ollama": "/api/chat",
    "vercel": "/vercel",
    "ag-ui": "/ag-ui",
}
ROUTES = "/generate=text,/vercel=vercel,/ag-ui=ag-ui"
WITH_STRUCTURED_CALLS = ("chat", "responses", "messages")
WITH_WHOLE_CALLS = ("gemini", "ollama")
OF_MODELS = (*WITH_STRUCTURED_CALLS, *WITH_WHOLE_CALLS, "interactions")
OF_FRONT_ENDS = ("vercel", "ag-ui")
TOOLS = ("rm", "ls")


def request_in(dialect, **members):
    messages, schema = [{"role": "user", "content": "Hi"}], {"type": "object"}
    functions = [{"name": name, "parameters": schema} for name in TOOLS]
    own = {
        "chat": {"messages": messages, "tools": [{"type": "function", "function": f} for f in functions]},
        "responses": {"input": "Hi", "tools": [{"type": "function", **f} for f in functions]},
        "messages": {"messages": messages, "tools": [{"name": n, "input_schema": schema} for n in TOOLS]},
        "gemini": {
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
            "tools": [{"functionDeclarations": functions}],
        },
        "vercel": {"messages": [], "trigger": "submit-message"},
        "ag-ui": {"threadId": "t", "runId": "r", "messages": messages, "tools": functions},
    }
    own["ollama"], own["interactions"] = own["chat"], own["responses"] | {"store": False}
    return {"model": "m", "stream": True, **own.get(dialect, {"prompt": "Hi"}), **members}


def history_member(dialect):
    return {"responses": "input", "interactions": "input", "gemini": "contents"}.get(dialect, "messages")


def path_of(dialect, request):
    return PATHS[dialect] if request.get("stream") else PATHS[dialect].replace(":streamG", ":g")


def media_type_of(dialect):
    return "application/x-ndjson" if dialect == "ollama" else "text/event-stream"


def perform(dialect, request, steps, token_size):
    """Yield the events of a reply, or its one document, and a `Sleep` for each pause."""
    if dialect == "text":
        return _as_text(steps, token_size)
    performance = Performance(writer_for(PATHS[dialect])(request), token_size)
    return filter(None, (performance.stream if request["stream"] else performance.whole)(steps))


def _as_text(steps, token_size):
    for step in unroll(steps):
        if isinstance(step, str):
            for start in range(0, len(step), token_size):
                yield b"data: %b\n\n" % step[start : start + token_size].encode().replace(b"\n", b"\ndata: ")
        elif isinstance(step, Drop):
            return
        else:  # a pause or a crash, which needs no writer
            yield from Performance(None, token_size).perform(step)
    yield b"data: [DONE]\n\n"
