"""Prometheus metrics. No label takes a value that a client or a model chooses."""

import os
from functools import cache

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send


class Metrics:
    """Records nothing. The guard calls these whether or not metrics are on."""

    def reply_began(self) -> None: ...

    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None: ...

    def call_sent(self, dialect: str, size: int) -> None: ...

    def call_malformed(self, dialect: str) -> None: ...

    def repaired(self, dialect: str, kind: str) -> None: ...

    def retried(self, dialect: str, reason: str) -> None: ...

    def passed_unguarded(self, cause: str) -> None: ...

    def tripped(self, dialect: str, reason: str, enforced: bool) -> None: ...

    def held_changed(self, change: int) -> None: ...

    def workers_changed(self, change: int) -> None: ...


class _Prometheus(Metrics):
    """Records in prometheus_client's default registry."""

    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge, Histogram

        by_dialect = ["dialect"]
        self._streams = Counter("guardmw_streams", "Guarded replies, streamed or not.", by_dialect)
        self._unguarded = Counter("guardmw_unguarded", "Replies not guarded, or not in full.", ["cause"])
        self._trips = Counter("guardmw_trips", "Trips.", ["dialect", "reason", "enforced"])
        self._malformed = Counter(
            "guardmw_malformed_calls", "Calls in text that failed as calls.", by_dialect
        )
        self._repairs = Counter("guardmw_repairs", "Repairs made to calls.", ["dialect", "kind"])
        self._retries = Counter(
            "guardmw_retries", "Times that a model was asked again.", ["dialect", "reason"]
        )
        self._call_bytes = Histogram(
            "guardmw_tool_call_bytes",
            "Sizes of whole calls.",
            by_dialect,
            buckets=[4**n for n in range(3, 13)],
        )
        self._parse_seconds = Histogram(
            "guardmw_parse_seconds",
            "Time spent parsing one reply.",
            by_dialect,
            buckets=[0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30],
        )
        self._active = Gauge("guardmw_active_streams", "Replies under way.", multiprocess_mode="livesum")
        self._held = Gauge("guardmw_held_bytes", "Bytes held.", multiprocess_mode="livesum")
        self._busy = Gauge("guardmw_busy_workers", "Workers at work.", multiprocess_mode="livesum")

    def reply_began(self) -> None:
        self._active.inc()

    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None:
        self._active.dec()
        if was_guarded:
            self._streams.labels(dialect).inc()
            self._parse_seconds.labels(dialect).observe(parse_seconds)

    def call_sent(self, dialect: str, size: int) -> None:
        self._call_bytes.labels(dialect).observe(size)

    def call_malformed(self, dialect: str) -> None:
        self._malformed.labels(dialect).inc()

    def repaired(self, dialect: str, kind: str) -> None:
        self._repairs.labels(dialect, kind).inc()

    def retried(self, dialect: str, reason: str) -> None:
        self._retries.labels(dialect, reason).inc()

    def passed_unguarded(self, cause: str) -> None:
        self._unguarded.labels(cause).inc()

    def tripped(self, dialect: str, reason: str, enforced: bool) -> None:
        self._trips.labels(dialect, reason, str(enforced).lower()).inc()

    def held_changed(self, change: int) -> None:
        self._held.inc(change)

    def workers_changed(self, change: int) -> None:
        self._busy.inc(change)


@cache
def prometheus() -> Metrics:
    """The process's metrics. They live in the default registry, beside the host's own."""
    try:
        return _Prometheus()
    except ImportError:
        raise ImportError("metrics need the metrics extra: pip install 'guardmw[metrics]'") from None


def metrics_app() -> ASGIApp:
    """An ASGI app that serves the metrics: of all worker processes, if PROMETHEUS_MULTIPROC_DIR is set."""
    prometheus()
    from anyio import to_thread
    from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, generate_latest
    from prometheus_client.multiprocess import MultiProcessCollector

    registry = REGISTRY
    if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        page = await to_thread.run_sync(generate_latest, registry)
        await Response(page, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)

    return serve
