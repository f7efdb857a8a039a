import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from guardmw import Settings, SettingsError
from guardmw.runtime.workers import schema_child
from guardmw.runtime.workers.schemas import check_arguments, pool

DRAFT4 = "http://json-schema.org/draft-04/schema#"
DRAFT7 = "http://json-schema.org/draft-07/schema#"
SECRET = "hunter2"


def check(schema, arguments, timeout=30):
    return check_arguments(json.dumps(schema).encode(), json.dumps(arguments), timeout)


def check_value(schema, value, timeout=30):
    return check({"properties": {"v": schema}}, {"v": value}, timeout)


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    ("schema", "good", "bad", "cause"),
    [
        ({"type": "integer"}, 1.0, SECRET, "'type' at #/properties/v/type"),
        ({"enum": ["a", 1]}, 1, SECRET, "'enum' at #/properties/v/enum"),
        ({"required": ["a"]}, {"a": 1}, {SECRET: 1}, "'required' at #/properties/v/required: 'a' is missing"),
        ({"multipleOf": 0.01}, 19.99, 19.999, "'multipleOf' at #/properties/v/multipleOf"),
        ({"maximum": 10**30}, 10**30, 10**30 + 1, "'maximum' at #/properties/v/maximum"),
        (
            {"uniqueItems": True},
            [1, True],
            [{"a": 1}, {"a": 1.0}],
            "'uniqueItems' at #/properties/v/uniqueItems",
        ),
        ({"maxLength": 1}, "\ud800", "😀\ud800", "'maxLength' at #/properties/v/maxLength"),
        ({"properties": {"a/b": False}}, {}, {"a/b": SECRET}, "'false' at #/properties/v/properties/a~1b"),
        ({"anyOf": [{"type": "null"}, {"const": 1}]}, None, SECRET, "'anyOf' at #/properties/v/anyOf"),
    ],
)
def test_the_cause_names_the_keyword_and_its_place(schema, good, bad, cause):
    assert check_value(schema, good) is None
    assert check_value(schema, bad) == f"the arguments fail {cause}"


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": False},
        {"additionalProperties": {"type": "null"}},
        {"properties": {"a": {}}, "additionalProperties": {"required": ["a"], "type": "object"}},
        {"patternProperties": {"^h": {"type": "null"}}},
        {"propertyNames": {"pattern": "^x"}},
        {"unevaluatedProperties": False},
        {"not": {}},
        {"oneOf": [{}, {}]},
        {"const": {}},
        False,
    ],
)
def test_the_cause_quotes_neither_keys_nor_values(schema):
    cause = check(schema, {SECRET: SECRET})
    assert cause.startswith("the arguments fail")
    assert SECRET not in cause


def test_the_cause_is_short_and_printable():
    name = "\x1b[2J\n" * 500
    cause = check({"properties": {name: {"required": [name]}}}, {name: {}})
    assert "'required'" in cause
    assert len(cause) <= 200
    assert cause.isprintable()


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?!\.)(?!.*\.\.)[a-z.]+$", "a.b", "a..b"),
        (r"(?<!x)y", "ay", "xy"),
        (r"^(?<quote>['\"]).*\k<quote>$", "'a'", "'a\""),
        (r"^\p{Lu}\u{1F600}$", "É😀", "é😀"),
        (r"^[a-z]+$", "abc", "abc\n"),
        (r"^.{1,10000}$", "a" * 10000, "a" * 10001),
        (r"^[\w-\.]+@", "a-b.c@", "a b@"),
        (r"^{.*}$", "{a}", "a"),
        (r"\A(?P<x>a)\Z", "a", "ab"),
    ],
    ids=range(9),
)
def test_patterns_that_real_tools_use(pattern, good, bad):
    assert check_value({"pattern": pattern}, good) is None
    assert "fail 'pattern'" in check_value({"pattern": pattern}, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"v": {"items": [{"type": "string"}]}}}, ["a", 1], [1]),
        ({"properties": {"v": {"items": [{}], "additionalItems": False}}}, [1], [1, 2]),
        ({"properties": {"v": {"items": [{}], "unevaluatedItems": False}}}, [1], [1, 2]),
        ({"$schema": DRAFT7, "properties": {"v": {"items": [{"type": "string"}]}}}, ["a", 1], [1]),
        ({"$schema": DRAFT4, "properties": {"v": {"minimum": 1, "exclusiveMinimum": True}}}, 2, 1),
        ({"$defs": {"n": {"type": "null"}}, "properties": {"v": {"$ref": "#/$defs/n"}}}, None, 1),
        ({"type": "object", "properties": {"v": {"$ref": "#"}}}, {"v": {}}, {"v": 1}),
        ({"properties": {"v": {"$ref": DRAFT7}}}, {"type": "string"}, {"type": 1}),
        ({"$schema": DRAFT7, "properties": {"v": {"type": "string", "format": "regex"}}}, "(", 1),
    ],
)
def test_drafts_and_local_references(schema, good, bad):
    assert check(schema, {"v": good}) is None
    assert check(schema, {"v": bad}).startswith("the arguments fail")


def test_a_recursive_schema_reaches_the_default_depth_limit():
    schema = {"properties": {"v": {"anyOf": [{"type": "null"}, {"type": "object", "$ref": "#"}]}}}
    assert check(schema, json.loads('{"v":' * 128 + "null" + "}" * 128)) is None
    assert "anyOf" in check(schema, json.loads('{"v":' * 128 + "1" + "}" * 128))


@pytest.mark.parametrize(
    ("schema_json", "cause"),
    [
        (b"{", "not valid JSON"),
        (b'"\xff"', "not valid JSON"),
        (b'"{}"', "not an object"),
        (b'{"type": "text"}', "invalid at #/type"),
        (b'{"properties": {"a": {"pattern": "("}}}', "invalid at #/properties/a/pattern"),
        (b'{"pattern": "(a{9999}){9999}"}', "invalid at #/pattern"),
        (b'{"$ref": "#/$defs/gone"}', "not inside it: Pointer '/$defs/gone'"),
        (b'{"not":' * 5000 + b"{}" + b"}" * 5000, "cannot be applied"),
    ],
    ids=range(8),
)
def test_an_unusable_schema_fails_closed(schema_json, cause):
    assert cause in check_arguments(schema_json, "{}", 30)


def test_an_overflowing_number_does_not_pass_as_null():
    schema = b'{"additionalProperties": {"type": ["number", "null"], "maximum": 5}}'
    assert check_arguments(schema, '{"v": 1e999}', 30) == "a number is too large to check"


def outside_references(uri):
    base, name = uri.rsplit("/", 1)
    return [
        {"$ref": uri},
        {"$dynamicRef": uri},
        {"$schema": uri},
        {"$id": f"{base}/root.json", "$ref": name},
        {"$schema": DRAFT4, "id": f"{base}/root.json", "allOf": [{"$ref": name}]},
        {"allOf": [{"$id": "urn:inner", "$schema": DRAFT7, "allOf": [{"$ref": uri}]}]},
        {"items": [{}], "allOf": [{"$ref": uri}]},  # compiles only at the second, looser attempt
    ]


def test_never_fetches():
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        causes = [check(schema, {}, timeout=2) for schema in outside_references(uri)]
        check({"$id": uri, "allOf": [{"$id": "urn:inner", "$schema": uri + "2"}]}, {}, timeout=2)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert all("not inside it" in cause or "invalid" in cause for cause in causes)


def test_never_reads_a_file(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("{}")  # which would accept the arguments
    for schema in outside_references(path.as_uri()):
        cause = check(schema, {})
        assert "not inside it" in cause or "invalid" in cause


def doubling(keyword, leaf):
    levels = {f"n{level}": {keyword: [{"$ref": f"#/$defs/n{level + 1}"}] * 2} for level in range(60)}
    return {"$defs": {**levels, "n60": leaf}, "$ref": "#/$defs/n0"}


SLOW = r"^(?=a)(a|aa)+\1$"
BAIT = "a" * 80 + "!"
# Each key stays under the engine's own backtracking limit, so only the timeout can end this.
SLOW_CHECK = ({"patternProperties": {SLOW: {}}}, {f"{'a' * 22}!{n}": 1 for n in range(20000)})


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"v": {"pattern": "^(a+)+$"}}}, {"v": BAIT}),
        ({"properties": {"v": {"pattern": SLOW}}}, {"v": BAIT}),
        ({"properties": {"v": {"not": {"pattern": SLOW}}}}, {"v": BAIT}),
        ({"properties": {"v": {"$id": "urn:v", "$schema": DRAFT4, "pattern": SLOW}}}, {"v": BAIT}),
        ({"properties": {"v": {"pattern": r"(?=.*\d)(?=.*x)"}}}, {"v": "a" * 500_000}),
        ({"patternProperties": {SLOW: {}}, "additionalProperties": False}, {BAIT: 1}),
        ({"allOf": [{"patternProperties": {SLOW: {}}}], "unevaluatedProperties": False}, {BAIT: 1}),
        ({"propertyNames": {"pattern": SLOW}}, {BAIT: 1}),
        ({"properties": {"v": {"uniqueItems": True}}}, {"v": [{"n": n % 50000} for n in range(50001)]}),
        (doubling("anyOf", False), {}),
        ({**doubling("allOf", {}), "unevaluatedProperties": False}, {"v": 1}),
        ({"allOf": [{"$ref": "#"}, {"$ref": "#"}, False]}, {}),
    ],
)
def test_a_hostile_schema_is_refused_and_harms_no_later_check(schema, arguments):
    assert check(schema, arguments, timeout=0.3) is not None
    assert check({"type": "object"}, {}) is None


def test_an_overrun_ends_its_process():
    check({}, {})
    process = pool.idle[-1].process
    assert check(*SLOW_CHECK, timeout=0.2) == "checking the schema took more than 0.2 s"
    assert process.returncode is not None


@pytest.mark.skipif(sys.platform != "linux", reason="memory is bounded only on Linux")
def test_a_check_cannot_take_the_machines_memory():
    # Every branch's error holds its own copy of the value.
    cause = check_value({"anyOf": [{"const": n} for n in range(3000)]}, "a" * 1_000_000)
    assert "out of memory" in cause or "MemoryError" in cause


@pytest.mark.skipif(sys.platform != "linux", reason="memory is bounded only on Linux")
def test_a_process_that_has_grown_is_replaced():
    check({}, {})
    process = pool.idle[-1].process
    for first in range(0, 200, 10):
        assert check({"allOf": [{"pattern": rf"^\p{{L}}{{100}}{first + n}"} for n in range(10)]}, {}) is None
        if process.returncode is not None:
            return
    pytest.fail("the process was kept")


def test_a_process_is_reused_and_one_that_died_is_replaced():
    check({}, {})
    process = pool.idle[-1].process
    assert check({}, {}, timeout=float("inf")) is None
    assert pool.idle[-1].process is process
    process.kill()
    process.wait()
    assert check({}, {}) is None


def test_fails_closed_when_no_process_can_start(monkeypatch, tmp_path):
    pool.idle.clear()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert "could not start" in check({}, {})


def test_threads_get_their_own_answers():
    def verdict(number):
        return check({"required": [f"k{number % 7}"]}, {"k0": 1})

    with ThreadPoolExecutor(4) as threads:
        slow = threads.submit(check, *SLOW_CHECK, timeout=0.3)
        causes = list(threads.map(verdict, range(300)))
    assert "took more than" in slow.result()
    for number, cause in enumerate(causes):
        assert f"'k{number % 7}' is missing" in cause if number % 7 else cause is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_server_starts_its_own_process():
    output = run_python("""
import os
from guardmw.runtime.workers.schemas import check_arguments, pool
def checker_id():
    assert check_arguments(b"{}", "{}", 30) is None
    return pool.idle[-1].process.pid
before = checker_id()
if os.fork():
    os.wait()
print(checker_id() == before)
""")
    assert output.split() == ["False", "True"]


def test_the_cache_is_bounded_by_count_and_by_bytes():
    cache = schema_child.Validators()
    for number in range(schema_child.MAX_CACHED_SCHEMAS + 50):
        cache.check(b"{}", "{}")
        cache.check(b'{"minimum": %d}' % number, "{}")
    assert len(cache.compiled) == schema_child.MAX_CACHED_SCHEMAS
    assert b"{}" in cache.compiled
    for size in (900_000, 900_001, 900_002, 3_000_000):
        assert cache.check(b'{"title": "%s"}' % (b"a" * size), "{}") is None
        assert sum(map(len, cache.compiled)) <= schema_child.MAX_CACHED_BYTES


def test_a_missing_library_names_the_extra(monkeypatch):
    Settings(validate_arguments=True)
    monkeypatch.setitem(sys.modules, "jsonschema_rs", None)
    with pytest.raises(SettingsError, match=r"guardmw\[schema\]"):
        Settings(validate_arguments=True)


def test_imports_without_the_optional_packages():
    run_python("""
import sys
sys.modules.update(dict.fromkeys(["jsonschema_rs", "tiktoken", "tokenizers"]))
import guardmw.runtime.workers.schemas, guardmw.tokens
""")
