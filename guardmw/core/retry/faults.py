"""Finds what is worth asking again about, though it breaks no limit and no rule of the operator's.

Each check yields a `Fault`, at which the attempt's steps stop. If the model is not asked again they go on,
and the reply is what it would have been without RETRIES.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from guardmw.core.calls.held import HeldCall
from guardmw.core.calls.repairs import leave_the_loop_if_large
from guardmw.core.calls.stand_ins import is_stand_in
from guardmw.core.context import ReplyContext
from guardmw.core.steps import PARSER_SLICE, PAUSE, Obstacles
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import CallEnd, IncompleteCall
from guardmw.parsers.repair.validity import OutOfSteps, Validator
from guardmw.parsers.rows import Format
from guardmw.violations import (
    EMPTY_REPLY,
    MISSING_CALL,
    MISSING_MEMBER,
    NAME_CHARACTERS,
    ONLY_REASONING,
    OTHER_TOOL,
    UNDECLARED_TOOL,
    UNPARSED_CALL,
    Fault,
)
from guardmw.wire.decoding import decode_schema
from guardmw.wire.jsonio import as_object, loads

_SCHEMA_STEPS = 2048  # for one call, which is about a millisecond
_MAX_MEMBERS = 8  # a note names no more missing members than this
_THINK = r"[\w:|]{0,16}(?i:think)[\w:|]{0,16}>"
_find_think_opener = re.compile(rf"<{_THINK}|\[THINK]").search
_find_think_closer = re.compile(rf"</{_THINK}|\[/THINK]").search


def in_call(held: HeldCall, tool_before_hook: str) -> Obstacles:
    """For a call that has passed all other checks. A name that the hook chose is no fault of the model's."""
    call, request = held.call, held.context.request
    if not request.expects_calls or call.item is not None or is_stand_in(request, call.tool):
        return
    if call.tool == tool_before_hook and not request.declares(call.tool, call.namespace):
        yield Fault(OTHER_TOOL if call.tool in request.tools else UNDECLARED_TOOL, call.tool)
    elif b'"required"' in (schema := request.schema_of(call.tool, call.namespace)):
        yield from leave_the_loop_if_large(held, len(schema))
        if not call.free_text and (names := _missing_members(held.arguments.read(), decode_schema(schema))):
            yield Fault(MISSING_MEMBER, call.tool, f"it lacks the required {', '.join(names)}")


def _missing_members(arguments: str, schema: Any) -> list[str]:
    value, found = loads(arguments.encode(errors="replace")), dict[str, None]()
    with suppress(OutOfSteps, RecursionError):
        for path in _missing(Validator(schema, _SCHEMA_STEPS), value, schema, ""):
            found[path[:NAME_CHARACTERS]] = None
    return [*islice(found, _MAX_MEMBERS)]


def _missing(validator: Validator, value: Any, schema: Any, path: str) -> Iterator[str]:
    """Follows only what must apply, so a union counts only if its other branch is null."""
    if not (isinstance(schema, dict) and isinstance(value, dict | list)):
        return
    required, parts, union = (_as_list(schema.get(key)) for key in ("required", "allOf", "anyOf"))
    validator.spend(1 + len(required) + len(parts) + len(union))
    branches = [branch for branch in union if as_object(branch).get("type") != "null"]
    for part in (validator.target(schema.get("$ref")), *parts, *(branches if len(branches) == 1 else ())):
        yield from _missing(validator, value, part, path)
    if isinstance(value, list):
        for place, item in enumerate(value):
            validator.spend(1)
            yield from _missing(validator, item, validator.item_schema(place, schema), path)
        return
    properties = as_object(schema.get("properties"))
    for key in required:
        # Strict schemas list even a member that has a default as required, and the client fills it in.
        if isinstance(key, str) and key not in value and "default" not in as_object(properties.get(key)):
            yield path + key
    for key in sorted(properties.keys() & value.keys()):
        yield from _missing(validator, value[key], properties[key], f"{path}{key}.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def in_answer(
    context: ReplyContext, text: str | None, *, has_thought: bool, looks_like: Format | None, cut: bool
) -> Obstacles:
    """For a reply with no call.

    `text` is None if it was not kept. `looks_like` is the format of any markup that was seen in it.
    """
    request = context.request
    if text and looks_like and not request.wants_json:
        yield from _find_unparsed_call(context, text, looks_like)
    if request.requires_call and not cut:
        yield Fault(MISSING_CALL)
    elif text is None or (text.strip() and not _is_think_block(text)):
        return
    elif has_thought:
        yield Fault(ONLY_REASONING)
    # After a result a model may have nothing to add, but one that has just tried a call had more to do.
    elif not cut and (request.ends_with_user or request.has_note):
        yield Fault(EMPTY_REPLY)


def _is_think_block(text: str) -> bool:
    """Whether the text is all reasoning. The prompt may have the opening tag, and a cut loses the other."""
    if "<" not in text and "[" not in text:  # spares prose the searches
        return False
    opener, closer = _find_think_opener(text), _find_think_closer(text)
    before, after = text[: opener.start()] if opener else "", text[closer.end() :] if closer else ""
    return bool(opener or closer) and not (before + after).strip()


def _find_unparsed_call(context: ReplyContext, text: str, format: Format) -> Obstacles:
    """The format was guessed from a sample. Parsing the whole text tells a call from a quoted one."""
    parser, kinds = FormatParser(format, context.request.schemas), set[type]()
    for start in range(0, len(text), PARSER_SLICE):
        if start:
            yield PAUSE
        kinds.update(map(type, parser.feed(text[start : start + PARSER_SLICE])))
    kinds.update(map(type, parser.close()))
    if CallEnd in kinds or IncompleteCall in kinds:
        yield Fault(UNPARSED_CALL)
