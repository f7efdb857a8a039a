"""The Ray Serve example with two local replicas: `make test-ray`.

Ray probes outside addresses, so this runs only in a network namespace that has no route out.
"""

import sys
from pathlib import Path

import httpx2
import pytest

from tests.project.asking import assert_calls_the_weather, assert_trips, request
from tests.servers import serve_command, wait_until

URL = "http://127.0.0.1:8000"  # Ray's default, which is free in a namespace of our own


@pytest.fixture(scope="module", autouse=True)
def deployment():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "this network has routes out; run `make test-ray`"
    command = [Path(sys.executable).with_name("serve"), "run", "examples.ray_serve:deployment"]
    env = {"RAY_USAGE_STATS_ENABLED": "0", "GUARDMW_ENDING": "finish"}
    with serve_command(*command, env=env, port=8000, timeout=240):
        wait_until(lambda: httpx2.get(f"{URL}/docs", timeout=60).is_success, timeout=120)
        yield


def test_a_call_is_parsed():
    assert_calls_the_weather(URL)


def test_a_stall_trips():
    assert_trips(URL, "Now stall", "idle_timeout")


def test_a_runaway_trips():
    assert_trips(URL, "Count forever", "tool_call_bytes")


def test_both_replicas_guard():
    replicas = set()

    def seen_both():
        body = {**request("Count forever"), "stream": True}
        response = httpx2.post(f"{URL}/v1/chat/completions", json=body, timeout=60)
        assert '"tool_call_bytes"' in response.text
        assert response.text.endswith("data: [DONE]\n\n")
        replicas.add(response.headers["x-replica"])
        return len(replicas) == 2

    wait_until(seen_both, timeout=120)
