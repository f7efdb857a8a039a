"""Starts vLLM, and the sidecar before it, as the recipe in docs/deploying.md does."""

import json
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.servers import ServerProcess, serve_command
from tests.vllm.model import write_model
from tests.vllm.script import CALLS

MIDDLEWARE = ("--middleware", "guardmw.GuardMiddleware")
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass
class Site:
    """The server that clients talk to, and the journal of the engine behind it."""

    server: ServerProcess
    journal: Path

    @property
    def url(self):
        return self.server.url

    def log_lines(self, *words):
        return [line for line in self.server.output().splitlines() if all(word in line for word in words)]

    def engine_saw(self, script, event):
        whole_lines = self.journal.read_text().split("\n")[:-1]
        entries = map(json.loads, whole_lines)
        return next((seen for seen in entries if (seen["script"], seen["event"]) == (script.id, event)), None)


def parser(name):
    return "--enable-auto-tool-choice", "--tool-call-parser", name


def variables(settings):
    return {f"GUARDMW_{name.upper()}": value for name, value in settings.items()}


@contextmanager
def vllm(*flags, **settings):
    with tempfile.TemporaryDirectory() as directory:
        model, journal = Path(directory, "model"), Path(directory, "journal.jsonl")
        model.mkdir()
        write_model(model)
        journal.touch()
        command = [sys.executable, "-m", "tests.vllm.server", journal, "--model", model]
        options = ["--served-model-name", *CALLS, "--host", "127.0.0.1", "--port", "{port}"]
        env = {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CACHE_ROOT": directory,
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            **OFFLINE,
            **variables(settings),
        }
        with serve_command(*command, *options, "--disable-log-stats", *flags, env=env, timeout=300) as server:
            yield Site(server, journal)


@contextmanager
def sidecar(upstream, **settings):
    command = [sys.executable, "-m", "guardmw.cli", "serve", "--upstream", upstream.url, "--port", "{port}"]
    with serve_command(*command, env=variables(settings)) as server:
        yield Site(server, upstream.journal)
