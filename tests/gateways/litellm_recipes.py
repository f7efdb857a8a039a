"""The recipes for LiteLLM, with its real proxy before a scripted model. Run by `make test-litellm`."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

from guardmw.testing import Arguments, Call, RunAway, ScriptedModel
from tests.servers import ROOT, serve, serve_command

LITELLM = [Path(os.environ["LITELLM_ENV"], "bin", "uvicorn"), "--port", "{port}"]
SIDECAR = [sys.executable, "-m", "guardmw.cli", "serve", "--port", "{port}", "--upstream"]
GUARD = {"GUARDMW_REPAIR": "on", "GUARDMW_DENY_TOOLS": "rm", "GUARDMW_MAX_TOOL_CALL_BYTES": "128"}
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
KEY = "sk-of-the-test"
SCRIPTS = {
    "sloppy": [Call("ls", "{'path': '/srv'}")],
    "denied": [Call("rm", {"path": "/srv"})],
    "runaway": [Call("ls", '{"path": "'), RunAway(Arguments("123 "))],
}
MODEL = ScriptedModel(
    lambda request: next(SCRIPTS[name] for name in SCRIPTS if name in str(request)), pace=0.01
)
TOOL = {"name": "ls", "parameters": {"type": "object"}}


@pytest.fixture(scope="module", params=["inside", "before", "behind"])
def place(request):
    return request.param


@pytest.fixture(scope="module")
def url(place):
    with ExitStack() as stack:

        def start(*command, **env):
            return stack.enter_context(serve_command(*command, env=env, timeout=180)).url

        upstream = stack.enter_context(serve(MODEL))
        if place == "behind":
            upstream = start(*SIDECAR, upstream, **GUARD)
        model = {"model": "openai/m", "api_base": f"{upstream}/v1", "api_key": "none"}
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "litellm.yaml")
        config.write_text(json.dumps({"model_list": [{"model_name": "m", "litellm_params": model}]}))
        app = "examples.litellm_proxy:app" if place == "inside" else "litellm.proxy.proxy_server:app"
        url = start(*LITELLM, app, CONFIG_FILE_PATH=str(config), LITELLM_MASTER_KEY=KEY, **OFFLINE, **GUARD)
        yield start(*SIDECAR, url, **GUARD) if place == "before" else url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def chat(word):
    messages = [{"role": "user", "content": word}]
    return {"model": "m", "messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def test_a_sloppy_chat_call_is_repaired(client):
    with client.chat.completions.stream(**chat("sloppy")) as stream:
        replies = [stream.get_final_completion(), client.chat.completions.create(**chat("sloppy"))]
    calls = [reply.choices[0].message.tool_calls[0].function for reply in replies]
    assert [json.loads(call.arguments) for call in calls] == [{"path": "/srv"}] * 2


def test_a_sloppy_responses_call_is_repaired(client):
    with client.responses.stream(model="m", input="sloppy", tools=[{"type": "function", **TOOL}]) as stream:
        assert json.loads(stream.get_final_response().output[-1].arguments) == {"path": "/srv"}


def test_a_sloppy_messages_call_is_repaired(url):
    request = {
        **chat("sloppy"),
        "max_tokens": 99,
        "tools": [{"name": "ls", "input_schema": {"type": "object"}}],
    }
    with (
        anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client,
        client.messages.stream(**request) as stream,
    ):
        assert stream.get_final_message().content[-1].input == {"path": "/srv"}


def test_a_denied_call_is_an_error(client):
    with pytest.raises(openai.APIError, match="tool_denied"):
        list(client.chat.completions.create(**chat("denied"), stream=True))


def post(url, path, request):
    return httpx2.post(url + path, json=request, headers={"authorization": f"Bearer {KEY}"}, timeout=60).text


def test_a_chat_runaway_is_ended_and_stopped(url):
    text = post(url, "/v1/chat/completions", {**chat("runaway"), "stream": True})
    assert '"length"' in text and "123 " not in text
    assert MODEL.replies[-1].wait().stopped


def test_the_reason_is_lost_where_litellm_translates_the_guards_ending(url, place):
    text = post(url, "/v1/messages", {**chat("runaway"), "tools": [], "max_tokens": 99, "stream": True})
    assert '"max_tokens"' in text and "123 " not in text
    assert ("tool_call_bytes" in text) == (place != "behind")


def test_only_a_guard_behind_litellm_stops_a_responses_runaway(url, place):
    text = post(url, "/v1/responses", {"model": "m", "input": "runaway", "stream": True})
    assert "response.incomplete" in text and "123 " not in text
    with nullcontext() if place == "behind" else pytest.raises(TimeoutError):
        assert MODEL.replies[-1].wait().stopped


def test_instrument_reaches_its_sdk_with_each_provider():
    model = ScriptedModel(
        lambda request: [Call("rm" if "denied" in str(request) else "ls", {"path": "/srv"})]
    )
    python = Path(os.environ["LITELLM_ENV"], "bin", "python")
    with serve(model) as url:
        command = [python, "-m", "tests.gateways.litellm_client", url]
        done = subprocess.run(command, cwd=ROOT, env=OFFLINE, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert len(results) == 20 and results == {use: [[["ls", {"path": "/srv"}]], "denied"] for use in results}
