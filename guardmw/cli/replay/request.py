"""The request behind a saved reply, which says what the tools are."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import isfile
from pathlib import Path
from typing import Any

from guardmw.cli.replay.result import TIMERS
from guardmw.cli.replay.saved import STDIN, Unreadable, open_saved
from guardmw.dialects import DIALECTS, find_dialect, read_any_tools
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.request import Request
from guardmw.violations import Reason, Violation
from guardmw.wire.jsonio import JSON, as_object, as_text, dumps

_PROMPTS = ("messages", "input", "prompt", "previous_response_id", "previous_interaction_id", "conversation")
_NOT_IN_THE_BYTES = (*TIMERS, Reason.HELD_BYTES, Reason.SHUTDOWN)
_REPLIES = ("choices", "output", "content", "candidates", "steps", "done")


class NotARequest(Unreadable):
    """The file is JSON, but of something else."""


@dataclass
class SavedRequest:
    """A request's body, or a list of tools made into one."""

    file: str
    data: bytes  # a JSON object
    model: str | None = None
    capture: JSON = field(default_factory=dict)  # what the guard knew, if it saved this

    @property
    def captured_dialect(self) -> str | None:
        name = as_text(self.capture.get("dialect"))
        with suppress(ValueError):
            return name if find_dialect(name) else None
        return None

    @property
    def captured_interruption(self) -> Violation | None:
        """A trip that came from outside the reply's bytes, so that they cannot show it."""
        if (reason := self.capture.get("reason")) not in _NOT_IN_THE_BYTES:
            return None
        limit, seen = (
            n if isinstance(n, int | float) else None for n in map(self.capture.get, ("limit", "seen"))
        )
        return Violation(Reason(reason), limit, seen, detail="as the capture records")

    def read(self, dialect: Dialect) -> tuple[Request, Dialect | None]:
        """The request, and the dialect that it is a whole body of. That need not be the reply's."""
        # A dialect that has no whole replies takes any object for its request.
        body = RequestBody(self.data)
        for candidate in (dialect, *(other for other in DIALECTS.values() if other.document_member)):
            if candidate.reads_request and (request := candidate.read_request(body, math.inf)):
                return request, candidate
        tools = read_any_tools(body.option("tools"))
        return Request(model=body.text("model"), tools=tools, expects_calls=bool(tools)), None


def is_request(value: dict[str, Any]) -> bool:
    body = as_object(value.get("request")) or value
    # `input` alone may be the arguments of a call that a model wrote as bare JSON.
    has_prompt = "model" in body and any(key in body for key in _PROMPTS)
    return has_prompt or "messages" in body or "contents" in body


def read_request(name: str) -> SavedRequest:
    """Read a request's body, an object that has one under `request`, or a list of tools."""
    with open_saved(name) as text:
        source = "".join(text.blocks)
    try:
        value = json.loads(source)
        if isinstance(value, list):
            value = {"tools": value}
        value = as_object(as_object(value).get("request")) or as_object(value)
        capture = as_object(value.pop("guardmw", None))
        saved = SavedRequest(
            name, dumps(value), as_text(capture.get("model") or value.get("model")) or None, capture
        )
        request, dialect = saved.read(DIALECTS["chat"])
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not JSON: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise Unreadable("its JSON is nested too deeply, or has a number too long to read") from None
    says_something = dialect or capture or request.tools or request.model or value.get("tools") == []
    if not says_something or any(key in value for key in _REPLIES):
        raise NotARequest("expected a request's body, or a list of tools that have names")
    return saved


def sibling(name: str) -> Path | None:
    path = Path(name)
    has_one = name != STDIN and path.name not in ("", "..") and path.suffix.lower() != ".json"
    return path.with_suffix(".json") if has_one else None


def request_beside(name: str) -> SavedRequest | None:
    path = sibling(name)
    try:
        return read_request(str(path)) if path and isfile(path) else None
    except NotARequest:  # such as the same reply, not streamed
        return None
    except Unreadable as error:
        raise Unreadable(f"its request, {path}: {error}") from None
