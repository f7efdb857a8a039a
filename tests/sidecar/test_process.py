"""`guardmw serve` as a process: its options, its workers and its signals."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import httpx2
import pytest
from starlette.responses import StreamingResponse

from guardmw.cli import build_parser
from guardmw.testing import Call, ScriptedModel, Stall
from tests.servers import is_listening, serve, serve_command, wait_until
from tests.sidecar.running import (
    ASK,
    CHAT,
    SERVE,
    log_records,
    metric,
    openai_client,
    paused,
    sidecar_process,
    wait_for_workers,
    worker_ids,
)
from tests.thinning import sample, thinned


class TestProcess:
    @pytest.mark.parametrize("workers", sample([1], [1, 2]))  # test_signals.py drains two
    def test_sigterm_drains(self, workers):
        go_on = []

        async def events():
            async for event in ScriptedModel("Hello").events(ASK):
                yield event
                while not go_on:
                    await anyio.sleep(0.01)

        app = StreamingResponse(events(), media_type="text/event-stream")
        with (
            serve(app, lifespan="off") as upstream,
            sidecar_process(upstream, "--workers", workers) as server,
        ):
            wait_for_workers(server, workers)
            with openai_client(server.url) as client, client.chat.completions.stream(**ASK) as stream:
                server.process.terminate()
                wait_until(lambda: "Waiting for connections to close" in server.output())
                wait_until(lambda: not is_listening(int(server.url.rpartition(":")[2])))
                go_on.append(True)
                assert stream.get_final_completion().choices[0].message.content == "Hello"
            assert server.process.wait(20) == 0
            assert {record["level"] for record in log_records(server)} == {"info"}

    def test_metrics_add_up_under_two_workers_and_forget_a_killed_workers_held_bytes(self, tmp_path):
        settings = tmp_path / "guardmw.env"
        settings.write_text("GUARDMW_METRICS=true\nGUARDMW_MAX_TOOL_CALL_BYTES=10000\n")
        options, streamed = ["--workers", 2, "--env-file", settings], {**ASK, "stream": True}

        def script(request):
            return Call(
                "write", '{"text": "' + "a" * (9000 if request["model"] == "held" else 11000)
            ), Stall()

        with (
            serve(ScriptedModel(script, token_size=9000)) as upstream,
            sidecar_process(upstream, *options, TMPDIR=str(tmp_path)) as server,
        ):
            wait_for_workers(server, 2)
            for pid, requests in zip(worker_ids(server), (2, 3), strict=True):
                with paused(pid):
                    for _ in range(requests):
                        assert "tool_call_bytes" in httpx2.post(server.url + CHAT, json=streamed).text
            wait_until(lambda: metric(server, "guardmw_streams_total") == 5)
            for pid in worker_ids(server):
                with paused(pid):
                    assert metric(server, "guardmw_trips_total") == 5
            trips = [record for record in log_records(server) if record["event"] == "guardmw.trip"]
            assert [(trip["reason"], trip["level"]) for trip in trips] == [("tool_call_bytes", "warning")] * 5

            wait_until(lambda: metric(server, "guardmw_held_bytes") == 0)
            with httpx2.stream("POST", server.url + CHAT, json={**streamed, "model": "held"}):
                wait_until(lambda: metric(server, "guardmw_held_bytes") > 0)
                for pid in worker_ids(server):
                    os.kill(pid, signal.SIGKILL)
            wait_for_workers(server, 4)
            wait_until(lambda: metric(server, "guardmw_held_bytes") == 0)

            assert list(tmp_path.glob("guardmw-metrics-*"))
            server.process.terminate()
            server.process.wait(20)
        assert list(tmp_path.iterdir()) == [settings]

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_the_soft_limit_on_open_files_is_raised(self):
        command = [*SERVE, "--upstream", "http://127.0.0.1:1", "--port", "{port}"]
        with serve_command("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *command, grace=0) as server:
            limits = Path(f"/proc/{server.process.pid}/limits").read_text()
        soft, hard = re.search(r"open files +(\d+) +(\d+)", limits).groups()
        assert soft == hard

    @pytest.mark.parametrize("workers", ["1", "2"])
    @pytest.mark.parametrize(
        ("name", "value"), [("IDLE_TIMEOUT", "soon"), ("FORMAT", "absent.module:Parser")]
    )
    @thinned
    def test_a_bad_setting_stops_it(self, name, value, workers):
        result = subprocess.run(
            [*SERVE, "--upstream", "http://127.0.0.1:1", "--port", "0", "--workers", workers],
            env={**os.environ, f"GUARDMW_{name}": value},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 2
        assert f"GUARDMW_{name}" in result.stderr
        assert "Traceback" not in result.stderr

    def test_it_listens_on_loopback_by_default(self):
        assert build_parser().parse_args(["serve", "--upstream", "http://[::1]:8000"]).host == "127.0.0.1"

    @pytest.mark.parametrize(
        ("option", "value", "message"),
        [
            ("--upstream", "localhost:8000", "http or https URL"),
            ("--upstream", "http://localhost:port", "http or https URL"),
            ("--upstream", "http://user:key@localhost", "leave out credentials"),
            ("--upstream", "http://localhost?key=1", "leave out credentials"),
            ("--port", "65536", "a port from 0 to 65535"),
            ("--workers", "0", "at least 1"),
        ],
    )
    def test_a_bad_option_is_explained(self, option, value, message, capsys):
        with pytest.raises(SystemExit):
            build_parser().parse_args(["serve", "--upstream", "http://localhost", option, value])
        assert message in capsys.readouterr().err
