"""Prometheus metrics. Only the label `model` takes a value that a client chooses."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, wraps
from typing import Any, Self, TypeVar, cast

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw.telemetry import logs
from guardmw.violations import NAME_CHARACTERS, printable

Method = TypeVar("Method", bound=Callable[..., None])

MAX_MODELS = 128
_MAX_CANDIDATES = 1024


class ModelLabels:
    """Gives up to `MAX_MODELS` names a label. A series cannot be taken back, so each has to be earned.

    Some servers answer to any name. So the first 16 labels take one answered request each, and every further
    16 take four times as many: junk that comes once fills only the first 16.
    """

    def __init__(self) -> None:
        self._labels: set[str] = set()
        self._candidates: Counter[str] = Counter()
        self._lock = threading.Lock()

    def label_for(self, model: str | None, was_answered: bool) -> str:
        name = printable((model or "")[:NAME_CHARACTERS])[:NAME_CHARACTERS]
        with self._lock:
            if name and was_answered and name not in self._labels and len(self._labels) < MAX_MODELS:
                self._candidates[name] += 1
                if self._candidates[name] >= 4 ** (len(self._labels) // 16):
                    self._labels.add(name)
                    del self._candidates[name]
                elif len(self._candidates) > _MAX_CANDIDATES:
                    self._candidates = Counter(dict(self._candidates.most_common(_MAX_CANDIDATES // 2)))
        return name if name in self._labels or not name else "(others)"


class Metrics:
    """Records nothing. The guard calls these whether or not metrics are on."""

    is_on = False

    def for_profile(self, name: str) -> Self:
        """The same metrics, for the requests of one table in the file."""
        return self

    def reply_began(self) -> None: ...

    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None: ...

    def count_outcomes(
        self, model: str | None, was_answered: bool, reply: str, calls: Mapping[str, int]
    ) -> None: ...

    def call_sent(self, dialect: str, size: int) -> None: ...

    def call_malformed(self, dialect: str) -> None: ...

    def repaired(self, dialect: str, kind: str) -> None: ...

    def retried(self, dialect: str, reason: str) -> None: ...

    def passed_unguarded(self, cause: str) -> None: ...

    def tripped(self, dialect: str, reason: str, enforced: bool) -> None: ...

    def upstream_failed(self, cause: str) -> None: ...

    def held_changed(self, change: int) -> None: ...

    def workers_changed(self, change: int) -> None: ...


def _never_raising(method: Method) -> Method:
    """With several processes the counts are kept in files, which may fail. A reply must not."""

    @wraps(method)
    def record(*arguments: Any, **keywords: Any) -> None:
        try:
            method(*arguments, **keywords)
        except Exception as error:
            _log_once(getattr(error, "strerror", None) or type(error).__name__)

    return cast(Method, record)


@cache
def _log_once(detail: str) -> None:
    logs.error("guardmw.metrics_failed", detail=detail)


class _Prometheus(Metrics):
    """Records in prometheus_client's default registry."""

    is_on = True

    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge, Histogram

        self._profile = ""
        self._models = ModelLabels()

        def counter(name: str, doc: str, *labels: str) -> Counter:
            return Counter(f"guardmw_{name}", doc, labels)

        def histogram(name: str, doc: str, buckets: list[float]) -> Histogram:
            return Histogram(f"guardmw_{name}", doc, by_reply, buckets=buckets)

        def gauge(name: str, doc: str) -> Gauge:
            return Gauge(f"guardmw_{name}", doc, multiprocess_mode="livesum")

        by_reply = "dialect", "profile"
        self._streams = counter("streams", "Guarded replies, streamed or not.", *by_reply)
        self._replies = counter("replies", "Replies, by their worst outcome.", "profile", "model", "outcome")
        self._calls = counter("calls", "The calls that models made.", "profile", "model", "outcome")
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

    def for_profile(self, name: str) -> Self:
        metrics = copy(self)
        metrics._profile = name
        return metrics

    @_never_raising
    def reply_began(self) -> None:
        self._active.inc()

    @_never_raising
    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None:
        self._active.dec()
        if was_guarded:
            self._streams.labels(dialect, self._profile).inc()
            self._parse_seconds.labels(dialect, self._profile).observe(parse_seconds)

    @_never_raising
    def count_outcomes(
        self, model: str | None, was_answered: bool, reply: str, calls: Mapping[str, int]
    ) -> None:
        label = self._models.label_for(model, was_answered)
        self._replies.labels(self._profile, label, reply).inc()
        for outcome, count in calls.items():
            self._calls.labels(self._profile, label, outcome).inc(count)

    @_never_raising
    def call_sent(self, dialect: str, size: int) -> None:
        self._call_bytes.labels(dialect, self._profile).observe(size)

    @_never_raising
    def call_malformed(self, dialect: str) -> None:
        self._malformed.labels(dialect, self._profile).inc()

    @_never_raising
    def repaired(self, dialect: str, kind: str) -> None:
        self._repairs.labels(dialect, self._profile, kind).inc()

    @_never_raising
    def retried(self, dialect: str, reason: str) -> None:
        self._retries.labels(dialect, self._profile, reason).inc()

    @_never_raising
    def passed_unguarded(self, cause: str) -> None:
        self._unguarded.labels(cause).inc()

    @_never_raising
    def tripped(self, dialect: str, reason: str, enforced: bool) -> None:
        self._trips.labels(dialect, self._profile, reason, str(enforced).lower()).inc()

    @_never_raising
    def upstream_failed(self, cause: str) -> None:
        self._upstream.labels(cause).inc()

    @_never_raising
    def held_changed(self, change: int) -> None:
        self._held.inc(change)

    @_never_raising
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
