"""What every example server must answer to the real SDK."""

import json

import openai

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get_weather", "write_file")]


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, timeout=60)


def request(prompt):
    return {"model": "toy", "messages": [{"role": "user", "content": prompt}], "tools": TOOLS}


def assert_calls_the_weather(url):
    with client_of(url) as client:
        whole = client.chat.completions.create(**request("How is the weather?"))
        with client.chat.completions.stream(**request("How is the weather?")) as stream:
            streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        [call] = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})


def assert_trips(url, prompt, reason):
    with client_of(url) as client:
        chunks = list(client.chat.completions.create(**request(prompt), stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Counting."
    assert not any(chunk.choices[0].delta.tool_calls for chunk in chunks)
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].guardmw["reason"]) == ("length", reason)
