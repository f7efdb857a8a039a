"""JavaScript clients read healthy streams, keep-alives and each ending. Run by `make test-js`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from guardmw import GuardMiddleware
from guardmw.testing import Arguments, Call, RunAway, ScriptedModel, Sleep, Stall, Think
from tests.clients.tasks import documented, serving_tasks
from tests.reliability.streams import ROUTES
from tests.servers import ROOT, serve

CLIENTS = ("ai", "@ag-ui/client", "openai, Chat", "openai, Responses", "@anthropic-ai/sdk")
INTENDED = ["rm", {"path": "/srv/é"}]
CUT = Call("rm", '{"path": "/srv')


def node(script, *arguments):
    command = [shutil.which("node"), "--no-warnings", Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env={})
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.fixture(params=CLIENTS)
def ask(request):
    def ask(*steps, **settings):
        with serve(GuardMiddleware(ScriptedModel(*steps), routes=ROUTES, **settings)) as url:
            return tuple(node("drivers.js", request.param, url).values())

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
    assert ask("On it.", *rest, idle_timeout=0.3, max_tool_call_bytes=99, ending="finish") == (
        "On it.",
        [],
        "cut",
    )


def test_the_error_ending(ask):
    text, calls, stop = ask("On it.", Call(*INTENDED), deny_tools="rm")
    assert (text, calls) == ("On it.", []) and stop.startswith("error") and "tool_denied" in stop


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("dialect", ["Chat", "Responses", "Messages", "Gemini"])
def test_the_ai_sdk_does_what_the_docs_say(dialect, stream):
    with serving_tasks(dialect, stream) as tasks:
        results = node("tasks.js", dialect, "streamed" if stream else "whole", *(task.url for task in tasks))
    outcomes = [task.judge(**result) for task, result in zip(tasks, results, strict=True)]
    assert outcomes == documented("Vercel's AI SDK", dialect, stream)


def test_the_docs_list_each():
    page = (ROOT / "docs" / "replies.md").read_text()
    assert [name for name in CLIENTS if f"`{name.partition(',')[0]}`" not in page] == []
