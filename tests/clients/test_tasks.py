"""With two tools, no client runs a faulty call, and each goes on or ends as docs/replies.md says."""

import asyncio
import json
from functools import partial

import pytest

from guardmw import GuardMiddleware
from guardmw.testing import Call, ScriptedModel
from tests.clients import drivers
from tests.clients.drivers import SDK_RETRIES, ls, rm, runs
from tests.clients.loops import loop
from tests.clients.scenes import INTENDED, RESULT
from tests.clients.tasks import BROKEN, documented, serving_tasks
from tests.servers import serve
from tests.thinning import sample

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tool 'guardmw_error_.* not found in tool runner",
    "ignore:Inheritance class AiohttpClientSession",  # google-genai's own
)

OPENAI = ("Chat", "Responses")
AS_USUAL = {"tools": (rm, ls), "max_retries": SDK_RETRIES}
LENIENT = {**AS_USUAL, "tool_not_found_behavior": "return_error_to_model"}
CLIENTS = {
    **{("openai, create()", api): partial(loop, api) for api in OPENAI},
    **{("openai, stream()", api): partial(loop, api, streams_by="helper") for api in OPENAI},
    ("anthropic, create()", "Messages"): partial(loop, "Messages"),
    ("anthropic, stream()", "Messages"): partial(loop, "Messages", streams_by="helper"),
    ("anthropic, tool_runner()", "Messages"): partial(drivers.tool_runner, **AS_USUAL),
    ("google-genai", "Gemini"): partial(drivers.google_genai, tools=(rm, ls)),
    ("ollama", "Ollama"): partial(loop, "Ollama"),
    **{("LangChain", api): partial(drivers.langchain, api, **AS_USUAL) for api in (*OPENAI, "Messages")},
    **{("pydantic-ai", api): partial(drivers.pydantic, api, **AS_USUAL) for api in (*OPENAI, "Messages")},
    **{("openai-agents", api): partial(drivers.openai_agents, api, **AS_USUAL) for api in OPENAI},
    **{
        ("openai-agents, set as below", api): partial(drivers.openai_agents, api, **LENIENT) for api in OPENAI
    },
}
CASES = [(*client, True) for client in CLIENTS]
WHOLE = [(name, dialect, False) for name, dialect in CLIENTS if "stream()" not in name]
CASES += sample({case[0]: case for case in WHOLE}.values(), WHOLE)  # by default, one dialect for each client


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    for sdk in ("openai", "anthropic"):
        monkeypatch.setattr(f"{sdk}._base_client.INITIAL_RETRY_DELAY", 0.001)


async def attempt(driver, url, stream):
    """The tools' runs, and the error that the client raised."""
    runs.set([])
    async with asyncio.timeout(60), driver(url, stream=stream) as ask:
        try:
            await ask("Tidy up.")
        except Exception as error:
            return runs.get(), error
    return runs.get(), None


@pytest.mark.parametrize(("name", "dialect", "stream"), CASES)
def test_a_client_does_what_the_docs_say(name, dialect, stream):
    async def attempt_all():
        return await asyncio.gather(*(attempt(CLIENTS[name, dialect], task.url, stream) for task in tasks))

    with serving_tasks(dialect, stream) as tasks:
        results = asyncio.run(attempt_all())
    outcomes = [task.judge(*result) for task, result in zip(tasks, results, strict=True)]
    assert outcomes == documented(name, dialect, stream)


def run_the_tool_runner(*turns, **options):
    """The tools' runs, the error, and the requests that the model got."""
    model = ScriptedModel(lambda request: [[*turns, "Done."][len(model.replies)]], token_size=64)
    with serve(GuardMiddleware(model)) as url:
        result = asyncio.run(attempt(partial(drivers.tool_runner, **AS_USUAL, **options), url, stream=True))
    return *result, [reply.request for reply in model.replies]


def test_in_a_thread_the_answer_to_a_stand_in_answers_the_real_call():
    ran, error, requests = run_the_tool_runner(Call("rm", BROKEN, id="toolu_real"), Call("rm", INTENDED))
    assert (ran, error) == ([INTENDED], None)
    assert requests[1]["thread"]["type"] == "continue"
    [message] = requests[1]["messages"]
    [result] = message["content"]
    assert (result["tool_use_id"], result["is_error"]) == ("toolu_real", True)
    assert "guardmw_error_invalid_syntax" in result["content"]


LATE_MISTAKE = (Call("ls", {"path": "/srv"}), Call("rm", BROKEN), Call("rm", INTENDED))


def test_a_later_turn_of_a_thread_lists_no_tools_and_so_gets_no_stand_in():
    ran, error, requests = run_the_tool_runner(*LATE_MISTAKE)
    assert (ran, len(requests)) == ([{"listed": "/srv"}], 2)
    assert "invalid_arguments" in str(error)


def test_without_a_thread_a_later_turn_gets_a_stand_in():
    ran, error, requests = run_the_tool_runner(*LATE_MISTAKE, thread=False)
    assert (ran, error) == ([{"listed": "/srv"}, INTENDED], None)
    assert RESULT in json.dumps(requests[-1])
