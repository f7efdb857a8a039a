"""The sidecar: the guard around the proxy, with its own routes, logs and processes."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import structlog
import uvicorn
from starlette.responses import JSONResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.supervisors import Multiprocess

from guardmw import GuardMiddleware, Settings, metrics_app
from guardmw.cli.proxy import Proxy
from guardmw.dialects.routes import Routes

# Under a prefix of our own, since model servers have a /health and a /metrics too.
HEALTH_PATH = "/guardmw/health"
METRICS_PATH = "/guardmw/metrics"
METRICS_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

# Longer than the 60 s of nginx and most load balancers, so that they close an idle connection first.
KEEP_ALIVE_SECONDS = 75
STARTUP_FAILURE = 3  # as uvicorn's own command reports it


def create_app(upstream: str) -> ASGIApp:
    settings = Settings.from_env()
    proxy = Proxy(upstream, Routes(settings.routes))
    own_routes: dict[str, ASGIApp] = {HEALTH_PATH: JSONResponse({"status": "ok"})}

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        if settings.metrics:
            own_routes[METRICS_PATH] = metrics_app()
        async with proxy:
            yield

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await own_routes.get(scope["path"], proxy)(scope, receive, send)

    return GuardMiddleware(Router(default=dispatch, redirect_slashes=False, lifespan=lifespan))


def create_worker_app(upstream: str) -> ASGIApp:
    log_as_json()  # a worker is a new interpreter
    return create_app(upstream)


def serve(upstream: str, host: str, port: int, workers: int) -> int:
    log_as_json()
    allow_all_open_files()
    # Also for several workers, so that a bad setting is reported before they start.
    app = create_app(upstream)
    config = uvicorn.Config(
        app if workers == 1 else partial(create_worker_app, upstream),
        factory=workers > 1,
        host=host,
        port=port,
        workers=workers,
        lifespan="on",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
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
    with shared_metrics(Settings.from_env().metrics):
        supervisor = Supervisor(config, sockets=[config.bind_socket()])
        supervisor.run()
    return (
        STARTUP_FAILURE if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes) else 0
    )


class Supervisor(Multiprocess):
    """uvicorn's supervisor of several workers."""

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


def log_as_json() -> None:
    """One JSON object a line on stderr, for our records, uvicorn's and Python's warnings alike."""
    common: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            *common,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=common,
        processors=[
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.processors.format_exc_info,  # without local variables, which hold prompts
            structlog.processors.JSONRenderer(),
        ],
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
