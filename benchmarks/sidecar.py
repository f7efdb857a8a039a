"""The sidecar's CPU beside that of nginx, forge and LiteLLM, all before the same server. Linux only.

FORGE_ENV and LITELLM_ENV name their virtual environments. `make bench-sidecar` sets everything up.
"""

import argparse
import asyncio
import json
import math
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks import workloads
from benchmarks.cpu import cpu_seconds
from benchmarks.streams import REQUEST
from benchmarks.tables import Tables, require
from benchmarks.traffic.reading import read
from guardmw.testing import Call, ScriptedModel, Sleep
from tests.servers import free_port, serve_command

STREAMS, PACE, TOKENS, REQUESTS, ROUNDS = 10, 0.02, 200, 100, 5
# Of LiteLLM's CPU. With the guard disabled, uvicorn and aiohttp take 0.07 of that for a token.
TARGET = 0.15
GUARD = {"GUARDMW_FORMAT": "hermes", "GUARDMW_REPAIR": "on", "GUARDMW_RETRIES": "2"}
KEY = "sk-of-the-benchmark"
STORY, ASK_FOR_STORY = workloads.prose(4 * TOKENS).strip(), "Tell me a story."
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; user root;
events {}
http {
    access_log off; client_body_temp_path body; proxy_temp_path proxy; client_body_buffer_size 128k;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream model { server %s; keepalive 64; }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://model; proxy_http_version 1.1;
            proxy_set_header Connection ""; proxy_buffering off;
        }
    }
}
"""


def is_story(request):
    return request["messages"][-1]["content"] == ASK_FOR_STORY


def script(request):
    if is_story(request):
        return [step for at in range(0, len(STORY), 4) for step in (STORY[at : at + 4], Sleep(PACE))]
    return [Call(request["tools"][0]["function"]["name"], {"path": "a"})]


model = ScriptedModel(script)


@contextmanager
def quietly(*command, **options):
    with serve_command(*command, timeout=300, **options) as server:
        yield server
        server.log.write_text("")  # which would be printed


def start_proxies(stack):
    def start(*command, **options):
        return stack.enter_context(quietly(*command, **options))

    upstream = start(sys.executable, "-m", "uvicorn", "benchmarks.sidecar:model", "--port", "{port}").url
    folder, nginx_port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
    (folder / "nginx.conf").write_text(NGINX % (upstream.removeprefix("http://"), nginx_port))
    route = {"model": "openai/a-model", "api_base": f"{upstream}/v1", "api_key": "none"}
    models = {"model_list": [{"model_name": REQUEST["model"], "litellm_params": route}]}
    (folder / "litellm.yaml").write_text(json.dumps(models))
    litellm_env = {
        "CONFIG_FILE_PATH": str(folder / "litellm.yaml"),
        "LITELLM_MASTER_KEY": KEY,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_TELEMETRY": "False",
    }
    sidecar = [sys.executable, "-m", "guardmw.cli", "serve", "--upstream", upstream]
    forge = [python_of("FORGE_ENV"), "-m", "forge.proxy", "--backend-url", upstream, "--no-serialize"]
    litellm = [python_of("LITELLM_ENV"), "-m", "uvicorn", "litellm.proxy.proxy_server:app", "--no-access-log"]
    return {
        "nginx": start("nginx", "-p", folder, "-c", folder / "nginx.conf", port=nginx_port),
        "The sidecar, disabled": start(*sidecar, "--port", "{port}", env={"GUARDMW_ENABLED": "false"}),
        "The sidecar": start(*sidecar, "--port", "{port}", env=GUARD),
        "forge": start(*forge, "--port", "{port}"),
        "LiteLLM": start(*litellm, "--port", "{port}", env=litellm_env),
    }


def python_of(variable):
    return Path(os.environ[variable], "bin", "python")


async def seconds_each(name, server, request, count):
    """The proxy's CPU for one of `count` requests, of which `STREAMS` run at once."""
    body, headers = (
        json.dumps(request),
        {"authorization": f"Bearer {KEY}", "content-type": "application/json"},
    )

    async def ask(session, number):
        await asyncio.sleep(PACE * number / STREAMS)  # real streams do not tick together
        for _ in range(count // STREAMS):
            async with session.post("/v1/chat/completions", data=body) as response:
                reply = await response.read()
            got = read(reply)
            is_right = got.text.get(0) == STORY if is_story(request) else len(got.calls) == 1
            require(is_right, f"{name} answered {reply[:300]!r}")

    # forge closes each connection without saying so.
    connector = aiohttp.TCPConnector(force_close=name == "forge")
    async with aiohttp.ClientSession(server.url, headers=headers, connector=connector) as session:
        before = cpu_seconds(server)
        await asyncio.gather(*(ask(session, number) for number in range(STREAMS)))
        return (cpu_seconds(server) - before) / count


async def costs(name, server, requests):
    """Microseconds for a token, a small request and an agent's request."""
    small, story = (
        REQUEST | {"messages": [{"role": "user", "content": text}]} for text in ("Hi", ASK_FOR_STORY)
    )
    short = await seconds_each(name, server, small, requests)
    agents = await seconds_each(name, server, workloads.agent_request(), requests)
    # forge does not stream, and answers prose by asking again.
    long = math.nan if name == "forge" else await seconds_each(name, server, story, STREAMS)
    return (long - short) / TOKENS * 1e6, short * 1e6, agents * 1e6


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sidecar", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="too small to measure anything")
    requests, rounds = (STREAMS, 1) if parser.parse_args().smoke else (REQUESTS, ROUNDS)
    if not (shutil.which("nginx") and {"FORGE_ENV", "LITELLM_ENV"} <= os.environ.keys()):
        sys.exit("This needs nginx on the PATH, and FORGE_ENV and LITELLM_ENV.")
    with ExitStack() as stack:
        proxies = start_proxies(stack)
        runs = {name: [] for name in proxies}
        for count in [STREAMS] + [requests] * rounds:  # the first round warms them up
            for name, server in proxies.items():
                runs[name].append(asyncio.run(costs(name, server, count)))
    with Tables() as tables:
        tables.header("µs of CPU", *proxies, "The sidecar over LiteLLM", "Target")
        for at, row in enumerate(("A token", "A small request", "An agent's request of 70 KB")):
            cost = {name: median(run[at] for run in runs[name][1:]) for name in runs}
            cells = (
                "does not stream" if math.isnan(figure) else f"{figure:,.0f}" for figure in cost.values()
            )
            tables.row(row, *cells, *tables.judged(cost["The sidecar"] / cost["LiteLLM"], TARGET, ".3f"))


if __name__ == "__main__":
    main()
