"""Takes the place of vLLM's engine process, and generates what the prompt's script says."""

import asyncio
import json
import time
from types import SimpleNamespace

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from tests.vllm.script import Script


class ScriptedEngine:
    """The part of `EngineCoreClient` that the API server uses. It writes what it is asked to a journal."""

    def __init__(self, tokenizer, journal):
        self.engine_ranks_managed = [0]
        self.resources = SimpleNamespace(engine_dead=False)
        self._tokenizer = tokenizer
        self._journal = journal
        self._outputs = asyncio.Queue()
        self._running = {}

    async def add_request_async(self, request):
        prompt = self._tokenizer.decode(request.prompt_token_ids)
        script = Script.find(prompt) or Script("", self._journal.with_name("unscripted").read_text())
        grammar = request.sampling_params.structured_outputs is not None
        self._note(script, "start", prompt=prompt, grammar=grammar)
        self._running[request.request_id] = script, asyncio.create_task(self._generate(request, script))

    async def abort_requests_async(self, request_ids):
        for request_id in self._running.keys() & request_ids:
            script, task = self._running.pop(request_id)
            task.cancel()
            self._note(script, "abort")

    async def get_output_async(self):
        return await self._outputs.get()

    async def _generate(self, request, script):
        for token in self._tokenizer.encode(script.text, add_special_tokens=False):
            self._emit(request, token)
            await asyncio.sleep(0.001)  # or the server would merge the tokens into one chunk
        if not script.hangs:
            self._emit(request, self._tokenizer.eos_token_id, FinishReason.STOP)
            del self._running[request.request_id]

    def _emit(self, request, token, finish_reason=None):
        output = EngineCoreOutput(request.request_id, [token], finish_reason=finish_reason)
        self._outputs.put_nowait(EngineCoreOutputs(outputs=[output], timestamp=time.monotonic()))

    def _note(self, script, event, **facts):
        with self._journal.open("a") as file:
            file.write(json.dumps({"script": script.id, "event": event, **facts}) + "\n")

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def is_scheduler_paused_async(self):
        return False

    async def reset_mm_cache_async(self):
        pass

    def get_kv_event_sources(self):
        return {}

    def shutdown(self, timeout=None):
        pass
