"""`guardmw detect --upstream` on vLLM's real API server, and that the settings it prints work."""

import pytest

from guardmw.cli import main
from tests.vllm.clients import chat
from tests.vllm.launch import parser, sidecar, vllm
from tests.vllm.rollout import assert_called, calling
from tests.vllm.script import CALLS


def detect_and_try(site, model, capsys):
    site.journal.with_name("unscripted").write_text(
        CALLS[model].replace("tides", "log_tide").replace("PORT", "Vik")
    )
    capsys.readouterr()  # the log of an earlier sidecar
    assert main(["detect", "--upstream", site.url, "--model", model]) == 0
    output = capsys.readouterr().out
    pairs = [
        line.removeprefix("GUARDMW_").lower().split("=") for line in output.splitlines() if line[0] != "#"
    ]
    with sidecar(site, **dict(pairs)) as guarded:
        assert_called(chat, chat(guarded, calling(model), stream=True))
    return dict(pairs), output


def test_with_its_parser_off(capsys):
    with vllm() as site:
        for model in CALLS:
            settings, output = detect_and_try(site, model, capsys)
            assert settings == {"format": model, "backend": "vllm"}
            assert "parser is off" in output and "Warning" not in output
            assert ("strips markers" in output) == (model == "mistral")


@pytest.mark.parametrize(
    ("model", "remark"), [("hermes", "model writes hermes"), ("qwen3_coder", "strips calls")]
)
def test_with_its_parser_on(capsys, model, remark):
    with vllm(*parser(model)) as site:
        settings, output = detect_and_try(site, model, capsys)
        assert settings == {"format": "none"} and "parser is on" in output and remark in output
