"""The repairs of values against a real validator, on seeded random schemas and arguments."""

import json
import random

import pytest

from guardmw.parsers.events import RepairKind
from guardmw.parsers.repair.arguments import may_need_repair, repair_arguments
from guardmw.parsers.repair.validity import INVALID, UNKNOWN, VALID, Validator
from tests.parsers.repair.repairing import hermes, parse_chunks
from tests.thinning import sample

jsonschema_rs = pytest.importorskip("jsonschema_rs")

ALL = frozenset(RepairKind)
KEYS = ["a", "b", "max_n"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    2,
    1.0,
    2.5,
    "1",
    "2.5",
    "true",
    "null",
    "up",
    "UP",
    "a,b",
    "",
    "[1]",
    "[1",
]
each_seed = pytest.mark.parametrize("seed", range(sample(1, 4)))


def random_schema(rng, depth, may_refer=True):
    def inner():
        return random_schema(rng, depth - 1, may_refer)

    leaves = [
        *[lambda: {"type": rng.choice(TYPES)}] * 6,
        lambda: {"type": rng.sample(TYPES, 2)},
        lambda: {"enum": rng.sample(SCALARS, 3)},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {rng.choice(["minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxItems"]): 2},
        lambda: {"pattern": "^u"},
        lambda: {"uniqueItems": True},
        lambda: {"required": rng.sample(KEYS, 1)},
        lambda: {"dependentRequired": {"a": ["b"]}},
        lambda: {"$ref": "#/$defs/shared"} if may_refer else {},
    ]
    branches = [
        *[lambda: {"properties": {key: inner() for key in rng.sample(KEYS, 2)}}] * 3,
        *[lambda: {"type": "array", "items": inner()}] * 2,
        *[lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}] * 3,
        lambda: {rng.choice(["additionalProperties", "unevaluatedProperties"]): rng.choice([False, inner()])},
        lambda: {"patternProperties": {"^m": inner()}},
        lambda: {"prefixItems": [inner()]},
        lambda: {rng.choice(["not", "contains"]): inner()},
        lambda: {"if": inner(), rng.choice(["then", "else"]): inner()},
    ]
    parts = [rng.choice(leaves + branches * depth)() for _ in range(rng.choice([1, 1, 2]))]
    return parts[0] | parts[-1]


def random_value(rng, depth):
    shape = rng.random() if depth else 1
    if shape < 0.15:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return random_members(rng, depth - 1) if shape < 0.4 else rng.choice(SCALARS)


def random_members(rng, depth):
    return {key: random_value(rng, depth) for key in rng.sample([*KEYS, "maxN"], rng.randint(1, 2))}


def random_calls(seed, schemas):
    """Each with its schema, and with a real validator's test."""
    rng = random.Random(seed)
    for _ in range(schemas):
        schema = {
            **rng.choice([{}, {"required": ["a"]}, {"additionalProperties": False}, random_schema(rng, 1)]),
            **rng.choice([{}, {}, {"$schema": "http://json-schema.org/draft-07/schema#"}]),
            "properties": {key: random_schema(rng, rng.randrange(3)) for key in KEYS},
            "$defs": {"shared": random_schema(rng, 1, may_refer=False)},
        }
        is_valid = jsonschema_rs.validator_for(schema).is_valid
        for _ in range(20):
            members = random_members(rng, 2)
            yield {"input": members} if rng.random() < 0.1 else members, schema, is_valid


@each_seed
def test_a_sure_verdict_is_the_real_validator_s(seed):
    seen = set()
    for members, schema, is_valid in random_calls(seed, 150):
        seen.add(verdict := Validator(schema, 10_000).verdict(members, schema))
        assert verdict in (UNKNOWN, VALID if is_valid(members) else INVALID), (members, schema)
    assert seen == {INVALID, UNKNOWN, VALID}


@each_seed
def test_no_valid_call_changes_and_only_a_valid_result_is_reshaped(seed):
    valid = saved = 0
    for members, schema, is_valid in random_calls(seed, 150):
        text = json.dumps(members)
        mended, kinds = repair_arguments(text, schema, ALL)
        result = json.loads(mended)
        assert bool(kinds) == (mended != text)
        assert may_need_repair(text, schema) or not kinds
        if is_valid(members):
            valid += 1
            assert mended == text, schema
        elif is_valid(result):
            saved += 1
        elif Validator(schema, 10_000).verdict(result, schema) != UNKNOWN:
            assert len(result) == len(members), (members, schema)
    assert valid > 500 and saved > 100


@each_seed
def test_no_cut_call_is_completed(seed):
    calls = (call for call in random_calls(seed, 20) if may_need_repair(json.dumps(call[0]), call[1]))
    mendable = [call for call in calls if repair_arguments(json.dumps(call[0]), call[1], ALL)[1]]
    assert len(mendable) >= 5
    for members, schema, _ in mendable[:5]:
        arguments = json.dumps(members)
        before = hermes(arguments).partition(arguments)[0]
        for end in range(len(arguments)):
            for cut in (True, False):
                assert not parse_chunks(
                    "hermes", [before + arguments[:end]], {"tide_at": schema}, cut=cut
                ).calls
            # Nor is a cut one that stands in a string, in a wrapper or in a list's place.
            quoted = json.dumps({"v": arguments[:end]})
            for root in (schema | {"required": ["a"]}, {"properties": {"v": {"type": ["array", "object"]}}}):
                result = json.loads(repair_arguments(quoted, root, ALL)[0])
                assert result == {"v": arguments[:end]}
