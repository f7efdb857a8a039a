"""The gateway example and the sidecar in front of a real model: `make test-model`.

MODEL_ENV names a virtual environment that has torch and transformers[serving].
"""

import os
import sys
from pathlib import Path

import openai
import pytest

from tests.servers import serve_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France? Answer in one sentence."
ESSAY = "Write a very long story about a lighthouse keeper, in ten chapters."


@pytest.fixture(scope="module")
def upstream():
    command = [Path(os.environ["MODEL_ENV"], "bin", "transformers"), "serve", MODEL]
    options = ["--device", "cpu", "--dtype", "float32", "--host", "127.0.0.1", "--port", "{port}"]
    env = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    with serve_command(*command, *options, env=env, timeout=600) as server:
        ask(server.url, "Hi", max_tokens=2)  # the first reply is slow
        yield server.url


def ask(url, prompt, max_tokens):
    """The text of the reply, its finishing chunk, and its usage."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        chunks = list(
            client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=max_tokens,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
    [finish] = [chunk for chunk in chunks if chunk.choices and chunk.choices[0].finish_reason]
    return (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices),
        finish,
        chunks[-1].usage,
    )


def gateway(upstream, **env):
    command = [sys.executable, "-m", "uvicorn", "examples.gateway:app", "--port", "{port}"]
    return serve_command(*command, env={"UPSTREAM_URL": f"{upstream}/v1", **env})


def assert_answers(url, upstream):
    text, finish, _ = ask(url, QUESTION, max_tokens=60)
    assert "Paris" in text
    assert text == ask(upstream, QUESTION, max_tokens=60)[0]
    assert "guardmw" not in finish.model_extra


def test_the_gateway_streams_an_answer(upstream):
    with gateway(upstream) as server:
        assert_answers(server.url, upstream)


def test_a_total_timeout_ends_an_answer_at_the_gateway(upstream):
    with gateway(upstream, GUARDMW_TOTAL_TIMEOUT="4s", GUARDMW_ENDING="finish") as server:
        text, finish, _ = ask(server.url, ESSAY, max_tokens=2000)
    assert text
    assert (finish.choices[0].finish_reason, finish.guardmw["reason"]) == ("length", "total_timeout")


def test_the_sidecar_holds_a_completion_budget(upstream):
    command = [sys.executable, "-m", "guardmw.cli", "serve", "--upstream", upstream, "--port", "{port}"]
    env = {"GUARDMW_TOKENIZER": f"hf:{MODEL}", "GUARDMW_MAX_COMPLETION_TOKENS": "40"}
    with serve_command(*command, env=env, timeout=120) as server:
        assert_answers(server.url, upstream)
        text, finish, usage = ask(server.url, ESSAY, max_tokens=2000)
    assert (finish.choices[0].finish_reason, finish.guardmw["reason"]) == ("length", "completion_tokens")
    assert ask(upstream, ESSAY, max_tokens=60)[0].startswith(text)
    assert len(text.split()) > 20
    assert 40 <= usage.completion_tokens <= 45
