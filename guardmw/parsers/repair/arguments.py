"""REPAIR=types and REPAIR=names within a call's arguments, which are valid JSON by now."""

import json
import math
import re
from collections import Counter, defaultdict
from json.encoder import encode_basestring
from typing import Any

from guardmw.parsers.bodies.sloppy_json import SloppyTranscoder
from guardmw.parsers.cursor import Mismatch
from guardmw.parsers.events import CallStats
from guardmw.parsers.parameters import Parameters, Types
from guardmw.parsers.repair.kinds import RepairKind

_SURROGATE = re.compile("[\ud800-\udfff]")
_VALUE_START = re.compile(r"\s*+(?:[-0-9\[{(]|true|false|null|True|False|None)")
_PYTHON_STARTS = ("[", "{", "(", "True", "False", "None")


class _Number(str):
    """As it was written, so that `1.10` and a 20-digit id survive."""


class _Object(list[tuple[str, Any]]):
    """The members in order, even those whose key comes twice."""


def _refuse_constant(word: str) -> None:
    raise ValueError(word)


_decode = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=_refuse_constant, object_pairs_hook=_Object
).decode
_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    str: "string",
    list: "array",
    _Object: "object",
}


def repair_arguments(
    arguments: str, parameters: Parameters, kinds: frozenset[RepairKind]
) -> tuple[str, frozenset[RepairKind]]:
    """The arguments, and the kinds of repair that they needed. If none, they are the same text."""
    mender = _Mender(kinds)
    try:
        members = mender.mend_members(_decode(arguments), parameters)
        return (_encode(members) if mender.made else arguments), frozenset(mender.made)
    except RecursionError:
        return arguments, frozenset()


class _Mender:
    """Walks a value beside its schema, as far as the schema says anything."""

    def __init__(self, kinds: frozenset[RepairKind]) -> None:
        self._kinds = kinds
        self.made: set[RepairKind] = set()
        # A cache for rows, which repeat their keys: by schema, the keys and types that need no repair.
        # Filling it takes work, so that begins with a schema's second object.
        self._used_schemas: set[Parameters] = set()
        self._sound_members: defaultdict[Parameters, set[tuple[str, type]]] = defaultdict(set)

    def mend_members(self, members: _Object, schema: Parameters) -> _Object:
        sound = self._sound_members[schema]
        doubtful = [place for place, (key, value) in enumerate(members) if (key, type(value)) not in sound]
        if not (doubtful and schema.describes_members):
            return members
        renamed = self._renamed_keys(members, schema) if RepairKind.NAMES in self._kinds else {}
        for place in doubtful:
            key, value = members[place]
            key = renamed.get(key, key)
            members[place] = key, self._mend(value, schema.member(key)) if _may_change(value) else value
            if (
                schema in self._used_schemas
                and key in schema.keys
                and _needs_no_repair(value, schema.member(key))
            ):
                sound.add((key, type(value)))
        self._used_schemas.add(schema)
        return members

    def _renamed_keys(self, members: _Object, schema: Parameters) -> dict[str, str]:
        declared = schema.keys
        undeclared = [key for key, _ in members if key not in declared]
        if not undeclared or schema.invites_other_keys:
            return {}
        meant = {key: name for key in undeclared if (name := schema.declared_names.meant_by(key))}
        uses = Counter(meant.get(key, key) for key, _ in members)
        renamed = {key: name for key, name in meant.items() if uses[name] == 1}
        if renamed:
            self.made.add(RepairKind.NAMES)
        return renamed

    def _mend(self, value: Any, schema: Parameters | None) -> Any:
        if schema is None:
            return value
        if isinstance(value, str) and RepairKind.TYPES in self._kinds and (types := schema.own_types):
            value = self._retyped(value, types)
        if type(value) is _Object:
            return self.mend_members(value, schema)
        if type(value) is list:
            return [
                self._mend(item, schema.item(place)) if _may_change(item) else item
                for place, item in enumerate(value)
            ]
        return value

    def _retyped(self, written: str, types: Types) -> Any:
        if not _is_wrong_type(written, types):
            return written
        if type(written) is _Number:
            value: Any = str(written)
        else:
            try:
                value = _decode(self._as_json(written))
            except (ValueError, Mismatch):
                return written
            if _kind_of(value) not in types.kinds:
                return written
        self.made.add(RepairKind.TYPES)
        return value

    def _as_json(self, written: str) -> str:
        """With `syntax` too, a string may spell its value as Python does."""
        if RepairKind.SYNTAX not in self._kinds or not written.startswith(_PYTHON_STARTS):
            return written
        transcoder = SloppyTranscoder(CallStats())
        # A bare word has ended only once a symbol follows it.
        stop = transcoder.scan(written + ",")
        transcoder.refuse_ambiguous_escapes(lambda: written)
        return transcoder.take() if transcoder.done and stop == len(written) else written


def _may_change(value: Any) -> bool:
    """Whether the schema need be asked. Most strings spell no other value."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_VALUE_START.match(value)))


def _is_wrong_type(written: str, types: Types) -> bool:
    """Whether a string stands where none is permitted, or a number where only a string is."""
    if type(written) is _Number:
        return not types.is_partial and "string" in types.kinds and types.kinds <= {"string", "null"}
    return not types.is_partial and "string" not in types.kinds


def _needs_no_repair(value: Any, schema: Parameters | None) -> bool:
    """True only if no other value of the same type would need one either."""
    if isinstance(value, str):
        return not (schema and schema.own_types and _is_wrong_type(value, schema.own_types))
    return not isinstance(value, list)


def _kind_of(value: Any) -> str:
    if type(value) is not _Number:
        return _KINDS[type(value)]
    if value.lstrip("-").isdigit():
        return "integer"
    return "number" if math.isfinite(float(value)) else ""


def _encode(value: Any) -> str:
    if type(value) is _Object:
        return "{" + ",".join(f"{_encode(key)}:{_encode(member)}" for key, member in value) + "}"
    if type(value) is list:
        return "[" + ",".join(map(_encode, value)) + "]"
    if type(value) is _Number:
        return value
    return (
        encode_basestring(value) if type(value) is str and not _SURROGATE.search(value) else json.dumps(value)
    )
