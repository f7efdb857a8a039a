"""Whether a schema accepts a value, as far as that is cheap and safe to know.

A full validator is optional and needs a process of its own, since a client's pattern can run for ever. So
there are three verdicts, and a keyword that is junk or is not read never turns into a refusal.
"""

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

from guardmw.parsers.parameters import KIND_BY_CLASS, resolve_reference, types_named

# In this order, "and" is `min`, "or" is `max`, and "not" is a subtraction from VALID.
INVALID, UNKNOWN, VALID = range(3)

_ITEMS_PER_STEP = 16  # of a list that is searched without a loop in Python


class OutOfSteps(Exception):
    """The schema and the value need more work than they were given."""


class Float(float):
    """A number that keeps its spelling, so that `1.10` survives a repair."""

    def __init__(self, text: str) -> None:
        self.text = text


_KINDS = {**KIND_BY_CLASS, Float: "number"}


class Validator:
    """Judges values by the parts of one tool's schema. Raises `OutOfSteps`, or `RecursionError`."""

    __slots__ = ("_steps", "root")

    def __init__(self, root: Any, steps: int) -> None:
        self.root = root
        self._steps = steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise OutOfSteps

    def verdict(self, value: Any, schema: Any) -> int:
        if type(schema) is not dict:
            return VALID if schema is True else INVALID if schema is False else UNKNOWN
        self.spend(1 + len(schema) // _ITEMS_PER_STEP)
        if value is None and schema.get("nullable") is True:
            return VALID
        if "$id" in schema and schema is not self.root:  # references mean something else in there
            return UNKNOWN
        if "$ref" in schema and self._is_before_2019:
            return self._ref(value, schema["$ref"], schema)
        kind, verdict = _KINDS[type(value)], VALID
        rules = _RULES_BY_KIND[kind]
        for keyword in schema:
            if keyword in rules and (keyword != "type" or schema["type"] != kind):
                operands, rule = rules[keyword]
                operand = schema[keyword]
                found = rule(self, value, operand, schema) if type(operand) in operands else UNKNOWN
                if found == INVALID:
                    return INVALID
                if found == UNKNOWN:
                    verdict = UNKNOWN
        return verdict

    def refuses(self, value: Any, schema: Any) -> bool:
        return self.verdict(value, schema) == INVALID

    def target(self, reference: Any) -> Any:
        self.spend(len(reference) // _ITEMS_PER_STEP if type(reference) is str else 0)
        return resolve_reference(self.root, reference)

    def member_schema(self, key: str, schema: dict[str, Any]) -> Any:
        """None if it is not known."""
        declared = schema.get("properties", {})
        if type(declared) is dict and key in declared:
            return declared[key]
        is_known = type(declared) is dict and "patternProperties" not in schema
        return schema.get("additionalProperties", True) if is_known else None

    def item_schema(self, place: int, schema: dict[str, Any]) -> Any:
        """None if it is not known."""
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if type(first) is not list or (first and self._is_before_2019):
            return None
        if type(rest) is list:
            first, rest = rest, schema.get("additionalItems", True)
        return first[place] if place < len(first) else rest

    def consequence(self, value: Any, schema: dict[str, Any]) -> Any:
        """The `then` or the `else` that applies. None if it is not known."""
        condition = self.verdict(value, schema.get("if"))
        return None if condition == UNKNOWN else schema.get("then" if condition else "else", True)

    @property
    def _is_before_2019(self) -> bool:
        """Those drafts ignore what stands beside a reference, and have no `prefixItems`."""
        draft = self.root.get("$schema")
        return type(draft) is str and "/draft-0" in draft[:64]

    def _all(self, pairs: Iterable[tuple[Any, Any]]) -> int:
        verdict = VALID
        for value, schema in pairs:
            self.spend(type(schema) is not dict)
            if (verdict := min(verdict, self.verdict(value, schema))) == INVALID:
                break
        return verdict

    def _type(self, value: Any, names: str | list[Any], _: Any) -> int:
        kind = "integer" if isinstance(value, float) and value.is_integer() else _KINDS[type(value)]
        names = [names] if isinstance(names, str) else names
        self.spend(len(names))
        if kind in names or (kind == "integer" and "number" in names):
            return VALID
        named = [types_named(name) if type(name) is str else None for name in names]
        if any(types and kind in types.kinds for types in named):
            return VALID
        return INVALID if named and all(named) else UNKNOWN

    def _enum(self, value: Any, listed: list[Any], _: Any) -> int:
        self.spend(len(listed) // _ITEMS_PER_STEP)
        if value not in listed:
            return INVALID
        if value in (0, 1):  # Python takes true for 1
            is_bool = type(value) is bool
            return VALID * any(one == value and (type(one) is bool) == is_bool for one in listed)
        return UNKNOWN if type(value) in (list, dict) else VALID

    def _const(self, value: Any, only: Any, schema: Any) -> int:
        return self._enum(value, [only], schema)

    def _ref(self, value: Any, reference: Any, _: Any) -> int:
        return self.verdict(value, self.target(reference))

    def _all_of(self, value: Any, parts: list[Any], _: Any) -> int:
        return self._all((value, part) for part in parts)

    def _any_of(self, value: Any, branches: list[Any], _: Any) -> int:
        self.spend(len(branches))
        verdict = INVALID if branches else UNKNOWN
        for branch in branches:
            if (verdict := max(verdict, self.verdict(value, branch))) == VALID:
                break
        return verdict

    def _one_of(self, value: Any, branches: list[Any], _: Any) -> int:
        self.spend(len(branches))
        verdicts = [self.verdict(value, branch) for branch in branches]
        if verdicts.count(VALID) > 1:
            return INVALID
        return UNKNOWN if UNKNOWN in verdicts else max(verdicts, default=UNKNOWN)

    def _not(self, value: Any, forbidden: Any, _: Any) -> int:
        return VALID - self.verdict(value, forbidden)

    def _if(self, value: Any, _: Any, schema: dict[str, Any]) -> int:
        return self.verdict(value, self.consequence(value, schema))

    def _properties(self, members: dict[str, Any], declared: dict[str, Any], _: Any) -> int:
        """Every healthy call comes through here, so a member with only a type to check takes no call."""
        self.spend(len(members))
        verdict = VALID
        for key, value in members.items():
            schema = declared.get(key, True)
            is_plain = type(schema) is dict and _PLAIN.issuperset(schema)
            if is_plain and schema.get("type") == _KINDS[type(value)]:
                continue
            if (verdict := min(verdict, self.verdict(value, schema))) == INVALID:
                break
        return verdict

    def _other_properties(self, members: dict[str, Any], _: Any, schema: dict[str, Any]) -> int:
        self.spend(len(members) // _ITEMS_PER_STEP)
        declared = schema.get("properties")
        others = members.keys() - declared.keys() if type(declared) is dict else members
        return self._all((members[key], self.member_schema(key, schema)) for key in others)

    def _required(self, members: dict[str, Any], keys: list[Any], _: Any) -> int:
        self.spend(len(keys))
        for key in keys:
            if type(key) is not str:
                return UNKNOWN
            if key not in members:
                return INVALID
        return VALID

    def _items(self, items: list[Any], _: Any, schema: dict[str, Any]) -> int:
        return self._all((item, self.item_schema(place, schema)) for place, item in enumerate(items))

    def _unique_items(self, items: list[Any], is_demanded: bool, _: Any) -> int:
        if not is_demanded or len(items) < 2:
            return VALID
        self.spend(len(items))
        are_strings = all(type(item) is str for item in items)
        return VALID * (len(set(items)) == len(items)) if are_strings else UNKNOWN


# The classes that a keyword's operand may have, and its test.
_Rule = tuple[Collection[type], Callable[[Validator, Any, Any, Any], int]]


def _bound(holds: Callable[[Any, Any], bool]) -> _Rule:
    return (int, float), lambda _, value, bound, __: VALID * holds(value, bound)


def _sizes(noun: str) -> dict[str, _Rule]:
    return {
        f"min{noun}": _bound(lambda value, bound: len(value) >= bound),
        f"max{noun}": _bound(lambda value, bound: len(value) <= bound),
    }


def _not_read(*keywords: str) -> dict[str, _Rule]:
    return dict.fromkeys(keywords, ((), lambda *_: UNKNOWN))


_SCHEMA = (dict, bool)
_PLAIN = frozenset({"type", "title", "description", "default"})
_FOR_ANY: dict[str, _Rule] = {
    "type": ((str, list), Validator._type),
    "enum": ((list,), Validator._enum),
    "const": (KIND_BY_CLASS, Validator._const),
    "$ref": ((str,), Validator._ref),
    "allOf": ((list,), Validator._all_of),
    "anyOf": ((list,), Validator._any_of),
    "oneOf": ((list,), Validator._one_of),
    "not": (_SCHEMA, Validator._not),
    "if": (_SCHEMA, Validator._if),
    **_not_read("$dynamicRef", "$recursiveRef"),
}
_FOR_NUMBERS = _FOR_ANY | {
    "minimum": _bound(operator.ge),
    "maximum": _bound(operator.le),
    "exclusiveMinimum": _bound(operator.gt),
    "exclusiveMaximum": _bound(operator.lt),
    **_not_read("multipleOf"),
}
_FOR_ARRAYS: dict[str, _Rule] = {
    **dict.fromkeys(("items", "prefixItems"), ((*_SCHEMA, list), Validator._items)),
    "uniqueItems": ((bool,), Validator._unique_items),
    **_sizes("Items"),
    **_not_read("contains", "unevaluatedItems"),
}
_FOR_OBJECTS: dict[str, _Rule] = {
    "properties": ((dict,), Validator._properties),
    "additionalProperties": (_SCHEMA, Validator._other_properties),
    "required": ((list,), Validator._required),
    **_sizes("Properties"),
    **_not_read("patternProperties", "propertyNames", "unevaluatedProperties"),
    **_not_read("dependencies", "dependentRequired", "dependentSchemas"),
}
_RULES_BY_KIND = {
    "null": _FOR_ANY,
    "boolean": _FOR_ANY,
    "integer": _FOR_NUMBERS,
    "number": _FOR_NUMBERS,
    "string": _FOR_ANY | _sizes("Length") | _not_read("pattern"),
    "array": _FOR_ANY | _FOR_ARRAYS,
    "object": _FOR_ANY | _FOR_OBJECTS,
}
