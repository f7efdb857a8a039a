"""No source of settings lifts another's denials, and a list that would match nothing is refused."""

import re

import pytest

from guardmw import Settings, SettingsError
from guardmw.settings import Sources, with_policy_of
from guardmw.settings.profiles import Profiles
from guardmw.testing import Call, ScriptedModel
from tests.harness import chat_request, guard


@pytest.fixture
def config(tmp_path):
    return tmp_path / "guardmw.toml"


def test_denials_add_up(config, monkeypatch):
    config.write_text('deny_tools = "top"\n[models.a]\ndeny_tools = ["own"]\n[models.b]\ndeny_tools = "off"')
    monkeypatch.setenv("GUARDMW_DENY_TOOLS", "variable")

    def denied(model):
        request, settings = chat_request(model=model), {"config": config, "deny_tools": ["keyword"]}
        names = ["top", "variable", "keyword", "own", "other"]
        return [name for name in names if guard(ScriptedModel(Call(name, {})), request, **settings).reasons]

    assert denied("a") == ["top", "variable", "keyword", "own"]
    assert denied("b") == denied("c") == ["top", "variable", "keyword"]
    assert Settings.from_env(config=config, deny_tools=None).deny_tools == ("top", "variable")


def test_the_settings_of_one_request_keep_the_policy():
    base = Settings(deny_tools="drop", allow_tools="db_*", on_call=print)
    kept = with_policy_of(base, Settings(max_depth=3))
    assert kept == Settings(deny_tools="drop", allow_tools="db_*", on_call=print, max_depth=3)
    own = with_policy_of(base, Settings(deny_tools="wipe", allow_tools=[], on_call=repr))
    assert own == Settings(deny_tools="drop,wipe", allow_tools=[], on_call=repr)


@pytest.mark.parametrize(
    ("line", "lifted"),
    [
        ('allow_tools = "db_read"', []),
        ('deny_tools = "off"', []),
        ('allow_tools = "db_read,mail"', ["ALLOW_TOOLS"]),
        ('on_call = "builtins:repr"', ["ON_CALL"]),
        ('shadow = "all"', ["DENY_TOOLS", "ALLOW_TOOLS", "ON_CALL"]),
        ("enabled = false", ["DENY_TOOLS", "ALLOW_TOOLS", "ON_CALL"]),
    ],
)
def test_a_profile_that_lifts_policy_is_logged(config, records, line, lifted):
    config.write_text(f"[models.tide]\n{line}")
    keywords = {"config": config, "deny_tools": "drop", "allow_tools": "db_*", "on_call": print}
    Profiles.load(Sources.read({}, keywords), keywords)
    details = " ".join(record.detail for record in records("guardmw.policy_lifted"))
    assert re.findall(r"GUARDMW_(\w+)", details) == lifted


@pytest.mark.parametrize("name", ["deny_tools", "allow_tools"])
@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("drop|wipe", "drop,wipe"),
        (["drop|wipe", "mail"], "drop,wipe,mail"),
        ("{drop,wipe}", "drop,wipe"),
        ("[drop, wipe]", "drop,wipe"),
        ("[drop]", "drop"),
        ("db_{drop,wipe}_all", "db_drop_all,db_wipe_all"),
        ("^(drop|wipe_.*)$", "drop,wipe_*"),
        ("wipe_.*", "wipe_*"),
        ("all", "*"),
        ("Bash(rm:*)", "declared,search_*"),
        ("!drop", "declared,search_*"),
        ("drop\u200b", "declared,search_*"),
    ],
)
def test_a_list_that_would_match_nothing_is_refused(name, given, advice):
    with pytest.raises(SettingsError, match=f"such as {re.escape(advice)}$"):
        Settings(**{name: given})


def test_unusual_names_can_be_listed():
    globs = ("crm.*", "mcp__a-b__*", "fs/read", "ns:tool", "v[12]_?", "c[+][+]", "天气", "allocate")
    assert Settings(deny_tools=",".join(globs)).deny_tools == globs


@pytest.mark.parametrize("name", ["मिटाएँ", "ลบไฟล์", "de\u0301truire"])
def test_a_name_with_combining_marks_can_be_denied(name):
    for glob in (name, f"{name[:3]}*"):
        assert guard(ScriptedModel(Call(name, {})), deny_tools=f"ls,{glob}").reasons == ["tool_denied"]
    with pytest.raises(SettingsError, match=f"such as ls,{name}"):
        Settings(deny_tools=f"ls|{name}")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('[models."ebb|tide"]', "ebb and tide"),
        ('[models."tide-{7b,9b}"]', "tide-7b and tide-9b"),
        ('[models."ebb, tide"]', "ebb and tide"),
        ('[models."t*"]\n[models."Tide*"]', 'above [models."t*"], which matches first'),
        ('max_tool_call_bytes = "drop|wipe=10"\n[models.tide]', "drop and wipe"),
        ('format = "ebb|tide=hermes"', "ebb and tide"),
        ('[models."tide?"]\n[models."tide*"]\n[models."a[,]b"]\n[models."*"]', None),
    ],
)
def test_a_glob_that_will_not_apply_is_logged(config, records, text, advice):
    config.write_text(text)
    Profiles.load(Sources.read({}, {"config": config}), {})
    logged = [record.detail for record in records("guardmw.unused_glob")]
    assert [detail.endswith(advice) for detail in logged] == ([True] if advice else [])
