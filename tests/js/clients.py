"""JavaScript clients read healthy streams, keep-alives and both endings. Run by `make test-js`."""

import json
import subprocess
from pathlib import Path

import pytest

from guardmw import GuardMiddleware
from guardmw.testing import Arguments, Call, RunAway, ScriptedModel, Sleep, Stall, Think
from tests.reliability.streams import ROUTES
from tests.servers import ROOT, serve

CLIENTS = ("ai", "@ag-ui/client", "openai, Chat", "openai, Responses", "@anthropic-ai/sdk")
INTENDED = ["rm", {"path": "/srv/é"}]
CUT = Call("rm", '{"path": "/srv')


@pytest.fixture(params=CLIENTS)
def ask(request):
    def ask(*steps, **settings):
        with serve(GuardMiddleware(ScriptedModel(*steps), routes=ROUTES, **settings)) as url:
            command = ["node", "--no-warnings", Path(__file__).with_name("drivers.js"), request.param, url]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        return tuple(json.loads(done.stdout).values())

    return ask


def test_a_healthy_reply(ask):
    assert ask(Think("Hm."), "On it.", Call(*INTENDED)) == ("On it.", [INTENDED], "normal")


def test_keep_alives(ask):
    held = [step for character in '/é"}' for step in (Sleep(0.04), Arguments(character))]
    assert ask(Sleep(0.1), "On it.", Sleep(0.1), CUT, *held, heartbeat=0.03) == (
        "On it.",
        [INTENDED],
        "normal",
    )


@pytest.mark.parametrize(
    "rest", [[Stall()], [CUT, Stall()], [CUT, RunAway(Arguments("/a"))], [Think("Hm"), Stall()]]
)
def test_the_soft_ending(ask, rest):
    assert ask("On it.", *rest, idle_timeout=0.3, max_tool_call_bytes=99) == ("On it.", [], "cut")


def test_the_error_ending(ask):
    text, calls, stop = ask("On it.", Call(*INTENDED), deny_tools="rm")
    assert (text, calls) == ("On it.", []) and stop.startswith("error") and "tool_denied" in stop


def test_the_docs_list_each():
    page = (ROOT / "docs" / "clients.md").read_text()
    assert [name for name in CLIENTS if f"`{name.partition(',')[0]}`" not in page] == []
