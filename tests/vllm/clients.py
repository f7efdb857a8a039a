"""One request through each real SDK, streamed or whole, with the reply in one shape."""

import json
from dataclasses import dataclass

import anthropic
import openai

SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["port", "days"],
    "additionalProperties": False,
}


@dataclass
class Reply:
    text: str
    calls: list  # of (name, arguments)
    ending: str
    raw: object


def openai_client(site):
    return openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", max_retries=0, timeout=60)


def chat(site, script, stream, strict=False, required=False, history=()):
    request = {
        "model": script.model,
        "messages": [*history, {"role": "user", "content": script.prompt}],
        "tools": [
            {"type": "function", "function": {"name": "tides", "parameters": SCHEMA, "strict": strict}}
        ],
        "tool_choice": "required" if required else openai.omit,
    }
    with openai_client(site) as client:
        if stream:
            with client.chat.completions.stream(**request) as events:
                completion = events.until_done().current_completion_snapshot
        else:
            completion = client.chat.completions.create(**request)
    [choice] = completion.choices
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []
    ]
    return Reply(choice.message.content or "", calls, choice.finish_reason, completion)


def responses(site, script, stream, strict=False, required=False, history=()):
    request = {
        "model": script.model,
        "input": [*history, {"role": "user", "content": script.prompt}],
        "tools": [{"type": "function", "name": "tides", "parameters": SCHEMA, "strict": strict}],
        "tool_choice": "required" if required else "auto",
    }
    with openai_client(site) as client:
        if stream:
            with client.responses.stream(**request) as events:
                response = list(events)[-1].response
        else:
            response = client.responses.create(**request)
    calls = [
        (item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"
    ]
    return Reply(response.output_text, calls, response.status, response)


def messages(site, script, stream, strict=False, required=False, history=()):
    request = {
        "model": script.model,
        "max_tokens": 4000,
        "messages": [*history, {"role": "user", "content": script.prompt}],
        "tools": [{"name": "tides", "input_schema": SCHEMA, "strict": strict}],
        "tool_choice": {"type": "any"} if required else anthropic.omit,
    }
    with anthropic.Anthropic(base_url=site.url, api_key="none", max_retries=0, timeout=60) as client:
        if stream:
            with client.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**request)
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    return Reply(text, calls, message.stop_reason, message)
