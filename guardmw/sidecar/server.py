"""Runs the sidecar under uvicorn, in one process or several."""

import math
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from uvicorn.supervisors import Multiprocess

from guardmw.sidecar.app import Beside, Sidecar, SidecarSources
from guardmw.sidecar.logs import log_as_json
from guardmw.sidecar.signals import ENDING_SECONDS, handling_signals, release_hangups
from guardmw.sidecar.stalls import WatchedProtocol

METRICS_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

# Longer than the 60 s of nginx and most load balancers, so that they close an idle connection first.
KEEP_ALIVE_SECONDS = 75
# A worker that is silent for so long is killed. On a busy machine, uvicorn's 5 s are too few to start in.
_HEALTH_CHECK_SECONDS = 20
STARTUP_FAILURE = 3  # as uvicorn's own command reports it


def create_worker_app(sources: SidecarSources, beside: Beside) -> Sidecar:
    log_as_json()  # a worker is a new interpreter
    return Sidecar(sources, beside)


def serve(sources: SidecarSources, host: str, port: int, workers: int, drain_timeout: float | None) -> int:
    allow_all_open_files()
    supervisor_id = os.getpid() if workers > 1 else None
    beside = partial(handling_signals, drain_timeout=drain_timeout, supervisor=supervisor_id)
    app = Sidecar(sources, beside)  # also for several workers, so that a bad setting is reported here
    # By then every connection is gone. uvicorn cancels what outlives one, such as a slow `on_trip`.
    last_moment = None if drain_timeout is None else math.ceil(drain_timeout + ENDING_SECONDS)
    config = uvicorn.Config(
        app if workers == 1 else partial(create_worker_app, sources, beside),
        factory=workers > 1,
        interface="asgi3",
        host=host,
        port=port,
        workers=workers,
        http=WatchedProtocol,
        lifespan="on",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_worker_healthcheck=_HEALTH_CHECK_SECONDS,
        timeout_graceful_shutdown=last_moment,
        log_config=None,
        access_log=False,  # it would record queries, which may hold keys
        proxy_headers=False,
        server_header=False,  # the upstream's pass through
        date_header=False,
    )
    if workers == 1:
        server = uvicorn.Server(config)
        # Once it has drained, uvicorn raises the signal again for the handler that it found.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        server.run()
        return 0 if server.started else STARTUP_FAILURE
    with shared_metrics(sources.load().default.settings.metrics):
        supervisor = Supervisor(config, sources)
        supervisor.run()
    has_failed = any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes)
    return STARTUP_FAILURE if has_failed else 0


class Supervisor(Multiprocess):
    """uvicorn's supervisor of several workers."""

    def __init__(self, config: uvicorn.Config, sources: SidecarSources) -> None:
        super().__init__(config, sockets=[config.bind_socket()])
        self._sources = sources

    def init_processes(self) -> None:
        super().init_processes()
        release_hangups()

    def handle_hup(self) -> None:
        """Each worker reloads in place, so no stream is lost. Our own copy is for workers yet to start."""
        if self._sources.reload():
            for pid in filter(None, (worker.pid for worker in self.processes)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGHUP)

    def terminate_all(self) -> None:
        # Left open, this copy of the socket would accept connections during the drain that nobody answers.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()

    def keep_subprocess_alive(self) -> None:
        before = {worker.pid for worker in self.processes}
        super().keep_subprocess_alive()
        for pid in before - {worker.pid for worker in self.processes}:
            forget_gauges(pid)


def forget_gauges(pid: int | None) -> None:
    """A dead worker holds no bytes and runs no parser, whatever it last wrote."""
    if METRICS_DIRECTORY in os.environ:
        with suppress(ImportError):
            from prometheus_client import multiprocess

            multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]


@contextmanager
def shared_metrics(enabled: bool) -> Iterator[None]:
    """Give the workers a directory in which their metrics add up, unless the operator has named one."""
    if not enabled or os.environ.get(METRICS_DIRECTORY):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="guardmw-metrics-") as directory:
        os.environ[METRICS_DIRECTORY] = directory
        try:
            yield
        finally:
            del os.environ[METRICS_DIRECTORY]


def allow_all_open_files() -> None:
    """A stream takes two sockets, so the usual soft limit of 1,024 would be a ceiling of 500 streams."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS reports no hard limit, and then refuses more than this.
        wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
