"""Makes a row of a checkpoint's `response_template`. Its regular expressions are never run."""

import re
from typing import Any

from guardmw.parsers.bodies.json import JsonEnvelope
from guardmw.parsers.rows import Form, Format

# A pattern that is only an escaped string, perhaps with whitespace allowed around it.
_LITERAL_PATTERN = re.compile(r"(?:\\s\*)?((?:[^\\.^$*+?{}\[\]|()]|\\[^\w]|\\n)+?)(?:\\s\*)?")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{(?:content\.)?(\w+)\}")
_MAX_PATTERN_CHARACTERS = 256
_BRACKET = re.compile(r"[<>\[\]{}|]")  # a marker without one is a plain word, which prose may hold


def format_from_template(name: str, template: Any) -> Format:
    """Raises ValueError, which says what has no counterpart in a row."""
    if not isinstance(template, dict) or not isinstance(fields := template.get("fields"), dict):
        raise ValueError("it is not an object with fields")
    if template.get("version", 1) != 1:
        raise ValueError("only version 1 is known")
    for key, field in fields.items():
        is_known = key in ("thinking", "reasoning_content", "content", "tool_calls")
        if not (is_known and isinstance(field, dict)):
            raise ValueError(f"the field {key!r} is not thinking, content or tool_calls")
        if key != "tool_calls" and (field.get("content", "text") != "text" or field.get("transform")):
            raise ValueError(f"{key} is not plain text")
    markers = {
        key: (_markers(key, field, "open"), _markers(key, field, "close")) for key, field in fields.items()
    }
    openers, closers = markers.get("tool_calls", ((), ()))
    if not openers:
        raise ValueError("it has no tool_calls with an opener")
    think_openers, think_closers = markers.get("thinking") or markers.get("reasoning_content") or ((), ())
    if not (think_openers and think_closers) and ("thinking" in fields or "reasoning_content" in fields):
        raise ValueError("thinking needs both an opener and a closer")
    if not {*think_openers, *think_closers}.isdisjoint(openers):
        raise ValueError("a marker of thinking also opens tool_calls")
    answer_openers, answer_closers = markers.get("content", ((), ()))
    is_common = not all(map(_BRACKET.search, openers))
    return Format(
        name,
        Form(_envelope(fields["tool_calls"]), openers, closers, needs_declared=is_common),
        reasoning=[(opener, closer) for opener in think_openers for closer in think_closers],
        framing=answer_openers + answer_closers,
    )


def _markers(name: str, field: dict[str, Any], side: str) -> tuple[str, ...]:
    markers = field.get(side, [])
    if (pattern := field.get(f"{side}_pattern")) is not None:
        is_short = isinstance(pattern, str) and len(pattern) <= _MAX_PATTERN_CHARACTERS
        if not (literal := is_short and _LITERAL_PATTERN.fullmatch(pattern)):
            raise ValueError(
                f"{name} has a regular expression as its {side}_pattern, and those are never run"
            )
        markers = _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], literal[1])
    markers = [markers] if isinstance(markers, str) else markers
    if not (isinstance(markers, list) and all(isinstance(marker, str) for marker in markers)):
        raise ValueError(f"the {side} of {name} is not a string or a list of strings")
    return tuple(_trimmed(name, marker) for marker in markers if marker.strip())


def _trimmed(name: str, marker: str) -> str:
    """A row's markers cannot begin with whitespace. A plain word keeps the whitespace at its end."""
    if _BRACKET.search(marker):
        return marker.strip()
    if marker[0].isspace() and name != "tool_calls":  # where a declared name tells a call from prose
        raise ValueError(f"the marker {marker!r} of {name} is a plain word that begins with whitespace")
    return marker.lstrip()


def _envelope(field: dict[str, Any]) -> JsonEnvelope:
    options = field.get("content_args") or {}
    if field.get("content") != "json" or not isinstance(options, dict) or any(options.values()):
        raise ValueError("tool_calls is not plain JSON")
    transform = field.get("transform")
    function = transform.get("function", transform) if isinstance(transform, dict) else transform
    if function in (None, "{content}"):
        return JsonEnvelope()
    parts = [function.get(key) for key in ("name", "arguments")] if isinstance(function, dict) else [None]
    keys = [found[1] for part in parts if (found := _PLACEHOLDER.fullmatch(str(part)))]
    if len(set(keys)) != 2 or "content" in keys:
        raise ValueError("the transform of tool_calls does not take the name and the arguments from the JSON")
    return JsonEnvelope(name_key=keys[0], arguments_key=keys[1])
