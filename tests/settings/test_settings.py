import math
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace
from datetime import timedelta
from pathlib import Path

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from guardmw import Reason, Settings, SettingsError
from guardmw.parsers.registry import find_format
from guardmw.settings import NAMES, parser_for, shadows_all, spell, variable
from guardmw.testing import ScriptedModel
from guardmw.tokens import Tokenizer
from guardmw.violations import FATAL
from tests.servers import ROOT, serve
from tests.settings.apps import added
from tests.thinning import thinned


class Parser:
    def feed(self, text):
        return []

    def close(self):
        return []


HERMES, LLAMA = find_format("hermes"), find_format("llama3_json")
TOKENIZER = Tokenizer(len)
MIB = 2**20

# A setting, what it reads as, and the spellings that give that.
ACCEPTED = [
    ("max_event_bytes", 131072, ["131072", "128KiB", " 128 kib ", '"128KiB"', "“128KiB”", "131072B", 131072]),
    ("max_event_bytes", 10**6, ["1 MB", "1\xa0MB", "1000kb", ".001GB", 1e6]),
    ("max_event_bytes", 8_200_000, ["8.2 MB"]),
    ("max_event_bytes", 1126, ["1.1KiB"]),
    ("max_event_bytes", None, ["off", "OFF", "'off'", None]),
    ("max_depth", 7, ["7", "007", 7, 7.0]),
    ("max_depth", 2**53 + 1, [str(2**53 + 1)]),
    ("max_depth", None, ["off", None]),
    ("max_workers", 2, ["2", 2]),
    ("idle_timeout", 90.0, ["90", "90s", "90 sec", "1.5m", "1.5 MIN", "0.025h", 90, timedelta(seconds=90)]),
    ("idle_timeout", 0.009, ["9ms", ".009", 0.009]),
    ("idle_timeout", None, ["off", None]),
    ("log_arguments", True, ["true", "TRUE", "1", "yes", "on", True, 1]),
    ("enabled", False, ["false", "0", "No", "off", False]),
    ("release", "reply", ["reply", " Reply "]),
    ("backend", "vllm", ["vLLM"]),
    ("backend", None, ["none", "off", None]),
    ("format", (("*", HERMES),), ["hermes", "Hermes", "qwen25", HERMES]),
    ("format", (("*", None),), ["none", "off", None]),
    ("format", (("*", Parser),), [f"{__name__}:Parser", Parser]),
    ("format", (("Q*", HERMES), ("*", LLAMA)), ["llama3_json, Q* = hermes", {"*": LLAMA, "Q*": "hermes"}]),
    ("max_tool_call_bytes", (("w*", 4 * MIB), ("*", 65536)), ["64KiB,w*=4MiB", "w*=4MiB,64KiB,"]),
    ("max_tool_call_bytes", (("w*", None), ("*", MIB)), ["w*=off", {"w*": None}]),
    ("routes", (("/a", "chat"), ("/b", "off")), ["/a=chat, /b=Off", {"/a": "chat", "/b": "off"}]),
    ("allow_tools", ("declared", "a_*"), ["declared,a_*", "'declared', 'a_*'", ["declared", "a_*"]]),
    ("allow_tools", None, ["off", None]),
    ("shadow", {Reason.DEPTH, Reason.SCHEMA}, ["depth,schema", "Schema, DEPTH", [Reason.DEPTH, "schema"]]),
    ("shadow", set(), ["none", "off", None, []]),
    ("shadow", set(Reason), ["all", "ALL"]),
    ("tokenizer", "hf:Qwen/Qwen3-8B", ["hf:Qwen/Qwen3-8B", "HF: Qwen/Qwen3-8B"]),
    ("tokenizer", "a.json", ["a.json", Path("a.json")]),
    ("tokenizer", None, ["none", "off", None]),
]
ONLY_IN_PYTHON = [("tokenizer", len), ("tokenizer", TOKENIZER), ("allow_tools", ())]

NOT_NUMBERS = [
    "0",
    "-1",
    "1,5",
    "1e3",
    "nan",
    "inf",
    "ten",
    "١",
    "9" * 30,
    0,
    -1,
    True,
    math.nan,
    10**400,
    [1],
]
# A setting, part of the message, and the values that get it.
REFUSED = [
    ("max_event_bytes", "128KiB", [*NOT_NUMBERS, "1.000", "1M", "5s", "0.0001KB", 1.5]),
    ("max_depth", "whole number", [*NOT_NUMBERS, "1.5", "1KiB", 1.5]),
    ("max_workers", "whole number", [*NOT_NUMBERS, "off", None]),
    ("idle_timeout", "250ms", [*NOT_NUMBERS, "0ms", "1d", "1m30s", timedelta(0)]),
    ("max_tool_call_bytes", "write_*=4MiB", ["0", "1,5", "a=1,500", "a=1,5MiB", "=1", "a=", "a=1,A=2", ","]),
    ("metrics", "true or false", ["maybe", "2", None]),
    ("release", "did you mean stream?", ["streem"]),
    ("backend", "vllm", ["sglang"]),
    ("format", "did you mean 'hermes'?", ["hermez", "a*=hermez"]),
    ("format", "cannot import", ["no_such_module:Parser", "json:NoSuchClass"]),
    ("format", "feed() and close()", ["json:loads", dict, 5]),
    ("format", "one value", ["hermes,pythonic"]),
    ("routes", "begin with a slash", ["chat", "api=chat"]),
    ("routes", "did you mean chat?", ["/a=chatt"]),
    ("deny_tools", "commas between", ["rm ls", "rm;ls", '["rm","ls"]', ",", [1]]),
    ("shadow", "did you mean repetition?", ["repitition"]),
    ("shadow", "expected all, none", ["all,depth", "none,depth"]),
    ("tokenizer", "tiktoken:NAME", [5]),
]


@pytest.mark.parametrize(("name", "expected", "spellings"), ACCEPTED)
def test_accepted_spellings(name, expected, spellings, monkeypatch):
    for spelling in spellings:
        settings = Settings(**{name: spelling})
        assert getattr(settings, name) == expected
        assert replace(settings) == settings
        assert Settings(**{name: spell(name, getattr(settings, name))}) == settings
        if isinstance(spelling, str):
            monkeypatch.setenv(variable(name), spelling)
            assert Settings.from_env() == settings


@pytest.mark.parametrize(("name", "value"), ONLY_IN_PYTHON)
def test_python_values_survive_replace(name, value):
    assert getattr(replace(Settings(**{name: value}), max_depth="3"), name) == value


@pytest.mark.parametrize(("name", "hint", "values"), REFUSED)
def test_a_bad_value_names_the_variable_and_what_it_accepts(name, hint, values):
    for value in values:
        with pytest.raises(SettingsError) as caught:
            Settings(**{name: value})
        assert str(caught.value).startswith(f"{variable(name)}=")
        assert hint in str(caught.value)


@given(st.integers(1, 2**62), st.floats(1e-9, 1e18))
def test_any_size_and_time_is_spelled_exactly(size, seconds):
    settings = Settings(max_event_bytes=spell("max_event_bytes", size), heartbeat=spell("heartbeat", seconds))
    assert (settings.max_event_bytes, settings.heartbeat) == (size, seconds)


def test_settings_are_frozen_and_ignore_the_environment(monkeypatch):
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "3")
    assert Settings().max_depth == 128
    with pytest.raises(FrozenInstanceError):
        Settings().max_depth = 3


def test_a_keyword_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "bad, and never read")
    monkeypatch.setenv("GUARDMW_MAX_TOOL_CALLS", "3")
    assert Settings.from_env(max_depth=5) == Settings(max_depth=5, max_tool_calls=3)
    assert Settings.from_env(max_depth=None).max_depth is None


@pytest.mark.parametrize("empty", ["", "  ", '""', "' '"])
def test_empty_means_unset(empty, monkeypatch):
    for name in NAMES:
        monkeypatch.setenv(variable(name), empty)
    assert Settings.from_env() == Settings(**dict.fromkeys(NAMES, empty)) == Settings()
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "3")
    assert Settings.from_env(max_depth=empty).max_depth == 3


def test_the_upper_case_variable_wins(monkeypatch):
    monkeypatch.setenv("guardmw_max_depth", "3")
    assert Settings.from_env().max_depth == 3
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "4")
    assert Settings.from_env().max_depth == 4


def test_an_unknown_variable_warns_and_an_unknown_keyword_fails(monkeypatch, records):
    with pytest.raises(SettingsError, match=r"no setting idle_timout \(did you mean idle_timeout\?\)"):
        Settings.from_env(idle_timout=5)
    monkeypatch.setenv("GUARDMW_IDLE_TIMOUT", "5")
    assert Settings.from_env() == Settings()
    (record,) = records("guardmw.unknown_setting")
    assert record.detail == "GUARDMW_IDLE_TIMOUT is not a setting (did you mean GUARDMW_IDLE_TIMEOUT?)"


def test_the_first_glob_that_matches_chooses_the_format():
    settings = Settings(format="qwen*=hermes,*=none,*3*=llama3_json")
    assert [parser_for(settings, name) for name in ("Qwen3", "llama3", "x", None)] == [
        HERMES,
        LLAMA,
        None,
        None,
    ]


@pytest.mark.parametrize("reason", Reason)
def test_only_some_reasons_can_be_shadowed_alone(reason):
    if reason in FATAL:
        with pytest.raises(SettingsError, match=f"{reason} cannot be shadowed alone"):
            Settings(shadow=f"repetition,{reason}")
    else:
        assert Settings(shadow=reason.value).shadow == {reason}


def test_only_all_leaves_replies_unchanged():
    assert shadows_all(Settings(shadow="all"))
    assert not shadows_all(Settings(shadow=set(Reason) - FATAL))


@pytest.mark.parametrize("budget", ["max_prompt_tokens", "max_completion_tokens"])
def test_a_budget_needs_a_tokenizer(budget):
    with pytest.raises(SettingsError, match=f"{variable(budget)} needs GUARDMW_TOKENIZER"):
        Settings(**{budget: 10})
    assert getattr(Settings(**{budget: 10}, tokenizer=len), budget) == 10


def test_a_process_needs_a_parser_that_it_can_import():
    class Local(Parser):
        pass

    assert Settings(format=Parser, offload="process").offload == "process"
    with pytest.raises(SettingsError, match="top level of a module"):
        Settings(format=Local, offload="process")


@pytest.mark.parametrize("factory", ["wrapped", "added"])
@pytest.mark.parametrize(
    ("name", "value"), [("GUARDMW_MAX_DEPTH", "-1"), ("GUARDMW_TOKENIZER", "absent.json")]
)
@thinned
def test_a_bad_value_stops_uvicorn(factory, name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    argv = [sys.executable, "-m", "uvicorn", "--factory", f"tests.settings.apps:{factory}", "--port", "0"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert name in done.stderr
    assert "Uvicorn running" not in done.stderr


def test_a_bad_value_stops_a_test_client(monkeypatch):
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "-1")
    with pytest.raises(SettingsError, match="GUARDMW_MAX_DEPTH"), TestClient(added()):
        pass


@pytest.mark.parametrize(("value", "status", "replies"), [("5", 200, 1), ("-1", 500, 0)])
def test_without_a_lifespan_a_bad_value_is_never_served(value, status, replies, monkeypatch, records):
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", value)
    model = ScriptedModel("Hi")
    with serve(added(model), lifespan="off") as url:
        response = httpx2.post(f"{url}/chat/completions", json={"messages": []}, trust_env=False)
    assert (response.status_code, len(model.replies)) == (status, replies)
    assert len(records("guardmw.bad_settings")) == 1 - replies


def test_the_defaults_help_an_agent_to_finish():
    settings = Settings()
    assert (settings.ending, settings.shadow) == ("auto", set())
    assert settings.repair == {"syntax", "types", "names"}


def test_repair_follows_release_unless_it_is_set():
    default = Settings().repair
    streaming = Settings(release="stream")
    assert not streaming.repair and not Settings(release="stream", repair="").repair
    assert not replace(Settings(), release="stream").repair and not replace(streaming, max_depth=3).repair
    assert replace(streaming, release="reply").repair == default
    for chosen in ("syntax,types,names", {*default}):
        assert replace(Settings(repair=chosen), release="stream").repair == default
    assert not replace(Settings(release="stream", repair="off"), release="call").repair
