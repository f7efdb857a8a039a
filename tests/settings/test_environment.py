"""What else is in a server's environment: secrets, and the variables of Kubernetes."""

import traceback

import pytest

from guardmw import GuardMiddleware, Settings, SettingsError
from guardmw.testing import ScriptedModel

URLS = ["https://ann:opal@db.test/v1", "https://ann:op@l/opal@db.test", "https://db.test/?key=opal"]


def refusal(**settings):
    with pytest.raises(SettingsError) as raised:
        GuardMiddleware(ScriptedModel(), **settings)
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("name", ["upstream", "config", "tokenizer", "format", "on_trip", "idle_timeout"])
def test_a_refused_url_is_shown_without_its_secrets(name, url):
    assert "opal" not in refusal(**{name: url})


@pytest.mark.parametrize(
    "line", ['upstream = "ann:big opal@db.test"', 'upstream = "http://ann:opal@db.test', "key = opal"]
)
def test_a_bad_line_of_the_file_is_shown_without_its_secrets(tmp_path, line):
    (config := tmp_path / "guardmw.toml").write_text(line + "\n")
    assert "opal" not in refusal(config=config)


def test_the_variables_of_a_kubernetes_service_are_not_taken_for_typos(monkeypatch, records):
    variables = {
        "SERVICE_HOST": "10.0.0.7",
        "SERVICE_PORT": "8400",
        "SERVICE_PORT_HTTP": "8400",
        "PORT": "tcp://10.0.0.7:8400",
        "PORT_8400_TCP": "tcp://10.0.0.7:8400",
        "PORT_8400_TCP_PROTO": "tcp",
        "CANARY_SERVICE_HOST": "10.0.0.8",
        "METRICS_PORT": "9000",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"GUARDMW_{name}", value)
    Settings.from_env()
    assert [one.detail.split()[0] for one in records("guardmw.unknown_setting")] == ["GUARDMW_METRICS_PORT"]
