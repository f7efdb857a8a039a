"""Which JSON types a tool's schema permits for a parameter.

The schema is the client's, so it may be junk, cyclic or huge. Only local references are followed, and
the work for one reply is bounded. What lies beyond the bound has no known type.
"""

import re
from collections import ChainMap
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from guardmw.parsers.names import DeclaredNames

# A few tens of milliseconds at worst. A real parameter takes under ten steps, once.
_STEPS_PER_REPLY = 20_000
_MAX_NESTING = 32
_MAX_REFERENCE_CHARACTERS = 512
# Schemas that may hold a tool's properties, through references and combinations.
_MAX_PARTS = 32
_ENUM_VALUES_PER_STEP = 8
_KEYS_PER_STEP = 2
_MAX_KEYS_WITH_COLONS = 64
# Only `enum` strings that look like another type, such as "1" or "true", are kept. Real schemas list few.
_MAX_LISTED_STRINGS = 64
_LOOKS_TYPED = re.compile(r"\s*+(?:[-+.0-9\[{]|(?i:true|false|null|none))")

_ANNOTATIONS = frozenset({"title", "description", "default"})
_ABOUT_CONTENTS = ("properties", "additionalProperties", "items", "prefixItems", "$ref")
_IMPLIED_KINDS = {"properties": "object", "items": "array"}  # if a schema names no type
_KINDS = {
    "null": ("null", "none"),
    "boolean": ("boolean", "bool"),
    "integer": ("integer", "int"),
    "number": ("number", "float", "double"),
    "string": ("string", "str", "text"),
    "array": ("array", "list", "tuple"),
    "object": ("object", "dict"),
}
_KIND_BY_NAME = {name: kind for kind, names in _KINDS.items() for name in names}
KIND_BY_CLASS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Types(NamedTuple):
    """The JSON types that a parameter may have."""

    kinds: frozenset[str]
    # Strings that the schema lists, and that stay strings even if they look like another permitted type.
    strings: frozenset[str] = frozenset()


STRING = Types(frozenset({"string"}))
NOT_STRING = Types(frozenset(_KINDS) - STRING.kinds)


def _types_of(kinds: set[str], strings: frozenset[str] = frozenset()) -> Types | None:
    return Types(frozenset(kinds | {"integer"} if "number" in kinds else kinds), strings) if kinds else None


def types_named(*names: str) -> Types | None:
    lowered = {name[:16].lower() for name in names}
    return _types_of({_KIND_BY_NAME[name] for name in lowered if name in _KIND_BY_NAME})


def _either(branches: list[Types | None]) -> Types | None:
    if not any(branches):
        return None
    known = [branch or STRING for branch in branches]
    return Types(frozenset().union(*(types.kinds for types in known)), _strings_in(known))


def _strings_in(known: list[Types]) -> frozenset[str]:
    return frozenset(islice(chain.from_iterable(types.strings for types in known), _MAX_LISTED_STRINGS))


def _all(constraints: list[Types | None]) -> Types | None:
    known = [constraint for constraint in constraints if constraint]
    if len(known) < 2:
        return known[0] if known else None
    kinds = frozenset.intersection(*(t.kinds for t in known))
    # Nothing can satisfy a contradiction, so take it for the list of choices that was probably meant.
    return Types(kinds, _strings_in(known)) if kinds else _either([*known])


def _permits_any_contents(schema: Any) -> bool:
    """Whether a schema is for any value, any object or any array."""
    if not isinstance(schema, dict) or schema.keys() <= _ANNOTATIONS:
        return schema is True or isinstance(schema, dict)
    is_container = schema.get("type") in ("object", "array")
    return is_container and all(schema.get(key, True) in (True, {}) for key in _ABOUT_CONTENTS)


def resolve_reference(root: Any, reference: Any) -> Any:
    """None unless it is a pointer to something inside the schema."""
    if not isinstance(reference, str) or len(reference) > _MAX_REFERENCE_CHARACTERS:
        return None
    anchor, *steps = unquote(reference).split("/")
    target = root if anchor == "#" else None
    for step in steps:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


class Budget:
    """The steps of schema work that one reply has left."""

    steps = _STEPS_PER_REPLY

    def spend(self, steps: int = 1) -> bool:
        affordable = steps <= self.steps
        if affordable:
            self.steps -= steps
        return affordable

    def items(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) and self.spend(len(value)) else []


class Parameters:
    """The parameters of one tool, or what the schema says of a value inside them."""

    def __init__(self, root: Any, budget: Budget | None = None, schemas: list[Any] | None = None) -> None:
        self.root = root
        self._budget = budget or Budget()
        self._schemas = [root] if schemas is None else schemas
        self._known: dict[int, Types | None] = {}
        self._inner: dict[str | int | None, Parameters | None] = {}  # by key or place; None for the others
        self._parts: list[dict[Any, Any]] = []
        seen: set[int] = set()
        for schema in self._schemas:
            self._add_parts(schema, seen)

    def declares(self, key: str) -> bool:
        return bool(self._schemas_of(key))

    def may_declare(self, key: str) -> bool:
        """Whether the key is a declared one, however it is spelt."""
        return self.declares(key) or bool(self.declared_names.meant_by(key))

    @property
    def declares_any(self) -> bool:
        return any(part.get("properties") for part in self._parts)

    def types(self, key: str) -> Types | None:
        """None if the schema does not say."""
        schemas = self._schemas_of(key) or [part.get("additionalProperties") for part in self._parts]
        found: list[Types | None] = [types for schema in schemas if (types := self._types(schema, 0))]
        return found[0] if len(found) == 1 else _either(found)

    @cached_property
    def own_types(self) -> Types | None:
        return _either([self._types(schema, 0) for schema in self._schemas])

    @cached_property
    def keys(self) -> Collection[str]:
        tables = [table for part in self._parts if isinstance(table := part.get("properties"), dict)]
        return tables[0] if len(tables) == 1 else ChainMap(*tables)

    @cached_property
    def listed_in_any_case(self) -> dict[str, str | None]:
        """The strings of `enum` and `const`, by their case-folded form. None where two share one."""
        index: dict[str, str | None] = {}
        enums = (self._budget.items(values) for values in self._values_of("enum"))
        for value in chain(self._values_of("const"), *enums):
            if isinstance(value, str):
                folded = value.casefold()
                index[folded] = value if index.get(folded, value) == value else None
        return index

    @cached_property
    def keys_with_colons(self) -> list[str]:
        """At any depth, the longest first."""
        found, waiting = set[str](), [self.root]
        while waiting and len(found) < _MAX_KEYS_WITH_COLONS:
            node = waiting.pop()
            if isinstance(node, dict | list) and self._budget.spend(len(node) // _KEYS_PER_STEP):
                waiting += node.values() if isinstance(node, dict) else node
                table = node.get("properties") if isinstance(node, dict) else None
                keys = islice(table, _STEPS_PER_REPLY) if isinstance(table, dict) else ()
                found.update(key for key in keys if ":" in key and len(key) <= _MAX_REFERENCE_CHARACTERS)
        return sorted(found, key=len, reverse=True)[:_MAX_KEYS_WITH_COLONS]

    @cached_property
    def declared_names(self) -> DeclaredNames:
        return DeclaredNames(self.keys if self._budget.spend(len(self.keys) // _KEYS_PER_STEP) else ())

    @cached_property
    def invites_other_keys(self) -> bool:
        return self._may_hold_anything or any(
            part.get("additionalProperties", False) is not False or "patternProperties" in part
            for part in self._parts
        )

    @cached_property
    def _alternatives(self) -> list[Any]:
        lists = self._values_of("anyOf") + self._values_of("oneOf")
        return [branch for branches in lists for branch in self._budget.items(branches)]

    @cached_property
    def _may_hold_anything(self) -> bool:
        return any(map(_permits_any_contents, self._alternatives))

    @cached_property
    def _map_values(self) -> list[Any]:
        """The schemas of the values in alternatives that take any key, such as `dict[str, str]`."""
        maps = (one for one in self._alternatives if isinstance(one, dict) and "properties" not in one)
        return [values for one in maps if (values := one.get("additionalProperties"))]

    def member(self, key: str) -> "Parameters | None":
        """None if the schema does not say."""
        if key in self._inner:
            return self._inner[key]
        if key in self.keys:
            return self._remember(key, self._schemas_of(key) + self._map_values)
        if None in self._inner:
            return self._inner[None]
        has_patterns = any("patternProperties" in part for part in self._parts)
        return self._remember(None, [] if has_patterns else self._values_of("additionalProperties"))

    def item(self, place: int) -> "Parameters | None":
        place = min(place, len(self._first_items))
        if place in self._inner:
            return self._inner[place]
        return self._remember(place, self._first_items[place : place + 1] or self._values_of("items"))

    @cached_property
    def _first_items(self) -> list[Any]:
        """The schemas of a tuple's items. Where tuples are alternatives, nothing is said of any."""
        candidates = self._values_of("prefixItems") + self._values_of("items")
        tuples = [items for items in candidates if type(items) is list]
        if len(tuples) == 1 and sum("items" in part or "prefixItems" in part for part in self._parts) == 1:
            return self._budget.items(tuples[0]) or [True] * len(tuples[0])
        return [True] * max(map(len, tuples), default=0)

    def requires_more_than(self, keys: Collection[str]) -> bool:
        required = self.root.get("required") if isinstance(self.root, dict) else None
        return isinstance(required, list) and any(type(key) is str and key not in keys for key in required)

    def _values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self._parts if part.get(keyword, False) is not False]

    def _remember(self, step: str | int | None, schemas: list[Any]) -> "Parameters | None":
        is_known = schemas and not self._may_hold_anything and self._budget.spend()
        self._inner[step] = Parameters(self.root, self._budget, schemas) if is_known else None
        return self._inner[step]

    def _schemas_of(self, key: str) -> list[Any]:
        tables = (part.get("properties") for part in self._parts)
        return [table[key] for table in tables if isinstance(table, dict) and key in table]

    def _add_parts(self, schema: Any, seen: set[int]) -> None:
        if isinstance(schema, dict) and id(schema) not in seen and len(seen) < _MAX_PARTS:
            seen.add(id(schema))
            self._parts.append(schema)
            if "$ref" in schema:
                self._add_parts(self._resolve(schema["$ref"]), seen)
            for keyword in ("allOf", "anyOf", "oneOf"):
                for part in self._budget.items(schema[keyword]) if keyword in schema else ():
                    self._add_parts(part, seen)

    def _resolve(self, reference: Any) -> Any:
        steps = reference.count("/", 0, _MAX_REFERENCE_CHARACTERS) if isinstance(reference, str) else 0
        return resolve_reference(self.root, reference) if self._budget.spend(steps) else None

    def _types(self, schema: Any, nesting: int) -> Types | None:
        if not isinstance(schema, dict):
            return None
        if id(schema) not in self._known:
            if nesting > _MAX_NESTING or not self._budget.spend():
                return None
            # A cycle back to here adds nothing.
            self._known[id(schema)] = Types(frozenset())
            types = self._work_out(schema, nesting + 1)
            self._known[id(schema)] = types if types and types.kinds else None
        return self._known[id(schema)]

    def _work_out(self, schema: dict[Any, Any], nesting: int) -> Types | None:
        def of_each(keyword: str) -> list[Types | None]:
            return [self._types(part, nesting) for part in self._budget.items(schema.get(keyword))]

        constraints = [
            self._named(schema.get("type")),
            self._listed([schema["const"]] if "const" in schema else schema.get("enum")),
            self._types(self._resolve(schema.get("$ref")), nesting),
            _either(of_each("anyOf")),
            _either(of_each("oneOf")),
            *of_each("allOf"),
        ]
        implied = {kind for keyword, kind in _IMPLIED_KINDS.items() if isinstance(schema.get(keyword), dict)}
        types = _all(constraints) or _types_of(implied)
        if types and schema.get("nullable") is True:
            return types._replace(kinds=types.kinds | {"null"})
        return types

    def _named(self, names: Any) -> Types | None:
        names = [names] if isinstance(names, str) else self._budget.items(names)
        return types_named(*(name for name in names if isinstance(name, str)))

    def _listed(self, values: Any) -> Types | None:
        if not isinstance(values, list) or not self._budget.spend(len(values) // _ENUM_VALUES_PER_STEP):
            return None
        kinds = {KIND_BY_CLASS[type(value)] for value in values if type(value) in KIND_BY_CLASS}
        strings = (value for value in values if isinstance(value, str) and _LOOKS_TYPED.match(value, 0, 16))
        return _types_of(kinds, frozenset(islice(strings, _MAX_LISTED_STRINGS)))


class Tools:
    """The declared tools, as a parser asks about them. A schema is read only once a call needs it."""

    __slots__ = ("_budget", "_by_name", "_declared_names", "_schemas")

    def __init__(self, schemas: Mapping[str, Any], repairs_names: bool) -> None:
        self._schemas = schemas
        self._declared_names = DeclaredNames(schemas) if repairs_names else None
        self._budget = Budget()
        self._by_name: dict[str, Parameters] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def __len__(self) -> int:
        return len(self._schemas)

    def declared_name(self, name: str) -> str | None:
        """The tool that this name stands for, if any."""
        if name in self._schemas:
            return name
        return self._declared_names.meant_by(name) if self._declared_names else None

    def any_name_starts_with(self, text: str) -> bool:
        return any(name.startswith(text) for name in self._schemas)

    def parameters(self, name: str) -> Parameters:
        declared = self.declared_name(name)
        if declared is None:
            return Parameters(None, self._budget)
        if declared not in self._by_name:
            self._by_name[declared] = Parameters(self._schemas[declared], self._budget)
        return self._by_name[declared]
