"""What real servers add to each event. Every function takes a plain stream's events and returns new ones."""

import json
import random
import string

CHOICES = 4
ALTERNATIVES = (" the", ",")


def _each(events, change):
    """Calls `change(payload, number)` on the JSON of each event."""
    changed = []
    for number, event in enumerate(events):
        head, _, data = event.partition(b"data: ")
        if data.startswith(b"{"):
            change(payload := json.loads(data), number)
            data = json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode() + b"\n\n"
        changed.append(head + b"data: " + data)
    return changed


def with_usage(events):
    """Running totals on every chunk, as with vLLM's `continuous_usage_stats`."""

    def change(payload, number):
        payload["usage"] = {"prompt_tokens": 25, "total_tokens": 25 + number, "completion_tokens": number}

    return _each(events, change)


def with_logprobs(events):
    pick = random.Random(0)

    def scored(token):
        return {"token": token, "logprob": -pick.expovariate(1), "bytes": list(token.encode())}

    def logprobs(token):
        return [scored(token) | {"top_logprobs": [scored(other) for other in ALTERNATIVES]}]

    def change(payload, number):
        if payload.get("type") == "response.output_text.delta":
            payload["logprobs"] = logprobs(payload["delta"])
        for choice in payload.get("choices", []):
            calls = choice["delta"].get("tool_calls")
            if token := calls[0]["function"]["arguments"] if calls else choice["delta"].get("content"):
                choice["logprobs"] = {"content": logprobs(token), "refusal": None}

    return _each(events, change)


def with_obfuscation(events):
    """OpenAI's padding: a member of random length on each Chat chunk and each Responses delta."""
    pick = random.Random(0)

    def change(payload, number):
        if "choices" in payload or "delta" in payload:
            letters = pick.choices(string.ascii_letters + string.digits, k=pick.randint(0, 15))
            payload["obfuscation"] = "".join(letters)

    return _each(events, change)


def with_spaces(events):
    """Anthropic's padding: a random run of spaces before the closing brace."""
    pick = random.Random(0)
    return [event.removesuffix(b"}\n\n") + b" " * pick.randint(0, 15) + b"}\n\n" for event in events]


# The "choices" shape comes from the request's `n`: the model then writes its choices in turns.
SHAPES = {
    "chat": {
        "plain": (),
        "usage": (with_usage,),
        "logprobs": (with_logprobs,),
        "padding": (with_obfuscation,),
        "choices": (),
    },
    "messages": {"plain": (), "padding": (with_spaces,)},
    "responses": {
        "plain": (),
        "padding": (with_obfuscation,),
        "logprobs": (with_logprobs,),
        "padding+logprobs": (with_logprobs, with_obfuscation),
    },
    **{dialect: {"plain": ()} for dialect in ("gemini", "ollama", "vercel", "ag-ui")},
}
