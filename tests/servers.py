"""Real servers on loopback, for tests."""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn

ROOT = Path(__file__).parent.parent


def wait_until(condition, timeout=10.0):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still false after {timeout} s")
        time.sleep(0.005)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class QuickServer(uvicorn.Server):
    """Stops in milliseconds, where uvicorn polls and sleeps for tenths of a second."""

    def __init__(self, config):
        super().__init__(config)
        self.start_is_over = threading.Event()  # even if the start failed
        self.stopping = Future()
        # uvicorn's own main loop would set these, with a date and its name besides.
        self.server_state.default_headers = [(name.encode(), text.encode()) for name, text in config.headers]

    async def main_loop(self):
        self.start_is_over.set()
        await asyncio.wrap_future(self.stopping)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        await asyncio.sleep(0)  # lets a connection that was just accepted register itself
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=2)
        await self.lifespan.shutdown()


@contextmanager
def serve(app, **config):
    """Serve an ASGI app with uvicorn in a thread, and yield its URL, such as `http://127.0.0.1:4711`.

    Keywords go to `uvicorn.Config`. The app's exceptions are logged, so `caplog` has them.
    """
    server = QuickServer(
        uvicorn.Config(app, **{"log_config": None, "access_log": False, "ws": "none", **config})
    )

    def run(listener):
        try:
            with suppress(SystemExit):  # uvicorn's answer to a failed start-up
                server.run([listener])
        finally:
            server.start_is_over.set()

    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=run, args=[listener], daemon=True)
        thread.start()
        try:
            server.start_is_over.wait(30)
            if not server.started:
                raise RuntimeError("uvicorn did not start")
            yield url
        finally:
            server.stopping.set_result(None)
            thread.join(15)
        assert not thread.is_alive(), "the app would not stop"


@dataclass
class ServerProcess:
    url: str
    process: subprocess.Popen
    log: Path

    def output(self):
        """All that it has written to stdout and stderr."""
        return self.log.read_text(errors="replace")


@contextmanager
def serve_command(*command, env=None, port=None, timeout=30.0, grace=10.0):
    """Run a server from the project's root, with `{port}` in its arguments filled in, until it listens.

    It inherits no `GUARDMW_` variable, and `env` adds to the rest. At the end it has `grace` seconds to stop.
    """
    port = port or free_port()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GUARDMW_")}
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("wb") as log:
        process = subprocess.Popen(
            [str(argument).replace("{port}", str(port)) for argument in command],
            cwd=ROOT,
            env=inherited | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = ServerProcess(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), timeout)
            if process.poll() is not None:
                raise RuntimeError(f"the server exited with {process.returncode}:\n{server.output()}")
            yield server
        finally:
            stop(process, grace)
            print(server.output())  # pytest shows this when the test fails


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stop(process, grace=10.0):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # its workers too
    process.wait()
