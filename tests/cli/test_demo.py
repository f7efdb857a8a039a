"""`guardmw demo`, and what all commands share."""

import os
import re
import subprocess
import sys

import pytest

from guardmw.cli import env_file, main
from guardmw.cli.demo import naive
from guardmw.cli.terminal import CommandError
from tests.thinning import thinned


def run(*command, **env):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GUARDMW_")}
    return subprocess.run(
        [sys.executable, *command], env=inherited | env, capture_output=True, encoding="utf-8", timeout=120
    )


def test_the_demo_shows_each_scene_both_ways():
    result = run("-W", "error", "-m", "guardmw.cli", "demo", COLUMNS="110", PYTHONIOENCODING="utf-8")
    assert (result.returncode, result.stderr) == (0, "")
    rows = [[line.split("│") for line in row.splitlines() if "│" in line] for row in result.stdout.split("├")]
    header, healthy, sloppy, broken, oversized, stall, backtracking = (
        [" ".join(line[column].strip() for line in row) for column in (2, 3)] for row in rows
    )
    assert header == ["Without guardmw", "With guardmw"]
    assert all("characters of text" in cells[0] for cells in (sloppy, broken))
    assert "the agent stops" in broken[0] and "the agent went on" in broken[1]
    for cell in [*healthy, sloppy[1], broken[1]]:
        assert re.search(r'get_weather {"city": ?"Paris"}', cell)
        assert ("trip" in cell) == (cell is broken[1])
    assert "KiB got through" in oversized[0]
    assert "trip: tool_call_bytes" in oversized[1]
    assert "agent gave up" in stall[0]
    assert "trip: idle_timeout" in stall[1]
    assert "all streams froze" in backtracking[0]
    assert re.search(r'plot {"y0": ?0}', backtracking[1]) and backtracking[1].count("trip") == 1
    assert all(re.match(r"[\d.]+ m?s, ", cell) for cell in healthy + oversized + stall + backtracking)


def test_the_naive_parser_is_a_working_parser():
    [call] = naive.parse('[plot(x=1, label="a, b")]')["tool_calls"]
    assert call["function"] == {"name": "plot", "arguments": '{"x": 1, "label": "a, b"}'}
    assert naive.parse("[see below]") == {"content": "[see below]"}


@pytest.mark.parametrize("package", ["uvicorn", "aiohttp"])
@pytest.mark.parametrize("argv", [["demo"], ["serve", "--upstream", "http://127.0.0.1:1"]])
@thinned
def test_a_missing_extra_is_named(package, argv):
    code = (
        f"import sys; sys.modules[{package!r}] = None; from guardmw.cli import main; sys.exit(main({argv}))"
    )
    result = run("-c", code)
    assert result.returncode == 2
    assert f"{package} is missing" in result.stderr
    assert "`server` extra" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    return os.environ


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_env_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    text = "GUARDMW_FORMAT=hermes\n\n# note\nexport GUARDMW_IDLE_TIMEOUT = '5m' # x\nGUARDMW_DENY_TOOLS=é*\n"
    path = tmp_path / ".env"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert env_file.read(path) == {
        "GUARDMW_FORMAT": "hermes",
        "GUARDMW_IDLE_TIMEOUT": "5m",
        "GUARDMW_DENY_TOOLS": "é*",
    }


def test_the_environment_wins_and_then_the_later_file(tmp_path, environ):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("SET=first\nEMPTY=first\nBOTH=first\n")
    second.write_text("SET=second\nBOTH=second\n")
    environ.update(SET="real", EMPTY="")
    assert env_file.load([first, second], os.environ) == {"EMPTY": first, "BOTH": second}
    assert [environ[name] for name in ("SET", "EMPTY", "BOTH")] == ["real", "first", "second"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A=1\n\nGUARDMW_MAX_DEPTH: 8\n", "line 3: expected NAME=value"),
        (b"GUARDMW_METRICS\n", "line 1: expected NAME=value"),
        (b"A=1\nB='open\n", "line 2: expected NAME=value"),
        (b"AAAA=\0\n", "line 1: expected NAME=value"),
        (b"A=caf\xe9\n", "not UTF-8 or UTF-16"),
    ],
)
def test_a_bad_env_file_is_refused(tmp_path, content, message):
    path = tmp_path / ".env"
    path.write_bytes(content)
    with pytest.raises(CommandError, match=message):
        env_file.read(path)


def test_a_missing_env_file_is_one_line(tmp_path, capsys, environ):
    assert main(["demo", "--env-file", str(tmp_path / "absent")]) == 2
    assert (
        capsys.readouterr().err
        == f"guardmw demo: cannot read {tmp_path / 'absent'}: No such file or directory\n"
    )


def test_a_bad_setting_in_an_env_file_is_named(tmp_path, capsys, environ):
    path = tmp_path / ".env"
    path.write_text("GUARDMW_MAX_DEPTH=-1\n")
    assert main(["demo", "--env-file", str(path)]) == 2
    assert "GUARDMW_MAX_DEPTH" in capsys.readouterr().err
