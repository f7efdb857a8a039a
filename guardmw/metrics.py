"""Prometheus metrics. No label takes a value that a client or a model chooses."""

import os
from collections.abc import Iterator
from copy import copy
from functools import cache
from typing import Any, Self

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send


class Metrics:
    """Records nothing. The guard calls these whether or not metrics are on."""

    def for_profile(self, name: str) -> Self:
        """The same metrics, for the requests of one table in the file."""
        return self

    def reply_began(self) -> None: ...

    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None: ...

    def call_sent(self, dialect: str, size: int) -> None: ...

    def call_malformed(self, dialect: str) -> None: ...

    def repaired(self, dialect: str, kind: str) -> None: ...

    def retried(self, dialect: str, reason: str) -> None: ...

    def passed_unguarded(self, cause: str) -> None: ...

    def tripped(self, dialect: str, reason: str, enforced: bool) -> None: ...

    def upstream_failed(self, cause: str) -> None: ...

    def held_changed(self, change: int) -> None: ...

    def workers_changed(self, change: int) -> None: ...


class _WithoutEmptyProfiles:
    """A collector that leaves the `profile` label off the series that have none."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def collect(self) -> Iterator[Any]:
        for family in self._inner.collect():
            for sample in family.samples if family.name.startswith("guardmw_") else ():
                if sample.labels.get("profile") == "":
                    del sample.labels["profile"]
            yield family


class _Prometheus(Metrics):
    """Records in prometheus_client's default registry."""

    def __init__(self) -> None:
        from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

        registry, self._profile = CollectorRegistry(), ""

        def counter(name: str, doc: str, *labels: str) -> Counter:
            return Counter(f"guardmw_{name}", doc, labels, registry=registry)

        def histogram(name: str, doc: str, buckets: list[float]) -> Histogram:
            return Histogram(f"guardmw_{name}", doc, by_reply, buckets=buckets, registry=registry)

        def gauge(name: str, doc: str) -> Gauge:
            return Gauge(f"guardmw_{name}", doc, multiprocess_mode="livesum", registry=registry)

        by_reply = "dialect", "profile"
        self._streams = counter("streams", "Guarded replies, streamed or not.", *by_reply)
        self._unguarded = counter("unguarded", "Replies not guarded, or not in full.", "cause")
        self._trips = counter("trips", "Trips.", *by_reply, "reason", "enforced")
        self._malformed = counter("malformed_calls", "Calls in text that failed as calls.", *by_reply)
        self._repairs = counter("repairs", "Repairs made to calls.", *by_reply, "kind")
        self._retries = counter("retries", "Times that a model was asked again.", *by_reply, "reason")
        self._upstream = counter("upstream_failures", "Failures of the sidecar's upstream.", "cause")
        self._call_bytes = histogram("tool_call_bytes", "Sizes of whole calls.", [4**n for n in range(3, 13)])
        seconds = [0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]
        self._parse_seconds = histogram("parse_seconds", "Time spent parsing one reply.", seconds)
        self._active = gauge("active_streams", "Replies under way.")
        self._held = gauge("held_bytes", "Bytes held.")
        self._busy = gauge("busy_workers", "Workers at work.")
        REGISTRY.register(_WithoutEmptyProfiles(registry))

    def for_profile(self, name: str) -> Self:
        metrics = copy(self)
        metrics._profile = name
        return metrics

    def reply_began(self) -> None:
        self._active.inc()

    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None:
        self._active.dec()
        if was_guarded:
            self._streams.labels(dialect, self._profile).inc()
            self._parse_seconds.labels(dialect, self._profile).observe(parse_seconds)

    def call_sent(self, dialect: str, size: int) -> None:
        self._call_bytes.labels(dialect, self._profile).observe(size)

    def call_malformed(self, dialect: str) -> None:
        self._malformed.labels(dialect, self._profile).inc()

    def repaired(self, dialect: str, kind: str) -> None:
        self._repairs.labels(dialect, self._profile, kind).inc()

    def retried(self, dialect: str, reason: str) -> None:
        self._retries.labels(dialect, self._profile, reason).inc()

    def passed_unguarded(self, cause: str) -> None:
        self._unguarded.labels(cause).inc()

    def tripped(self, dialect: str, reason: str, enforced: bool) -> None:
        self._trips.labels(dialect, self._profile, reason, str(enforced).lower()).inc()

    def upstream_failed(self, cause: str) -> None:
        self._upstream.labels(cause).inc()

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
        workers = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
        registry.register(_WithoutEmptyProfiles(workers))

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        page = await to_thread.run_sync(generate_latest, registry)
        await Response(page, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)

    return serve
