"""REPAIR=types and REPAIR=names within a call's arguments, which are valid JSON by now.

A value changes only if its schema refuses it as it is, and does not refuse the result. So nothing changes in
a valid call, apart from a key that a server's parser has left a tag in.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring
from typing import Any, NoReturn

import msgspec

from guardmw.parsers.bodies.transcoder import SloppyTranscoder
from guardmw.parsers.cursor import Mismatch
from guardmw.parsers.events import CallStats, RepairKind
from guardmw.parsers.names import DeclaredNames
from guardmw.parsers.parameters import Budget, Parameters
from guardmw.parsers.repair.validity import VALID, Float, OutOfSteps, Validator

# These need a call's whole arguments and its schema. The parsers do the others as they read.
OF_ARGUMENTS = frozenset({RepairKind.NAMES, RepairKind.TYPES})

_QUICK_STEPS = 500  # under a millisecond. Most calls take under twenty
_STEPS_PER_CALL = 4000
_STEPS_PER_CHARACTER = 8  # room to judge each value again at every level above it

_SURROGATE = re.compile("[\ud800-\udfff]")
_VALUE_START = re.compile(r"\s*+(?:[-0-9\[{(]|true|false|null|True|False|None)")
_PYTHON_STARTS = ("[", "{", "(", "True", "False", "None")
# A string that may stand for no item, for several, or for the beginning of a list.
_NOT_ONE_ITEM = re.compile(r"\A\s*+(?:[\[{(]|(?i:null|none)?\s*+\Z)|[,，、\n\r]")
# Any other key may mean something, as `exclude` does in `{"exclude": {"path": "/srv"}}`.
_is_neutral = re.compile(
    r"(?:(?:tool|function|call|request|raw|json|kw)[ _-]?)*"
    r"(?:arg(?:ument)?|param(?:eter)?|input|propertie|prop|field|option|value|payload|data|body|object|)s?",
    re.IGNORECASE,
).fullmatch
# In a flag or a unit, such as `-D` or `MW`, the case is the meaning.
_is_a_word = re.compile(r"(?!-)(?:[\W\d_]*+[^\W\d_]){3}").match


def _refuse(word: str) -> NoReturn:
    raise ValueError(word)


class _EarlierKey(str):
    """A key that comes again in its object. Clients take the last, and so does the schema."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    if None in members.values():
        raise ValueError("leaving out a null could uncover an earlier value")
    last = {key: at for at, (key, _) in enumerate(pairs)}
    return {key if last[key] == at else _EarlierKey(key): value for at, (key, value) in enumerate(pairs)}


_decode = json.JSONDecoder(parse_float=Float, parse_constant=_refuse, object_pairs_hook=_members).decode


def may_need_repair(arguments: str, schema: Any) -> bool:
    """A quick look, which is all that a healthy call costs."""
    try:
        members = msgspec.json.decode(arguments)
        return Validator(schema, _QUICK_STEPS).refuses(members, schema) or _has_tag("".join(members))
    except (ValueError, msgspec.DecodeError, OutOfSteps, RecursionError):
        return True


def _has_tag(key: str) -> bool:
    return "<" in key


def repair_arguments(
    arguments: str, schema: Any, kinds: frozenset[RepairKind], tool: str = ""
) -> tuple[str, frozenset[RepairKind]]:
    """The arguments, and the kinds of repair that they needed. If none, they are the same text."""
    if kinds.isdisjoint(OF_ARGUMENTS):
        return arguments, frozenset()
    repairer = _Repairer(schema, kinds, _STEPS_PER_CALL + _STEPS_PER_CHARACTER * len(arguments))
    try:
        members = repairer.repair_call(_decode(arguments), tool)
        return (_encode(members) if repairer.made else arguments), repairer.made
    except (ValueError, OutOfSteps, RecursionError):
        return arguments, frozenset()


def can_be_valid(arguments: str, schema: Any, kinds: frozenset[RepairKind]) -> bool:
    """Whether the schema finds no fault, in a fixed number of steps, that these repairs cannot put right."""
    try:
        members = _decode(arguments)
        if kinds & OF_ARGUMENTS:
            members = _Repairer(schema, kinds, _STEPS_PER_CALL).repair_call(members, "")
        return not Validator(schema, _STEPS_PER_CALL).refuses(members, schema)
    except OutOfSteps:
        return True
    except (ValueError, RecursionError):
        return False


class _Repairer:
    """Follows a schema's refusal down to the values that cause it. It changes no value in place."""

    def __init__(self, root: Any, kinds: frozenset[RepairKind], steps: int) -> None:
        self._validator = Validator(root, steps)
        self._kinds = kinds
        self._budget = Budget()
        self._declarations: dict[int, Parameters] = {}
        # In a call that cannot be made valid, nothing is reshaped or left out.
        self._only_respells = False
        self.made = frozenset[RepairKind]()

    def repair_call(self, members: dict[str, Any], tool: str) -> Any:
        root = self._validator.root
        members = self._with_declared_keys(members, filter(_has_tag, members), root)
        if not self._validator.refuses(members, root):
            return members
        repaired = self._first_accepted(members, self._readings_of_call(members, root, tool), root)
        self._only_respells = repaired is members
        return self._repair_inside(members, root) if self._only_respells else repaired

    def _repair(self, value: Any, schema: Any) -> Any:
        if not self._validator.refuses(value, schema):
            return value
        if self._only_respells and type(value) in (dict, list):
            return self._repair_inside(value, schema)
        return self._first_accepted(value, self._readings(value, schema), schema)

    def _first_accepted(self, value: Any, readings: Iterator[Any], schema: Any) -> Any:
        """Each reading adds to `made` what it took, which is undone if the schema refuses the reading."""
        before = self.made
        for reading in readings:
            if not self._validator.refuses(reading, schema):
                return reading
            self.made = before
        return value

    def _by(self, kind: RepairKind, reading: Any) -> Any:
        self.made |= {kind}
        return reading

    def _declared(self, schema: Any) -> Parameters:
        if id(schema) not in self._declarations:
            self._declarations[id(schema)] = Parameters(self._validator.root, self._budget, [schema])
        return self._declarations[id(schema)]

    def _readings_of_call(self, members: dict[str, Any], root: Any, tool: str) -> Iterator[Any]:
        yield self._repair_inside(members, root)
        if len(members) != 1 or RepairKind.NAMES not in self._kinds:
            return
        [(wrapper, inner)], declared = members.items(), self._declared(root)
        if not (_is_neutral(wrapper[:64]) or DeclaredNames([tool]).meant_by(wrapper) or wrapper == tool):
            return
        if type(inner) is str:
            inner = self._spelt_by(inner)
        if type(inner) is dict and not declared.may_declare(wrapper):
            inner = self._repair_inside(inner, root) if self._validator.refuses(inner, root) else inner
            # Without this, a tool whose members are all optional would run with its defaults.
            if not declared.keys or any(key in declared.keys for key in inner):
                yield self._by(RepairKind.NAMES, inner)

    def _readings(self, value: Any, schema: Any) -> Iterator[Any]:
        """The nearest to what was written comes first."""
        if type(value) in (dict, list):
            yield self._repair_inside(value, schema)
        if RepairKind.TYPES not in self._kinds:
            return
        declared = self._declared(schema)
        kinds = declared.own_types.kinds if declared.own_types else frozenset()
        if type(value) is str:
            if (spelt := self._spelt_by(value)) is not value:
                if type(spelt) in (dict, list) and self._validator.refuses(spelt, schema):
                    spelt = self._repair_inside(spelt, schema)
                yield self._by(RepairKind.TYPES, spelt)
        elif type(value) in (int, Float) and kinds <= {"string", "null"}:
            yield self._by(RepairKind.TYPES, _encode(value))
        if self._only_respells:
            return
        is_word = type(value) is str and _is_a_word(value)
        if is_word and (listed := declared.listed_in_any_case.get(value.casefold())):
            yield self._by(RepairKind.TYPES, listed)
        if _is_one_item(value) and self._validator.verdict([value], schema) == VALID and "array" in kinds:
            yield self._by(RepairKind.TYPES, [value])

    def _spelt_by(self, written: str) -> Any:
        """The value that a string spells, or else the string."""
        try:
            value = _decode(self._as_json(written)) if _VALUE_START.match(written) else written
        except (ValueError, Mismatch):
            return written
        return written if type(value) is str or (type(value) is Float and math.isinf(value)) else value

    def _as_json(self, written: str) -> str:
        """With `syntax` too, a string may spell its value as Python does."""
        if RepairKind.SYNTAX not in self._kinds or not written.startswith(_PYTHON_STARTS):
            return written
        transcoder = SloppyTranscoder(CallStats())
        # A bare word has ended only once a symbol follows it.
        stop = transcoder.scan(written + ",")
        transcoder.refuse_ambiguous_escapes(lambda: written)
        return transcoder.take() if transcoder.done and stop == len(written) else written

    def _repair_inside(self, container: Any, schema: Any) -> Any:
        if type(container) is dict:
            container = self._with_declared_keys(container, container, schema)
        return self._fitted(container, schema)

    def _with_declared_keys(
        self, members: dict[str, Any], keys: Iterable[str], schema: Any
    ) -> dict[str, Any]:
        if RepairKind.NAMES not in self._kinds:
            return members
        self._validator.spend(len(members))
        declared = self._declared(schema)
        meant = {key: name for key in keys if (name := declared.declared_names.meant_by(key))}
        uses = Counter(meant.get(key, key) for key in members)
        renamed = {key: name for key, name in meant.items() if uses[name] == 1}
        if not renamed or declared.invites_other_keys:
            return members
        self.made |= {RepairKind.NAMES}
        return {renamed.get(key, key): value for key, value in members.items()}

    def _fitted(self, container: Any, schema: Any) -> Any:
        """An object or array, with what is in it repaired for each part of a schema in turn."""
        validator = self._validator
        validator.spend(1)
        if type(schema) is not dict:
            return container
        validator.spend(len(container))
        if type(container) is dict:
            container = {
                key: self._repair(value, validator.member_schema(key, schema))
                for key, value in container.items()
                if value is not None or not self._drops_null(key, schema)
            }
        else:
            container = [
                self._repair(item, validator.item_schema(at, schema)) for at, item in enumerate(container)
            ]
        for part in (validator.target(schema.get("$ref")), *_listed(schema.get("allOf"))):
            container = self._fitted(container, part)
        for keyword in ("anyOf", "oneOf"):
            container = self._fitted_to_one(container, _listed(schema.get(keyword)))
        return self._fitted(container, validator.consequence(container, schema))

    def _drops_null(self, key: str, schema: dict[str, Any]) -> bool:
        """If the member is required, the schema will refuse the result."""
        is_dropped = (
            RepairKind.TYPES in self._kinds
            and not self._only_respells
            and key in self._declared(schema).keys
            and self._validator.refuses(None, self._validator.member_schema(key, schema))
        )
        if is_dropped:
            self.made |= {RepairKind.TYPES}
        return is_dropped

    def _fitted_to_one(self, container: Any, branches: list[Any]) -> Any:
        """Unchanged if a branch accepts it, or if two would repair it in different ways."""
        if not all(self._validator.refuses(container, branch) for branch in branches):
            return container
        before, results = self.made, {}
        for branch in branches:
            fitted = self._fitted(container, branch)
            if not self._validator.refuses(fitted, branch):
                text = _encode(fitted)
                self._validator.spend(len(text) // _STEPS_PER_CHARACTER)
                results[text] = fitted, self.made
            self.made = before
        if len(results) == 1:
            [(container, self.made)] = results.values()
        return container


def _listed(parts: Any) -> list[Any]:
    return parts if type(parts) is list else []


def _is_one_item(value: Any) -> bool:
    if type(value) is str:
        return not _NOT_ONE_ITEM.search(value)
    return value is not None and value != {} and type(value) is not list


def _encode(value: Any) -> str:
    if type(value) is dict:
        return "{" + ",".join(f"{_encode(key)}:{_encode(member)}" for key, member in value.items()) + "}"
    if type(value) is list:
        return "[" + ",".join(map(_encode, value)) + "]"
    if type(value) is Float:
        return value.text
    is_unicode = isinstance(value, str) and not _SURROGATE.search(value)
    return encode_basestring(value) if is_unicode else json.dumps(value)
