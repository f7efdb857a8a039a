"""The config file, and its profiles."""

import json
import re

import pytest
from prometheus_client import REGISTRY

from guardmw import GuardMiddleware, Settings, SettingsError
from guardmw.cli import main
from guardmw.testing import Call, ScriptedModel
from tests.harness import DATA, chat_request, guard

RM = ScriptedModel(Call("rm", {}))


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "guardmw.toml").write_bytes(text.encode(encoding))
        return path

    return save


@pytest.fixture
def shown(capsys):
    def shown(config, *options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GUARDMW_CONFIG", str(config))
            assert main(["settings", "--json", *options]) == 0
        rows = json.loads(capsys.readouterr().out)
        return {name.removeprefix("GUARDMW_"): (row["value"], row["source"]) for name, row in rows.items()}

    return shown


def test_a_stored_file_still_opens(shown):
    """Users keep such files. Never edit this one: add another."""
    path = DATA / "stored" / "config-1.toml"
    settings = Settings.from_env(config=path)
    assert (settings.idle_timeout, settings.retries, settings.max_tool_calls) == (90, 2, None)
    assert (settings.deny_tools, settings.upstream) == (("shell", "delete_*"), "http://127.0.0.1:8000")
    assert dict(settings.max_tool_call_bytes) == {"write_*": 4 << 20, "*": 64 << 10}
    thinking, other = shown(path, "--model", "Qwen3-30B-Thinking"), shown(path, "--model", "qwen2.5-7b")
    assert (thinking["REASONING"], thinking["IDLE_TIMEOUT"][1]) == (("split", "profile"), "profile")
    assert (other["FORMAT"], other["REASONING"]) == (("hermes", "profile"), ("keep", "default"))


@pytest.mark.parametrize(
    ("top", "profile", "rows"),
    [
        ("", 'release = "stream"', [("syntax,types,names", "default"), ("off", "default")]),
        ('release = "stream"', 'release = "call"', [("off", "default"), ("syntax,types,names", "default")]),
        ('repair = "syntax"', 'release = "stream"', [("syntax", "config")] * 2),
    ],
)
def test_repair_follows_a_profiles_release_unless_it_is_set(save, shown, top, profile, rows):
    path = save(f"{top}\n[models.m]\n{profile}")
    assert [shown(path)["REPAIR"], shown(path, "--model", "m")["REPAIR"]] == rows


def test_what_wins(save, shown, monkeypatch):
    path = save('max_depth = 1\nmax_tool_calls = 1\nmax_request_tools = 1\n[models."m"]\nmax_tool_calls = 4')
    monkeypatch.setenv("GUARDMW_MAX_TOOL_CALLS", "2")
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "2")
    rows = shown(path, "--model", "m")
    assert [
        rows[name] for name in ("MAX_IDENTICAL_CALLS", "MAX_REQUEST_TOOLS", "MAX_DEPTH", "MAX_TOOL_CALLS")
    ] == [
        ("16", "default"),
        ("1", "config"),
        ("2", "environment"),
        ("4", "profile"),
    ]
    app, keywords = ScriptedModel(*(Call("ls", {"n": n}) for n in range(9))), {"max_tool_calls": 3}
    requests = [chat_request(model=model, tools=[]) for model in ("other", "m")]
    assert [guard(app, request, config=path, **keywords).trips[0].limit for request in requests] == [3, 4]


def test_the_first_table_that_matches_is_the_only_one(save):
    path = save('[models."a*"]\nmax_depth = 9\n[models."*"]\ndeny_tools = ["rm"]')
    reasons = [guard(RM, chat_request(model=model), config=path).reasons for model in ("A1", "b", None)]
    assert reasons == [[], ["tool_denied"], ["tool_denied"]]


def test_a_table_can_switch_the_guard_off(save, records):
    path = save('deny_tools = "rm"\n[models."trusted"]\nenabled = false')
    assert guard(RM, chat_request(model="trusted"), config=path).chat.calls == [("rm", {})]
    assert not records("guardmw.unguarded")


def test_metrics_are_labelled_with_the_tables_name_and_never_the_clients(save):
    path, labels = save('[models."qwen*"]\ndeny_tools = "rm"'), {"dialect": "chat", "profile": "qwen*"}
    before = REGISTRY.get_sample_value("guardmw_streams_total", labels) or 0
    guard(RM, chat_request(model="qwen-of-the-client"), config=path, metrics=True)
    assert REGISTRY.get_sample_value("guardmw_streams_total", labels) == before + 1
    assert REGISTRY.get_sample_value(
        "guardmw_trips_total", {**labels, "reason": "tool_denied", "enforced": "true"}
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('deny_tools = ["a", "b"]', "utf-8-sig"),
        ('deny_tools = ["a", "b"]', "utf-16"),
        ('# ours\r\ndeny_tools = [\r\n"a",\r\n"b"]\r\n', "utf-8"),
        ('DENY_TOOLS = "a,b"', "utf-8"),
        ('GUARDMW_DENY_TOOLS = "a, b"', "utf-8"),
        ('deny-tools = "a,b"\nallow_tools = ""', "utf-8"),
    ],
)
def test_files_as_people_save_them(save, text, encoding):
    assert Settings.from_env(config=save(text, encoding)).deny_tools == ("a", "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("idle_timeout = 90s", "it is not TOML: .*line 1.*in quotes"),
        ("max_depth =\xa01", r"column 12\), at '\\xa0'"),
        ("[models.qwen*]", "glob in quotes"),
        ('capture_dir = "C:\\Users"\nmax_depth = 1', "single quotes"),
        ('capture_dir = "C:\\temp"', "single quotes"),
        pytest.param("deny_tools = " + "[" * 5000, "nested too deeply", id="arrays"),
        pytest.param("deny_tools" + ".a" * 1200 + " = 1", "(nested too deeply|expected tool)", id="keys"),
        ("port = 80", "guardmw serve --port"),
        ('[models."m"]\nmax_request_bytes = "off"', "can only be lowered"),
        ("idle_timout = 9", "idle_timout is not a setting.*idle_timeout"),
        ('idle_timeout = "soon"', "idle_timeout = 'soon': expected"),
        ('deny_tools = \'["a", "b"]\'', "expected tool names or globs with commas between them"),
        ("max_tool_calls = true", "max_tool_calls = True: expected"),
        ("max_depth = 1979-05-27", "max_depth = .*: expected"),
        ("max_depth = 1\nMAX_DEPTH = 2", "MAX_DEPTH is set twice"),
        ('config = "other.toml"', "cannot name another"),
        ("[guardmw]\nmax_depth = 1", r'the only tables are .*\[models."qwen\*"\]'),
        ("[[models]]\nmax_depth = 1", "models may hold only tables"),
        ("[models.qwen2.5]\nmax_depth = 1", r'in quotes, as in \[models."qwen2.5"\]'),
        ('[models."m"]\nmax_workers = 1', r'\[models."m"\] max_workers cannot vary by model'),
        ('[models."m"]\nformat = "hermse"', r'\[models."m"\] format = .*hermes'),
        ('[models."m"]\nmax_prompt_tokens = 1', r'\[models."m"\]: .*needs GUARDMW_TOKENIZER'),
        ('enabled = false\n[models."m"]\nenabled = true', "can only be switched off"),
    ],
)
def test_a_bad_file_is_explained(save, text, message):
    path = save(text)
    with pytest.raises(SettingsError, match=f"{re.escape(str(path))}: .*{message}"):
        GuardMiddleware(RM, config=path)


@pytest.mark.parametrize("name", ["absent.toml", ".", "x" * 300])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(SettingsError, match=f"GUARDMW_CONFIG: .*{re.escape(str(tmp_path))}"):
        GuardMiddleware(RM, config=tmp_path / name)
