"""Where a trip's record goes under each set-up of logging. Each has a process, as that set-up is global."""

import re

import pytest

from tests.project.forking import forking_python

IMPORTS = """
import logging, sys
import structlog
from starlette.testclient import TestClient
from guardmw import GuardMiddleware
from guardmw.testing import Call, ScriptedModel
"""
PROGRAM = """
def to_stdout(**options):
    logging.basicConfig(stream=sys.stdout, format="host %(levelname)s %(message)s", **options)

def structlog_as_json(factory):
    structlog.configure(processors=[structlog.processors.JSONRenderer()], logger_factory=factory)

root, ours = logging.getLogger(), logging.getLogger("guardmw")
app = GuardMiddleware(ScriptedModel(Call("rm", "{}")), deny_tools="rm")
SET_UP
before = root.level, ours.level, list(root.handlers), list(ours.handlers)
TestClient(app).post("/v1/chat/completions", json={"model": "m", "messages": []})
assert before == (root.level, ours.level, root.handlers, ours.handlers)
"""
STAMPED = r'\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} WARNING guardmw\.trip reason="tool_denied" .*'


@pytest.fixture(scope="module")
def lines_after():
    """A function that gives the lines which one trip leaves on stdout, and on stderr."""
    with forking_python(IMPORTS) as run:
        yield lambda set_up: tuple(map(str.splitlines, run(IMPORTS + PROGRAM.replace("SET_UP", set_up))))


@pytest.mark.parametrize(
    "set_up",
    [
        "pass",
        "root.setLevel('ERROR')",
        "to_stdout(level='ERROR')",
        "to_stdout(); root.handlers[0].setLevel('ERROR')",
        "to_stdout(level='ERROR'); structlog_as_json(structlog.stdlib.LoggerFactory())",
    ],
)
def test_a_trip_that_no_handler_would_get_goes_to_stderr(lines_after, set_up):
    stdout, [line] = lines_after(set_up)
    assert re.fullmatch(STAMPED, line)
    assert stdout == []


@pytest.mark.parametrize(
    ("set_up", "start"),
    [
        ("to_stdout()", "host WARNING guardmw.trip"),
        ("to_stdout(level='ERROR'); ours.setLevel('WARNING')", "host WARNING guardmw.trip"),
        ("ours.addHandler(logging.StreamHandler(sys.stdout))", "guardmw.trip"),
        ("to_stdout(); structlog_as_json(structlog.stdlib.LoggerFactory())", "host WARNING {"),
        ("root.setLevel('ERROR'); structlog_as_json(structlog.PrintLoggerFactory())", "{"),
    ],
)
def test_a_host_that_listens_gets_the_only_copy(lines_after, set_up, start):
    stdout, stderr = lines_after(set_up)
    [line] = [line for line in stdout if "guardmw.reply" not in line]
    assert line.startswith(start) and "tool_denied" in line
    assert stderr == []


@pytest.mark.parametrize(
    ("set_up", "events"),
    [
        ("to_stdout(level='INFO')", ["trip", "reply"]),
        ("to_stdout(level='INFO'); root.handlers[0].setLevel('WARNING')", ["trip"]),
    ],
)
def test_only_a_host_that_asks_for_info_gets_a_record_of_each_reply(lines_after, set_up, events):
    stdout, stderr = lines_after(set_up)
    assert (re.findall(r"guardmw\.(\w+)", "\n".join(stdout)), stderr) == (events, [])


@pytest.mark.parametrize(
    "set_up",
    [
        "ours.setLevel('ERROR')",
        "ours.addHandler(logging.NullHandler())",
        "root.setLevel('ERROR'); ours.addFilter(lambda record: False)",
        "root.setLevel('ERROR'); ours.disabled = True",
        "root.setLevel('ERROR'); logging.disable()",
    ],
)
def test_a_host_can_silence_the_guard(lines_after, set_up):
    assert lines_after(set_up) == ([], [])
