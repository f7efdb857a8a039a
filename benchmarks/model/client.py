"""Asks one question through the guard, with the OpenAI SDK, and judges the reply."""

import json
from dataclasses import dataclass

import httpx2
import openai
from structlog.testing import capture_logs

from benchmarks.bfcl import Call
from guardmw import GuardMiddleware

# One reply is judged, so a fault ends the reply and is not handed back for another turn.
CHECKS = {"format": "hermes", "validate_arguments": True, "allow_tools": "declared", "ending": "finish"}


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "right", "wrong", or why the reply is not valid
    generations: int

    @property
    def is_valid(self):
        return self.verdict in ("right", "wrong")


class Client:
    """With `resends`, it sends a request again itself when the reply is not valid."""

    def __init__(self, app, temperature, resends=0, **recovery):
        transport = httpx2.ASGITransport(GuardMiddleware(app, **CHECKS, **recovery))
        self.sdk = openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1",
            api_key="unused",
            max_retries=0,
            http_client=httpx2.AsyncClient(transport=transport),
        )
        self.temperature = temperature
        self.resends = resends

    async def ask(self, question):
        generations = 0
        for seed in range(1 + self.resends):
            with capture_logs() as logs:
                calls = await self._calls(question, seed)
            records = [record["event"] for record in logs]
            generations += 1 + records.count("guardmw.retry")
            outcome = Outcome(_verdict(question, calls, logs), generations)
            if outcome.is_valid:
                break
        return outcome

    async def _calls(self, question, seed):
        stream = await self.sdk.chat.completions.create(
            model="model",
            messages=question.messages,
            tools=question.tools,
            tool_choice="required",
            temperature=self.temperature,
            seed=seed,
            stream=True,
        )
        try:
            choices = [choice async for chunk in stream for choice in chunk.choices]
        except openai.APIError as error:
            if error.code in ("app_error", "internal_error", "parser_error"):
                raise
            return []  # the log says why
        whole = [call.function for choice in choices for call in choice.delta.tool_calls or ()]
        return [Call(function.name, json.loads(function.arguments)) for function in whole]


def _verdict(question, calls, logs):
    """Only the last attempt counts."""
    for record in reversed(logs):
        match record["event"]:
            case "guardmw.trip":
                return record["reason"]
            case "guardmw.malformed_call":
                return "malformed"
            case "guardmw.retry":
                break
    if not calls:
        return "no call"
    return "right" if question.is_answered_by(calls) else "wrong"
