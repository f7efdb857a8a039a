"""Sidecars for tests, in a thread or as a process, and ways to talk to them."""

import http.client
import json
import os
import re
import signal
import sys
import zlib
from contextlib import closing, contextmanager

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import JSONResponse

from guardmw.sidecar.app import Sidecar, SidecarSources
from guardmw.testing import Arguments, Call, RunAway
from tests.servers import serve, serve_command, wait_until

SERVE = [sys.executable, "-m", "guardmw.cli", "serve"]
CHAT = "/v1/chat/completions"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
RAW_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'
RUNAWAY = (Call("write", '{"text": "'), RunAway(Arguments("123 ")))


def create_app(upstream):
    return Sidecar(SidecarSources.read(os.environ.copy, upstream))


@contextmanager
def sidecar(app, prefix=""):
    with (
        serve(app, lifespan="off", proxy_headers=False) as upstream,
        serve(create_app(upstream + prefix)) as url,
    ):
        yield url


def sidecar_process(upstream, *options, **env):
    """Killed at the end, since an orderly stop is slow. A test of stopping sends its own signal."""
    return serve_command(*SERVE, "--upstream", upstream, "--port", "{port}", *options, env=env, grace=0)


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0)


def send_raw(url, method, target, headers=(), body=None):
    """Send exactly this request, which a friendlier client would tidy up."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=10)) as connection:
        connection.putrequest(method, target, skip_host=True, skip_accept_encoding=True)
        for name, value in [("host", "sidecar.test"), *headers]:
            connection.putheader(name, value)
        connection.endheaders(body)
        response = connection.getresponse()
        return response, response.read()


async def echo(scope, receive, send):
    body = await Request(scope, receive).body()
    seen = {
        "method": scope["method"],
        "target": (scope["raw_path"] + b"?" + scope["query_string"]).decode().removesuffix("?"),
        "headers": [[name.decode(), value.decode()] for name, value in scope["headers"]],
        "size": len(body),
        "checksum": zlib.crc32(body),
    }
    await JSONResponse(seen)(scope, receive, send)


def log_records(server):
    return [json.loads(line) for line in server.output().splitlines()]


def worker_ids(server):
    return [int(pid) for pid in re.findall(r"Started server process \[(\d+)\]", server.output())]


def wait_for_workers(server, count):
    wait_until(lambda: server.output().count("Application startup complete") >= count, timeout=60)


def metric(server, name):
    families = text_string_to_metric_families(httpx2.get(f"{server.url}/guardmw/metrics", timeout=30).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@contextmanager
def paused(pid):
    """Keep one worker from accepting, so that the other gets the requests."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
