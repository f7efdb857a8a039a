"""The rules of docs/architecture.md, and that the page agrees with the code."""

import ast
import json
import re

import pytest

import guardmw
from tests.reliability.offline import Offline
from tests.reliability.streams import request_in
from tests.servers import ROOT

PACKAGE = ROOT / "guardmw"
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
WIRE_FIELDS = {
    *("choices", "delta", "finish_reason", "tool_calls", "function_call", "reasoning_content", "logprobs"),
    *("content_block", "stop_reason", "partial_json", "input_schema", "output_index", "sequence_number"),
    *("messages", "tool_choice", "stream_options", "usage", "content", "function"),
}


def section(heading):
    return PAGE.split(f"# {heading}\n")[1].split("\n#")[0]


def table(heading):
    """The names in each cell of each row."""
    rows = [line for line in section(heading).splitlines() if line.startswith("| `")]
    return [[re.findall(r"`(.+?)`", cell) for cell in row.split("|")[1:-1]] for row in rows]


LAYERS = [name.removesuffix("/") for row in table("Layers") for name in row[0]]


def nodes(*layers):
    """Each node of these layers, with the name of its file."""
    for layer in layers:
        files = [PACKAGE / layer] if layer.endswith(".py") else list((PACKAGE / layer).rglob("*.py"))
        assert files
        for file in files:
            name = file.relative_to(PACKAGE).as_posix()
            yield from ((name, node) for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))


def imports(*layers):
    """Each file, with the full name of something that it imports."""
    for file, node in nodes(*layers):
        if isinstance(node, ast.Import):
            yield from ((file, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def layer_of(name):
    """None for a name from outside the package."""
    package, _, rest = name.partition(".")
    module = rest.partition(".")[0]
    if package != "guardmw":
        return None
    return next((layer for layer in (module, f"{module}.py") if layer in LAYERS), "__init__.py")


def test_the_page_lists_every_layer():
    assert sorted(LAYERS) == sorted({file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")})


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    assert [(file, name) for file, name in imports(layer) if layer_of(name) in above] == []


def test_the_shell_does_not_reach_into_the_core():
    used = {node.attr for _, node in nodes("asgi") if isinstance(node, ast.Attribute)}
    assert "reply" in used and not used & {"guard", "steps", "check", "violate"}


def test_the_scripted_model_shares_no_code_with_the_guard():
    assert {layer_of(name) for _, name in imports("testing")} == {None, "testing"}


def test_the_core_and_what_it_calls_never_wait():
    layers = ("core", "dialects", "parsers", "wire")
    waits = ast.Await | ast.AsyncFunctionDef
    assert [file for file, node in nodes(*layers) if isinstance(node, waits)] == []
    modules = {name.partition(".")[0] for _, name in imports(*layers)}
    assert not modules & {"anyio", "asyncio", "trio", "subprocess", "threading", "socket", "starlette"}


def test_the_core_reads_no_clock_and_writes_no_record():
    names = {name for _, name in imports("core")}
    assert not {name.partition(".")[0] for name in names} & {"time", "datetime", "logging", "structlog"}
    assert "telemetry" not in map(layer_of, names)


def test_the_shell_runs_on_any_event_loop():
    modules = {name.partition(".")[0] for _, name in imports("asgi", "runtime")}
    assert not modules & {"asyncio", "trio"}


def test_only_the_dialects_know_the_wire():
    # The scripted model and the commands play a server or a client, so they write requests and replies.
    layers = [layer for layer in LAYERS if layer not in ("dialects", "testing", "cli")]
    found = {
        (file, node.value)
        for file, node in nodes(*layers)
        if isinstance(node, ast.Constant) and node.value in WIRE_FIELDS
    }
    # These name the models' own markers, and the fields of a checkpoint's template.
    exempt = ("parsers/table.py", "parsers/prompting.py", "parsers/response_template.py")
    assert {(file, field) for file, field in found if file not in exempt} == set()


def test_the_traced_call_gives_the_bytes_on_the_page():
    def masked(text):
        return re.sub(r"call_[0-9a-f]{24}", "call_", text)

    trace = re.findall(
        r"^\d app +(.*)\n +client +(.*)$", section("One call, from bytes to bytes"), re.MULTILINE
    )
    assert len(trace) == 6
    reply = Offline("chat", request_in("chat"), guardmw.Settings(format="hermes"))
    for sent, received in trace:
        expected = {"(the same bytes)": f"{sent}\n\n", "(nothing)": ""}.get(received, f"{received}\n\n")
        assert masked(reply.feed(f"{sent}\n\n".encode()).decode()) == masked(expected)


def test_the_traced_retry_goes_as_the_page_says():
    pattern = r"^\d (app|shell) +(.*)\n(?: +client +(.*)\n)? +state +(.*)$"
    trace = re.findall(pattern, section("One retry"), re.MULTILINE)
    assert len(trace) == 8
    reply = Offline("chat", request_in("chat"), guardmw.Settings(retries=2))
    for actor, sent, received, state in trace:
        if actor == "shell":
            assert reply.ask_again()["messages"] == json.loads(sent)
        else:
            data = reply.close() if sent == "(the end of the body)" else reply.feed(f"{sent}\n\n".encode())
            expected = {"(the same bytes)": f"{sent}\n\n", "(nothing)": ""}.get(received, f"{received}\n\n")
            assert data.decode() == expected
        assert reply.reply.state.name == state


def test_contributing_names_every_make_target():
    [targets] = re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`make ([\w-]+)`", page)) == set(targets.split())
