"""Runs jsonschema within a budget, with references that never leave the schema."""

import json
from functools import cache
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.validators import extend, validator_for
from jsonschema_specifications import REGISTRY as METASCHEMAS  # type: ignore[import-untyped]
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from guardmw.guard.schemas.bounds import Budget, Cache, UnusableSchema, budget
from guardmw.guard.schemas.keywords import KEYWORDS

# Decoding a schema and indexing its references cannot be interrupted, so their input is bounded instead.
MAX_SCHEMA_BYTES = 512 * 1024
MAX_ID_WORK = 2_000_000  # the number of `$id`s times their total length, as each is joined to those above it

MAX_CAUSE_LENGTH = 200


def check(schema_json: bytes, arguments: str, timeout: float) -> str | None:
    token = budget.set(Budget(timeout))
    try:
        error = next(_validators.get(schema_json).iter_errors(json.loads(arguments)), None)
        if error is None:
            return None
        cause = f"the arguments fail {_describe(error)}"
    except UnusableSchema as error:
        cause = str(error)
    except Unresolvable as error:
        target = getattr(error, "anchor", error.ref)
        cause = f"the schema refers to {target!a:.100}, which is not inside it"
    except TimeoutError:
        cause = f"checking the schema took more than {timeout:g} s"
    except RecursionError:
        cause = "the schema is circular, or it or the arguments are nested too deeply"
    except Exception as error:
        # A `$ref` can lead to a part that no metaschema checked. The message might quote an argument.
        cause = f"the schema cannot be applied to these arguments ({type(error).__name__})"
    finally:
        budget.reset(token)
    return "".join(char if char.isprintable() else "?" for char in cause[:MAX_CAUSE_LENGTH])


def _describe(error: ValidationError) -> str:
    """Name the keyword and its place, with words from the schema only."""
    steps = [str(step).replace("~", "~0").replace("/", "~1")[:60] for step in error.relative_schema_path]
    place = "/".join(["#", *steps])
    if len(place) > 120:
        place = f"#/...{place[-115:]}"
    # A `false` subschema has no keyword of its own.
    description = f"{error.validator or 'false'!r} at {place}"
    required, instance = error.validator_value, error.instance
    if error.validator == "required" and isinstance(required, list) and isinstance(instance, dict):
        description += f": {next(name for name in required if name not in instance)!r} is missing"
    return description


def _compile(schema_json: bytes) -> tuple[Any, int]:
    schema = _decode(schema_json)
    dialect = _dialect_of(schema)
    resource = _specification(dialect).create_resource(schema)
    uri = resource.id() or ""
    # This registry has no way to retrieve anything. jsonschema's default one would fetch URLs and files.
    resolver = METASCHEMAS.with_resource(uri, resource).crawl().resolver(uri)
    return _bounded(dialect)(schema, registry=METASCHEMAS, _resolver=resolver), len(schema_json)


_validators = Cache(_compile, max_count=512, max_size=4 * MAX_SCHEMA_BYTES)


def _decode(schema_json: bytes) -> Any:
    if len(schema_json) > MAX_SCHEMA_BYTES:
        raise UnusableSchema(f"the schema is larger than {MAX_SCHEMA_BYTES // 1024} KiB")
    id_lengths: list[int] = []

    def note_ids(node: dict[str, Any]) -> dict[str, Any]:
        id_lengths.extend(len(node[key]) for key in ("$id", "id") if isinstance(node.get(key), str))
        return node

    try:
        schema = json.loads(schema_json, object_hook=note_ids)
    except ValueError:
        raise UnusableSchema("the schema is not valid JSON") from None
    if len(id_lengths) * sum(id_lengths) > MAX_ID_WORK:
        raise UnusableSchema("the schema has too many or too long $id values")
    return schema


def _dialect_of(schema: Any) -> Any:
    """Return jsonschema's class for the draft that `schema` is valid in."""
    # Tool schemas seldom name their draft, and many still write tuples as draft 7 does.
    dialects: list[Any] = [Draft202012Validator, Draft7Validator]
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        dialects = list(dict.fromkeys(validator_for(schema, default=each) for each in dialects))
    for dialect in dialects:
        error = next(_bounded(dialect)(dialect.META_SCHEMA, registry=METASCHEMAS).iter_errors(schema), None)
        if error is None:
            return dialect
    assert error is not None
    raise UnusableSchema(f"the schema is invalid at {'/'.join(['#', *map(str, error.relative_path)])}")


def _specification(dialect: Any) -> Specification[Any]:
    return specification_with(dialect.ID_OF(dialect.META_SCHEMA))


@cache
def _bounded(dialect: Any) -> Any:
    """Return a copy of one of jsonschema's classes that spends the budget at every subschema.

    jsonschema forbids subclasses, so the methods are set on the copy.
    """
    replaced = {name: keyword for name, keyword in KEYWORDS.items() if name in dialect.VALIDATORS}
    bounded: Any = extend(dialect, replaced)  # type: ignore[no-untyped-call]
    stock_descend, stock_evolve = bounded.descend, bounded.evolve
    specification = _specification(dialect)

    def descend(
        self: Any, instance: Any, schema: Any, path: Any = None, schema_path: Any = None, resolver: Any = None
    ) -> list[ValidationError]:
        """Return the first error only, without its message, which is as large as the instance."""
        with budget.get():
            if schema is False:
                steps = [] if schema_path is None else [schema_path]
                return [ValidationError("", path=[] if path is None else [path], schema_path=steps)]
            for error in stock_descend(self, instance, schema, path, schema_path, resolver):
                error.message, error.args, error.context = "", (), []
                return [error]
            return []

    def is_valid(self: Any, instance: Any) -> bool:
        return not descend(self, instance, self.schema, resolver=self._resolver)

    def evolve(self: Any, **changes: Any) -> Any:
        budget.get().check_time()
        evolved = stock_evolve(self, **changes)
        if type(evolved) is bounded:
            return evolved
        # A `$schema` made jsonschema switch to one of its own classes.
        other: Any = type(evolved)
        return _bounded(other)(evolved.schema, registry=METASCHEMAS, _resolver=evolved._resolver)

    def enter(self: Any, subschema: Any) -> Any:
        """Return the validator for a subschema, whose references follow its `$id`."""
        resolver = self._resolver.in_subresource(specification.create_resource(subschema))
        return self.evolve(schema=subschema, _resolver=resolver)

    bounded.descend, bounded.is_valid, bounded.evolve, bounded.enter = descend, is_valid, evolve, enter
    return bounded
