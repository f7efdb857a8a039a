"""Replaces the keywords that jsonschema runs with stdlib `re`, in quadratic time, or in binary fractions."""

from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import ValidationError
from referencing.jsonschema import lookup_recursive_ref

from guardmw.guard.schemas.bounds import budget
from guardmw.guard.schemas.patterns import matches

Errors = Iterator[ValidationError]
Schema = dict[str, Any]


def _pattern(validator: Any, pattern: str, instance: Any, schema: Schema) -> Errors:
    if isinstance(instance, str) and not matches(pattern, instance):
        yield ValidationError("")


def _pattern_properties(validator: Any, subschemas: Schema, instance: Any, schema: Schema) -> Errors:
    if isinstance(instance, dict) and instance:
        for pattern, subschema in subschemas.items():
            for name, value in instance.items():
                if matches(pattern, name):
                    yield from validator.descend(value, subschema, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, instance: Any, schema: Schema) -> Errors:
    if isinstance(instance, dict):
        for name, value in instance.items():
            if not _is_declared(name, schema):
                yield from validator.descend(value, subschema)


def _is_declared(name: str, schema: Schema) -> bool:
    return name in schema.get("properties", ()) or any(
        matches(pattern, name) for pattern in schema.get("patternProperties", ())
    )


def _multiple_of(validator: Any, divisor: float, instance: Any, schema: Schema) -> Errors:
    # In decimal, so that 19.99 is a multiple of 0.01.
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(divisor)):
        yield ValidationError("")


def _unique_items(validator: Any, unique: bool, instance: Any, schema: Schema) -> Errors:
    if unique and isinstance(instance, list) and len(set(map(_hashable, instance))) < len(instance):
        yield ValidationError("")


def _hashable(value: Any) -> Hashable:
    """Return a key that is equal for equal JSON values: 1 is 1.0, but is not true."""
    budget.get().check_time()
    if isinstance(value, dict):
        return frozenset((name, _hashable(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # As text, because numbers can be chosen to share one hash.
    return repr(value)


def _unevaluated_properties(validator: Any, subschema: Any, instance: Any, schema: Schema) -> Errors:
    if isinstance(instance, dict):
        left = dict(instance)
        for inner in _applied(validator, instance):
            rules = inner.schema
            if "additionalProperties" in rules or (
                "unevaluatedProperties" in rules and inner is not validator
            ):
                return
            left = {name: value for name, value in left.items() if not _is_declared(name, rules)}
        for value in left.values():
            yield from validator.descend(value, subschema)


def _unevaluated_items(validator: Any, subschema: Any, instance: Any, schema: Schema) -> Errors:
    if isinstance(instance, list):
        left = dict(enumerate(instance))
        for inner in _applied(validator, instance):
            rules = inner.schema
            if "unevaluatedItems" in rules and inner is not validator:
                return
            prefix, rest = "prefixItems", "items"
            if isinstance(rules.get("items"), list):  # as draft 2019-09 spells them
                prefix, rest = "items", "additionalItems"
            if rest in rules:
                return
            for index in range(len(rules.get(prefix, ()))):
                left.pop(index, None)
            if "contains" in rules:
                left = {index: item for index, item in left.items() if inner.descend(item, rules["contains"])}
        for item in left.values():
            yield from validator.descend(item, subschema)


def _applied(validator: Any, instance: Any) -> list[Any]:
    """Return `validator` and one for each subschema that applies to the same instance and accepts it."""
    schema, resolver = validator.schema, validator._resolver
    if isinstance(schema, bool):
        return []
    subschemas = [each for keyword in ("allOf", "anyOf", "oneOf") for each in schema.get(keyword, ())]
    if isinstance(instance, dict):
        subschemas += [each for name, each in schema.get("dependentSchemas", {}).items() if name in instance]
    if "if" in schema:
        branches = ("else",) if validator.descend(instance, schema["if"]) else ("if", "then")
        subschemas += [schema[branch] for branch in branches if branch in schema]
    references = [
        resolver.lookup(schema[keyword]) for keyword in ("$ref", "$dynamicRef") if keyword in schema
    ]
    if "$recursiveRef" in schema:
        references.append(lookup_recursive_ref(resolver))

    inner = [validator.enter(each) for each in subschemas if not validator.descend(instance, each)]
    inner += [validator.evolve(schema=each.contents, _resolver=each.resolver) for each in references]
    with budget.get():
        return [validator, *(found for each in inner for found in _applied(each, instance))]


KEYWORDS: dict[str, Callable[[Any, Any, Any, Schema], Errors]] = {
    "additionalProperties": _additional_properties,
    "divisibleBy": _multiple_of,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
    "uniqueItems": _unique_items,
}
