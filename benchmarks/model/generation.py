"""The model. It is slow, so each reply is kept on disk, by all that decides it."""

import hashlib
import json
from functools import cached_property

from llama_cpp import Llama

from benchmarks.model import weights

MAX_TOKENS = 512
# Plain sampling, as in OpenAI's API. llama.cpp's defaults would cut off the less likely tokens.
SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "max_tokens": MAX_TOKENS}


class Model:
    def __init__(self, folder, threads):
        self.weights = folder / "weights.gguf"
        self.replies = folder / "replies"
        self.replies.mkdir(parents=True, exist_ok=True)
        self.threads = threads
        self.system_prompt = weights.system_prompt()
        if not self.weights.exists():
            weights.convert(self.weights)

    @cached_property
    def llama(self):
        threads = {"n_threads": self.threads, "n_threads_batch": self.threads}
        return Llama(str(self.weights), n_ctx=4096, verbose=False, **threads)

    def reply(self, messages, tools, seed, temperature):
        """The text, and the finish reason."""
        if tools:
            system = self.system_prompt.replace("{{ tools }}", json.dumps(tools))
            messages = [{"role": "system", "content": system}, *messages]
        request = {"messages": messages, "seed": seed, "temperature": temperature, **SAMPLING}
        key = hashlib.sha256(json.dumps([weights.REVISION, request]).encode()).hexdigest()
        file = self.replies / f"{key}.json"
        if not file.exists():
            [choice] = self.llama.create_chat_completion(**request)["choices"]
            unfinished = file.with_suffix(".part")
            unfinished.write_text(json.dumps([choice["message"]["content"], choice["finish_reason"]]))
            unfinished.replace(file)
        return json.loads(file.read_text())
