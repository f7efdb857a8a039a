"""Writes tools, calls and results as text, in the shapes of the chat templates of five formats.

A tokenizer takes a marker for what it is wherever it stands. So where a text only quotes a marker,
its first character is written as an escape, which JSON and Python read as that same character.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import calls_in
from guardmw.parsers.names import is_plausible
from guardmw.parsers.parameters import Tools
from guardmw.parsers.registry import find_format
from guardmw.wire.jsonio import JSON, load_text

WrittenCall = tuple[str, JSON]  # the name and the arguments

# The model may be of any family, so these are the turns, thoughts and results of all the common templates.
# Each branch takes one literal character, which lets the search pass quickly over other text.
_TURN_MARKERS = (
    r"<(?=[|｜]\w|\w{1,32}+\|>|</?SYS>>|\s*+/?\s*+(?i:tool_response)\b"
    r"|/?(?:seed:|mm:|ifm\||SPECIAL_|extra_id_)|(?:start|beginning|end)_of_(?:turn|sentence)>"
    r"|/?(?:tools|think|system|user|assistant|s|bos|eos|sop|sep)>)"
    r"|\[(?=e~\[|/?(?:INST|SYSTEM_PROMPT|THINK|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|gMASK)\])"
    r"|\](?=~!?b[\[\]])|〈(?=\|)"
)
_has_turn_marker = re.compile(_TURN_MARKERS).search
_MARKUP = re.compile(rf"{_TURN_MARKERS}|<(?=/?tool_call>|function=|function_calls>)")
_EXAMPLE = [("function_name", {"first_parameter": "a value", "second_parameter": 2})]


def as_quoted(text: str) -> str:
    """The text, with no marker that could close its wrapper, or begin a turn or a call."""
    return _MARKUP.sub(lambda first: f"\\u{ord(first[0]):04x}", text)


def as_json(value: Any) -> str:
    """With the spaces that a template's `tojson` leaves."""
    return as_quoted(json.dumps(value, ensure_ascii=False))


def _as_name(name: str) -> str:
    return name if is_plausible(name) else as_json(name).replace("<", r"\u003c").replace(">", r"\u003e")


class Prompter:
    """Writes for one request. `schemas` are those of its tools, by name."""

    name: str  # of the format
    result_tags = ("<tool_response>\n", "\n</tool_response>")
    calls_come_first = False  # they have no marker, so they count only at the start of a reply
    _rule: str

    def __init__(self, schemas: Mapping[str, Any]) -> None:
        self._tools = Tools(schemas, repairs_names=False)

    def instructions(self, functions: Iterable[JSON]) -> str:
        lines = "".join(as_json({"type": "function", "function": function}) + "\n" for function in functions)
        return (
            "# Tools\n\nYou can call these functions. Each line has one, with the schema of its arguments.\n"
            f"<tools>\n{lines}</tools>\n\n{self._rule}\n{self._write(_EXAMPLE)}\n\n"
            "Write nothing after your calls. The next message has their results, in order. "
            "When you have what you need, or need no function, answer the user in plain words."
        )

    def calls(self, calls: Sequence[WrittenCall]) -> str:
        """The calls of one turn."""
        return self._write(calls)

    def _write(self, calls: Sequence[WrittenCall]) -> str:
        raise NotImplementedError


class _Hermes(Prompter):
    name = "hermes"
    _rule = "To call a function, write its name and its arguments as a JSON object between these two tags:"

    def _write(self, calls: Sequence[WrittenCall]) -> str:
        bodies = (as_json({"name": name, "arguments": arguments}) for name, arguments in calls)
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


class _LlamaJson(Prompter):
    name = "llama3_json"
    calls_come_first = True
    _rule = "To call functions, reply with one JSON object for each call, and nothing else:"

    def _write(self, calls: Sequence[WrittenCall]) -> str:
        return "\n".join(as_json({"name": name, "parameters": arguments}) for name, arguments in calls)


class _Pythonic(Prompter):
    name = "pythonic"
    calls_come_first = True
    _rule = "To call functions, reply with a Python list of calls with literal values, and nothing else:"

    def _write(self, calls: Sequence[WrittenCall]) -> str:
        return f"[{', '.join(f'{_as_name(name)}({self._keywords(values)})' for name, values in calls)}]"

    def _keywords(self, arguments: JSON) -> str:
        pairs = (f"{key if key.isidentifier() else repr(key)}={value!r}" for key, value in arguments.items())
        return as_quoted(", ".join(pairs))


class _Tagged(Prompter):
    """Values stand raw between tags, with no escapes and no types of their own."""

    _rule = "To call a function, write this, with a string as it is and any other value as JSON:"
    _call: str
    _json_call: str
    _parameter: str
    _separator: str

    def calls(self, calls: Sequence[WrittenCall]) -> str:
        """Where raw values would forge a turn or read as another call, JSON takes the place of their tags."""
        text = self._write(calls)
        if not _has_turn_marker(text) and self._read(text) == list(calls):
            return text
        return self._separator.join(
            self._json_call.format(_as_name(name), as_json(arguments).replace("<", r"\u003c"))
            for name, arguments in calls
        )

    def _write(self, calls: Sequence[WrittenCall]) -> str:
        return self._separator.join(
            self._call.format(_as_name(name), "".join(map(self._write_parameter, values, values.values())))
            for name, values in calls
        )

    def _write_parameter(self, key: str, value: Any) -> str:
        return self._parameter.format(key, value if isinstance(value, str) else as_json(value))

    def _read(self, text: str) -> list[tuple[str, Any]]:
        parser = FormatParser(find_format(self.name), self._tools)
        return [(name, load_text(values)) for name, values in calls_in(parser.feed(text) + parser.close())]


class _QwenCoder(_Tagged):
    name = "qwen3_coder"
    _call = "<tool_call>\n<function={}>\n{}</function>\n</tool_call>"
    _json_call = "<tool_call>\n<function={}>\n{}\n</function>\n</tool_call>"
    _parameter = "<parameter={}>\n{}\n</parameter>\n"
    _separator = "\n"


class _Glm(_Tagged):
    name = "glm47"
    result_tags = ("<tool_response>", "</tool_response>")
    _call = _json_call = "<tool_call>{}{}</tool_call>"
    _parameter = "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
    _separator = ""


PROMPTERS: dict[object, type[Prompter]] = {  # by format
    find_format(prompter.name): prompter for prompter in (_Hermes, _QwenCoder, _Glm, _LlamaJson, _Pythonic)
}
