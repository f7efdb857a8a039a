"""The same behaviour on other servers than uvicorn, and beside other middleware."""

import json
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.request import HTTPHandler, OpenerDirector

import httpx2
import openai
import pytest
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware

from tests.harness import CHAT, ChatView, chat_request
from tests.reliability.app import PROSE, make_app
from tests.reliability.readers import read
from tests.servers import ROOT, free_port, serve, serve_command, stop, wait_until
from tests.thinning import sample

APP = "tests.reliability.app:app"
HYPERCORN = (sys.executable, "-m", "hypercorn", APP, "--workers", "0", "--bind", "127.0.0.1:{port}")
GRANIAN = (sys.executable, "-m", "granian", "--interface", "asgi", "--host", "127.0.0.1", "--port", "{port}")
SERVERS = {
    "hypercorn": HYPERCORN,
    "hypercorn_trio": (*HYPERCORN, "--worker-class", "trio"),
    "granian": (*GRANIAN, APP),
}
NEIGHBOURS = {
    "gzip": lambda app: app.add_middleware(GZipMiddleware),
    "cors": lambda app: app.add_middleware(CORSMiddleware, allow_origins=["*"]),
    "base": lambda app: app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, on: on(request)),
}
SITES = [
    *(f"{server}-{protocol}" for server in SERVERS for protocol in ("http1", "http2")),
    *(f"{neighbour}-{side}" for neighbour in NEIGHBOURS for side in ("inner", "outer")),
]
CALL = ("rm", {"path": "/srv/app"})
A_FEW = 15


class Site:
    def __init__(self, name, url, client, log):
        self.name, self.url, self.client, self.log = name, url, client, log
        self.id = client.headers["x-request-id"] = secrets.token_hex(8)

    def open(self, model, **members):
        return self.client.stream("POST", self.url + CHAT, json=chat_request(model=model, **members))

    def post(self, model, **members):
        with self.open(model, **members) as response:
            response.read()
        assert response.http_version == ("HTTP/2" if self.name.endswith("http2") else "HTTP/1.1")
        assert ("access-control-allow-origin" in response.headers) >= (self.name == "cors-outer")
        return response

    def outcome(self, **wanted):
        """Wait until the app reports these facts of the latest request, and give all of them."""

        def matching():
            outcome = _ask(f"{self.url}/outcome/{self.id}")
            return outcome if outcome | wanted == outcome else None

        return wait_until(matching)

    def pulled(self):
        return self.outcome()["pulled"]


def _ask(url):
    opener = OpenerDirector()  # with no proxies and no TLS, which is slow to set up
    opener.add_handler(HTTPHandler())
    with opener.open(url, timeout=30) as response:
        return json.load(response)


@pytest.fixture(scope="module")
def running():
    """Gives a server by its name, and starts it the first time."""
    servers = {}
    with ExitStack() as stack:

        def start(name):
            if name not in servers:
                servers[name] = stack.enter_context(serve_command(*SERVERS[name]))
                _ask(f"{servers[name].url}/outcome/0")  # granian listens before its worker is ready
            return servers[name]

        yield start


@contextmanager
def _serving(name, running, caplog):
    kind, variant = name.split("-")
    if kind in SERVERS:
        server = running(kind)
        start = len(server.output())
        yield server.url, lambda: server.output()[start:]
    else:
        with serve(make_app(**{variant: NEIGHBOURS[kind]})) as url:
            yield url, lambda: caplog.text


@pytest.fixture(params=SITES)
def site(request, running, caplog):
    http2 = request.param.endswith("http2")
    options = {"http1": not http2, "http2": http2, "trust_env": False, "verify": False, "timeout": 30}
    with (
        _serving(request.param, running, caplog) as (url, log),
        httpx2.Client(headers={"origin": "http://127.0.0.1"}, **options) as client,
    ):
        yield Site(request.param, url, client, log)


def on_sites(*names):
    """For the tests that wait for a real timer."""
    return pytest.mark.parametrize("site", sample(names, SITES), indirect=True)


def assert_cut(site, response, reason):
    view = read("chat", response.content)
    assert (view.ending, view.reasons, view.first.stop) == ("terminator", {reason}, "cut")
    assert (view.first.calls, view.first.text) == ([], "")
    outcome = site.outcome(stopped=True, trips=[reason])
    assert "Traceback" not in site.log()
    return outcome


def test_a_healthy_call_reaches_the_sdk(site):
    request = {key: value for key, value in chat_request(model="healthy").items() if key != "stream"}
    sdk = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", max_retries=0, http_client=site.client)
    with sdk.chat.completions.stream(**request) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.message.content, choice.finish_reason) == (PROSE, "tool_calls")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"path": "/srv/app"}']
    assert site.outcome()["trips"] == [] and "Traceback" not in site.log()


def test_a_cap_ends_the_stream_and_stops_the_model(site):
    assert assert_cut(site, site.post("capped"), "tool_call_bytes")["pulled"] < 15 + A_FEW


@on_sites("hypercorn-http1", "hypercorn_trio-http2", "granian-http1", "gzip-outer", "base-inner")
def test_a_timeout_ends_the_stream_and_stops_the_model(site):
    assert_cut(site, site.post("stalled"), "idle_timeout")


def test_a_crash_inside_a_call_gives_the_error_ending(site):
    view = read("chat", site.post("crashing").content)
    # BaseHTTPMiddleware ends the body in good order, and only then raises.
    ending = "terminator" if site.name == "base-inner" else "error"
    assert (view.ending, view.reasons, view.first.calls) == (ending, {"incomplete_call"}, [])
    wait_until(lambda: "the scripted model crashed" in site.log())


def test_a_client_that_leaves_while_a_call_is_held_stops_the_model(site):
    with site.open("endless"):
        wait_until(lambda: site.pulled() > 10)
    site.client.close()  # over HTTP/2 this client does not reset a stream that it abandons
    assert site.outcome(stopped=True)["trips"] == []
    assert "Traceback" not in site.log()


@on_sites(*(name for name in SITES if not name.startswith("cors")))
def test_a_client_that_stops_reading_stops_the_model(site):
    with site.open("flooding"):
        site.outcome(trips=["send_timeout"])
        if site.name == "hypercorn_trio-http1":  # it shields its writes, so the app waits for the client
            site.client.close()
        site.outcome(stopped=True)


def test_replies_that_are_not_streamed(site):
    post = partial(site.post, stream=False)

    response = post("healthy")
    view = ChatView.of(response.json())
    assert (view.content, view.calls, view.finish) == (PROSE, [CALL], "tool_calls")
    assert ("content-encoding" in response.headers) == (site.name == "gzip-outer")

    view = ChatView.of(post("oversized").json())
    assert (view.content, view.calls, view.finish) == (PROSE, [], "length")

    response = post("slow")
    assert (response.status_code, response.json()["error"]["code"]) == (504, "total_timeout")
    site.outcome(stopped=True, trips=["tool_call_bytes", "total_timeout"])
    assert "Traceback" not in site.log()


@pytest.mark.parametrize("server", SERVERS)
def test_a_bad_setting_stops_the_server(server, monkeypatch):
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "deep")
    port = str(free_port())
    command = [argument.replace("{port}", port) for argument in SERVERS[server]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=30)
        finally:
            stop(process)
    assert process.returncode != 0 and "GUARDMW_MAX_DEPTH='deep'" in output
