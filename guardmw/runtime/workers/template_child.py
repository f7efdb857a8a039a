"""What a child process does to render an untrusted chat template. It imports nothing else of guardmw."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment

MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 1 << 20  # of one rendering

# These only mark which tokens to train on. A comment trims whitespace as they do.
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")

Rendering = tuple[str | None, str]  # the text, or None and why


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _compile(source: str) -> Template:
    """As Transformers sets it up."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters |= {"tojson": _to_json, "fromjson": json.loads, "from_json": json.loads}
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime(2025, 1, 1).strftime(pattern),
    }
    return environment.from_string(_GENERATION_TAG.sub(r"{#\1 \2#}", source))


def _cause(error: BaseException) -> str:
    line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
    return "it needs too much memory" if isinstance(error, MemoryError) else f"{error}{line}"[:200]


def _render(template: Template, variables: dict[str, Any]) -> Rendering:
    try:
        text = template.render(deepcopy(variables))
    except Exception as error:
        return None, _cause(error)
    return (text, "") if len(text) <= MAX_CHARACTERS else (None, "it writes too much")


def answerer() -> Callable[[str, list[dict[str, Any]]], list[Rendering]]:
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))

    def answer(source: str, contexts: list[dict[str, Any]]) -> list[Rendering]:
        try:
            template = _compile(source)
        except Exception as error:
            return [(None, _cause(error))] * len(contexts)
        return [_render(template, variables) for variables in contexts]

    return answer
