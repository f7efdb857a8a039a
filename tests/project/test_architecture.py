"""The rules of docs/architecture.md."""

import ast

import pytest

import guardmw
from tests.servers import ROOT

PACKAGE = ROOT / "guardmw"
WIRE_FIELDS = {
    *("choices", "delta", "finish_reason", "tool_calls", "function_call", "reasoning_content", "logprobs"),
    *("content_block", "stop_reason", "partial_json", "input_schema", "output_index", "sequence_number"),
    *("messages", "tool_choice", "stream_options", "usage", "content", "function"),
}


def nodes(*places):
    files = [file for place in places for file in PACKAGE.glob(place)]
    assert len(files) >= len(places)
    return [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]


def imports(*places):
    modules = {node.module for _, node in nodes(*places) if isinstance(node, ast.ImportFrom)}
    return modules | {
        name.name for _, node in nodes(*places) if isinstance(node, ast.Import) for name in node.names
    }


def test_only_the_dialects_know_the_wire():
    found = {
        (file.name, node.value)
        for file, node in nodes("guard/**/*.py", "asgi/*.py", "parsers/**/*.py", "reply/*.py", "sse.py")
        if isinstance(node, ast.Constant) and node.value in WIRE_FIELDS
    }
    assert {name for name, _ in found} <= {"table.py"}  # whose words are the models' own markers


def test_the_core_never_waits():
    core = ("guard/*.py", "parsers/**/*.py", "dialects/**/*.py", "reply/*.py", "sse.py")
    assert not [file for file, node in nodes(*core) if isinstance(node, ast.Await | ast.AsyncFunctionDef)]
    assert not [name for name in imports(*core) if name.startswith(("anyio", "guardmw.asgi", "guardmw.cli"))]


@pytest.mark.parametrize(
    ("place", "forbidden"),
    [
        ("asgi/*.py", ("asyncio", "trio", "guardmw.cli")),
        ("testing/**/*.py", ("guardmw.dialects", "guardmw.guard", "guardmw.parsers")),
    ],
)
def test_imports_point_one_way(place, forbidden):
    assert not [name for name in imports(place) if name.startswith(forbidden)]


def test_every_public_name_is_documented():
    docs = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in guardmw.__all__ if name not in docs] == []
