"""Prometheus metrics. Only the label `model` takes a value that a client chooses."""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Any, Self

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw.telemetry import logs
from guardmw.violations import printable_name

MAX_MODELS = 128
_MAX_CANDIDATES = 1024

_BY_REPLY = "dialect", "profile"
_COUNTERS = {  # each with its help and its labels
    "streams": ("Guarded replies, streamed or not.", *_BY_REPLY),
    "replies": ("Replies, by their worst outcome.", "profile", "model", "outcome"),
    "calls": ("The calls that models made.", "profile", "model", "outcome"),
    "unguarded": ("Replies not guarded, or not in full.", "cause"),
    "trips": ("Trips.", *_BY_REPLY, "reason", "enforced"),
    "malformed_calls": ("Calls in text that failed as calls.", *_BY_REPLY),
    "repairs": ("Repairs made to calls.", *_BY_REPLY, "kind"),
    "retries": ("Times that a model was asked again.", *_BY_REPLY, "reason"),
    "upstream_failures": ("Failures of the sidecar's upstream.", "cause"),
}
_SECONDS = [0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]
_HISTOGRAMS = {
    "tool_call_bytes": ("Sizes of whole calls.", [4**n for n in range(3, 13)]),
    "parse_seconds": ("Time spent parsing one reply.", _SECONDS),
}
_GAUGES = {
    "active_streams": "Replies under way.",
    "held_bytes": "Bytes held.",
    "busy_workers": "Workers at work.",
}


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
        name = printable_name(model)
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
    """The guard calls these whether or not metrics are on. With no `series` they record nothing."""

    def __init__(self, series: Mapping[str, Any] | None = None) -> None:
        self.is_on = series is not None
        self._series = series or {}
        self._profile = ""
        self._models = ModelLabels()

    def for_profile(self, name: str) -> Self:
        """The same metrics, for the requests of one table in the file."""
        metrics = copy(self)
        metrics._profile = name
        return metrics

    def _add(self, name: str, *labels: str, amount: float = 1) -> None:
        """With several processes the counts are kept in files, which may fail. A reply must not."""
        if self.is_on:
            try:
                series = self._series[name].labels(*labels) if labels else self._series[name]
                (series.observe if name in _HISTOGRAMS else series.inc)(amount)
            except Exception as error:
                _log_once(getattr(error, "strerror", None) or type(error).__name__)

    def reply_began(self) -> None:
        self._add("active_streams")

    def reply_ended(self, dialect: str, parse_seconds: float, was_guarded: bool) -> None:
        self._add("active_streams", amount=-1)
        if was_guarded:
            self._add("streams", dialect, self._profile)
            self._add("parse_seconds", dialect, self._profile, amount=parse_seconds)

    def count_outcomes(self, model: str | None, was_answered: bool, reply: str, calls: Counter[str]) -> None:
        label = self._models.label_for(model, was_answered) if self.is_on else ""
        self._add("replies", self._profile, label, reply)
        for outcome, count in calls.items():
            self._add("calls", self._profile, label, outcome, amount=count)

    def call_sent(self, dialect: str, size: int) -> None:
        self._add("tool_call_bytes", dialect, self._profile, amount=size)

    def call_malformed(self, dialect: str) -> None:
        self._add("malformed_calls", dialect, self._profile)

    def repaired(self, dialect: str, kind: str) -> None:
        self._add("repairs", dialect, self._profile, kind)

    def retried(self, dialect: str, reason: str) -> None:
        self._add("retries", dialect, self._profile, reason)

    def passed_unguarded(self, cause: str) -> None:
        self._add("unguarded", cause)

    def tripped(self, dialect: str, reason: str, enforced: bool) -> None:
        self._add("trips", dialect, self._profile, reason, str(enforced).lower())

    def upstream_failed(self, cause: str) -> None:
        self._add("upstream_failures", cause)

    def held_changed(self, change: int) -> None:
        self._add("held_bytes", amount=change)

    def workers_changed(self, change: int) -> None:
        self._add("busy_workers", amount=change)


@cache
def _log_once(detail: str) -> None:
    logs.error("guardmw.metrics_failed", detail=detail)


@cache
def prometheus() -> Metrics:
    """The process's metrics. They live in the default registry, beside the host's own."""
    try:
        import prometheus_client as client
    except ImportError:
        raise ImportError("metrics need the metrics extra: pip install 'guardmw[metrics]'") from None
    series: dict[str, Any] = {}
    for name, (doc, *labels) in _COUNTERS.items():
        series[name] = client.Counter(f"guardmw_{name}", doc, labels)
    for name, (doc, buckets) in _HISTOGRAMS.items():
        series[name] = client.Histogram(f"guardmw_{name}", doc, _BY_REPLY, buckets=buckets)
    for name, doc in _GAUGES.items():
        series[name] = client.Gauge(f"guardmw_{name}", doc, multiprocess_mode="livesum")
    return Metrics(series)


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
