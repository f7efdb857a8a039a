"""What a child process does to check arguments against a schema. It imports nothing else of guardmw."""

import json
import math
import mmap
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jsonschema_rs import (
    FancyRegexOptions,
    ValidationError,
    ValidationErrorKind,
    Validator,
    validator_for,
)

MAX_MEMORY = 512 << 20  # during a check
MAX_KEPT_MEMORY = 96 << 20  # between checks: a short pattern can compile to megabytes
MAX_CACHED_SCHEMAS = 512
MAX_CACHED_BYTES = 2 << 20
MAX_CAUSE_LENGTH = 200

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")
_HYPHEN_AFTER_CLASS = re.compile(r"(\\[dswDSW])-")


class Refusal(Exception):
    """The message is the cause to report."""


class Validators:
    """Checks arguments, and keeps the most recently used schemas compiled."""

    def __init__(self) -> None:
        self.compiled: OrderedDict[bytes, Validator] = OrderedDict()

    def check(self, schema_json: bytes, arguments: str) -> str | None:
        try:
            self._validator(schema_json).validate(_decode(arguments))
        except ValidationError as error:
            cause = _describe_failure(error)
        except Refusal as refusal:
            cause = str(refusal)
        except Exception as error:  # its message might quote an argument
            cause = f"the schema cannot be applied to these arguments ({type(error).__name__})"
        else:
            return None
        return "".join(char if char.isprintable() else "?" for char in cause[:MAX_CAUSE_LENGTH])

    def _validator(self, schema_json: bytes) -> Validator:
        if schema_json in self.compiled:
            self.compiled.move_to_end(schema_json)
            return self.compiled[schema_json]
        validator = self.compiled[schema_json] = _compile(schema_json)
        size = sum(map(len, self.compiled))
        while len(self.compiled) > MAX_CACHED_SCHEMAS or size > MAX_CACHED_BYTES:
            size -= len(self.compiled.popitem(last=False)[0])
        return validator


def _compile(schema_json: bytes) -> Validator:
    try:
        schema = _decode(schema_json.decode("utf-8", "surrogatepass"))
    except ValueError:
        raise Refusal("the schema is not valid JSON") from None
    if not isinstance(schema, dict | bool):
        raise Refusal("the schema is not an object")
    # Without `offline`, a reference would be fetched from the network or read from a file.
    options: dict[str, Any] = {"offline": True, "validate_formats": False}
    try:
        return validator_for(schema, **options)
    except ValidationError as error:
        refusal = Refusal(_describe_invalid(error))

    # Real tool schemas are often a little loose, or have patterns written for Python.
    hook = partial(_mend, tuples=isinstance(schema, dict) and "$schema" not in schema)
    schema = json.loads(json.dumps(schema), object_hook=hook)
    for patterns in (FancyRegexOptions(), FancyRegexOptions(syntax="engine")):
        with suppress(ValidationError):
            return validator_for(schema, pattern_options=patterns, **options)
    raise refusal


def _mend(node: dict[str, Any], tuples: bool) -> dict[str, Any]:
    r"""Read `[\w-.]` as browsers do, and respell draft 7's tuples for draft 2020-12.

    Switching to draft 7 instead would silently drop the newer keywords.
    """
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _HYPHEN_AFTER_CLASS.sub(r"\1\\-", node["pattern"])
    if tuples and isinstance(node.get("items"), list) and "prefixItems" not in node:
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    return node


def _decode(text: str) -> Any:
    value = json.loads(text, parse_float=_finite)
    if not _SURROGATE.search(text):
        return value
    # The validator takes only real Unicode, so a lone surrogate stands in as U+FFFD.
    encoded = json.dumps(value, ensure_ascii=False).encode("utf-16-le", "surrogatepass")
    return json.loads(encoded.decode("utf-16-le", "replace"))


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):  # the validator would take it for null
        raise Refusal("a number is too large to check")
    return value


def _describe_failure(error: ValidationError) -> str:
    """Use words from the schema only. The error's own message and its instance path quote the arguments."""
    kind, place = error.kind, _pointer(error.schema_path)
    if isinstance(kind, ValidationErrorKind.BacktrackLimitExceeded):
        return f"the schema's pattern at {place} backtracks too much"
    if isinstance(kind, ValidationErrorKind.Required):
        return f"the arguments fail 'required' at {place}: {kind.property!r} is missing"
    keyword = "false" if isinstance(kind, ValidationErrorKind.FalseSchema) else kind.name
    return f"the arguments fail {keyword!r} at {place}"


def _describe_invalid(error: ValidationError) -> str:
    if isinstance(error.kind, ValidationErrorKind.Referencing):
        return f"the schema refers to something that is not inside it: {error.message}"
    return f"the schema is invalid at {_pointer(error.instance_path)}: {error.message}"


def _pointer(path: Iterable[str | int]) -> str:
    pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
    return f"#{pointer}" if len(pointer) <= 120 else f"#/...{pointer[-115:]}"


def _limit_memory() -> None:
    if sys.platform != "win32":
        import resource

        for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MAX_MEMORY)):
            with suppress(ValueError, OSError):  # the limit is lower already, or this system lacks it
                resource.setrlimit(kind, (limit, limit))


def _resident_memory() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # not Linux
        return 0


def answerer() -> Callable[[bytes, str], tuple[str | None, bool]]:
    _limit_memory()
    validators = Validators()

    def answer(schema_json: bytes, arguments: str) -> tuple[str | None, bool]:
        """The cause of a failure, if any, and whether this process is still small enough to keep."""
        return validators.check(schema_json, arguments), _resident_memory() <= MAX_KEPT_MEMORY

    return answer
