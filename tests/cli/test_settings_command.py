import json
import os
import sys
from pathlib import Path

import pytest

from guardmw import Settings
from guardmw.cli import main
from guardmw.settings import NAMES, variable


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv, **environment):
        monkeypatch.setattr(os, "environ", environment)
        return main(["settings", *argv]), *capsys.readouterr()

    return run


def test_every_setting_is_shown_with_its_source(command):
    Path("first").write_text("GUARDMW_FORMAT=hermes\nGUARDMW_MAX_DEPTH=3\nGUARDMW_RELEASE=reply\n")
    Path("second").write_text("guardmw_idle_timeout=90\nGUARDMW_RELEASE=Stream\nGUARDMW_ENDING=\n")
    argv = ["--env-file", "first", "--env-file", "second"]
    environment = {"GUARDMW_MAX_DEPTH": "9", "GUARDMW_FORMAT": "", "GUARDMW_MAX_EVENT_BYTES": "131072"}
    status, out, err = command(*argv, **environment)
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()[1:]}
    assert (status, err) == (0, "")
    assert list(rows) == [variable(name) for name in NAMES]
    assert rows["GUARDMW_FORMAT"] == ["hermes", "first"]
    assert rows["GUARDMW_RELEASE"] == ["stream", "second"]
    assert rows["GUARDMW_IDLE_TIMEOUT"] == ["90s", "second"]
    assert rows["GUARDMW_MAX_DEPTH"] == ["9", "environment"]
    assert rows["GUARDMW_MAX_EVENT_BYTES"] == ["128KiB", "environment"]
    assert rows["GUARDMW_ENDING"] == ["auto", "default"]
    assert rows["GUARDMW_REPAIR"] == ["off", "default"]  # as RELEASE is stream

    shown = json.loads(command(*argv, "--json", **environment)[1])
    assert shown["GUARDMW_FORMAT"] == {"value": "hermes", "source": "file", "file": "first"}
    assert shown["GUARDMW_MAX_DEPTH"] == {"value": "9", "source": "environment", "file": None}


@pytest.mark.parametrize(
    "given",
    [
        {},
        {
            "format": "Qwen*=qwen25, *llama*=off, tests.cli.test_replay:Shouting",
            "routes": "/api/ask=chat,/inbox/messages=OFF",
            "max_tool_call_bytes": "write_*=8.2 MB, big=off",
            "shadow": "depth, schema",
            "idle_timeout": "9ms",
            "total_timeout": "off",
            "allow_tools": "declared, search_*",
            "backend": "vllm",
        },
        {"shadow": "all", "format": "a*=hermes", "log_arguments": "yes"},
        {"shadow": "none", "max_tool_call_bytes": "off"},
    ],
)
def test_what_is_shown_reads_back(command, given):
    shown = json.loads(command("--json", **{variable(name): value for name, value in given.items()})[1])
    Path("again").write_text("".join(f"{name}={row['value']}\n" for name, row in shown.items()))
    assert command("--env-file", "again")[0] == 0
    assert Settings.from_env() == Settings(**given)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_bad_value_is_the_error_that_a_server_gives(command, flags):
    message = "guardmw settings: GUARDMW_MAX_DEPTH='1,5': expected a whole number above zero, or off\n"
    assert command(*flags, GUARDMW_MAX_DEPTH="1,5") == (2, "", message)


def test_the_tokenizer_must_load(command):
    Path("tokenizer.json").write_text("{}")
    status, out, err = command(GUARDMW_TOKENIZER="tokenizer.json")
    assert (status, out) == (2, "")
    assert "GUARDMW_TOKENIZER: cannot load the tokenizer 'tokenizer.json'" in err


def test_metrics_need_their_extra(command, monkeypatch):
    assert command(GUARDMW_METRICS="true")[0] == 0
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    status, _, err = command(GUARDMW_METRICS="true")
    assert status == 2
    assert "metrics extra" in err


def test_an_unknown_name_warns_once(command, records):
    assert command(GUARDMW_FORMATS="hermes")[0] == 0
    (record,) = records("guardmw.unknown_setting")
    assert "did you mean GUARDMW_FORMAT?" in record.detail


def test_a_value_cannot_control_the_terminal(command):
    assert "a\\x1b[2J" in command(GUARDMW_FORMAT="a\x1b[2J=hermes")[1]


@pytest.mark.parametrize(
    ("real", "denied"), [("", "drop,wipe"), ("off", "drop,wipe"), ("mail", "mail,drop,wipe")]
)
def test_denials_add_up_over_env_files_and_the_variable(command, real, denied):
    Path("first").write_text("guardmw_deny_tools=drop")
    Path("second").write_text("GUARDMW_DENY_TOOLS='wipe'")
    Path("third").write_text("GUARDMW_DENY_TOOLS=")
    argv = [f"--env-file={name}" for name in ("first", "second", "third")]
    shown = json.loads(command(*argv, "--json", GUARDMW_DENY_TOOLS=real)[1])
    assert shown["GUARDMW_DENY_TOOLS"]["value"] == denied
