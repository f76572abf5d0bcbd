"""Prometheus metrics. No label takes client input. docs/monitoring.md lists them."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent import futures

from starlette.requests import Request
from starlette.responses import Response

from idempotency._cases.case import OPEN, Status
from idempotency._cases.cases import Cases
from idempotency._core.errors import StoreError, missing_extra
from idempotency._core.events import Event
from idempotency._engine.reporter import logger
from idempotency.stores._open import as_store
from idempotency.stores._store import Store

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.multiprocess import MultiProcessCollector
except ImportError:
    raise missing_extra("prometheus") from None

__all__ = ["Metrics"]

_DECISIONS = frozenset(("ran", "replayed", "refused", "unprotected"))
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_GROUPS = 100
# Half of Prometheus's default scrape timeout, so that a hung store doesn't take the other metrics with it.
_PATIENCE = 5.0
_SLOW = 0.5


class Metrics:
    """Pass it as `on_event`, and serve `endpoint`. `store` is the middleware's: open cases are read from it."""

    def __init__(self, store: str | Store, *, registry: CollectorRegistry = REGISTRY) -> None:
        self._registry = registry
        self._requests = Counter(
            "idempotency_requests",
            "Protected requests, by what was decided.",
            ("route", "decision", "outcome", "code"),
            registry=registry,
        )
        self._events = Counter(
            "idempotency_case_events",
            "Cases that a worker saw opened, parked, overdue, reconciled or in conflict.",
            ("route", "event"),
            registry=registry,
        )
        self._latency = Histogram(
            "idempotency_store_duration_seconds",
            "The time that a request spent on the store.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._errors = Counter("idempotency_store_errors", "Store commands that failed.", registry=registry)
        self._completed = Gauge(
            "idempotency_last_completed_timestamp_seconds",
            "When a handler last ended done or declined. Zero if none has since the start.",
            multiprocess_mode="max",
            registry=registry,
        )
        self._cases = _OpenCases(as_store(store))
        registry.register(self._cases)

    def __call__(self, event: Event) -> None:
        self._cases.loop = _running_loop()
        if event.kind in _DECISIONS:
            self._requests.labels(event.route or "", event.kind, event.outcome or "", event.code or "").inc()
            if event.store_seconds is not None:
                self._latency.observe(event.store_seconds)
            if event.kind in ("ran", "unprotected") and event.outcome in ("done", "declined"):
                self._completed.set_to_current_time()
        elif event.kind == "store_error":
            self._errors.inc()
        else:
            self._events.labels(event.route or "", event.kind).inc()

    async def endpoint(self, request: Request) -> Response:
        """For `app.add_route("/metrics", metrics.endpoint)`. With PROMETHEUS_MULTIPROC_DIR, it covers every worker."""
        self._cases.loop = asyncio.get_running_loop()
        registry = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            registry = CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
            registry.register(self._cases)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(await asyncio.to_thread(encode, registry), media_type=content_type)


class _OpenCases:
    """Reads the store when it is scraped, because a crash leaves no worker to count it."""

    # The user's own Redis client may be bound to the app's loop, so reads go there once we have seen it.
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, store: Store) -> None:
        self._cases = Cases(store)
        self._lock = threading.Lock()
        self._reading: futures.Future[None] | None = None
        self._rest_until = 0.0
        self._status: Status | None = None

    def describe(self) -> Iterator[GaugeMetricFamily]:
        return _families(Status(counts=dict.fromkeys((*OPEN, "running"), 0), oldest_age=None, groups=()))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        # prometheus_client's own ASGI app collects on the event loop. There we can't wait, and give the last reading.
        on_loop = _running_loop()
        reading = self._start_reading(on_loop or self.loop)
        if on_loop is None:
            with contextlib.suppress(TimeoutError, futures.CancelledError):
                reading.result(_PATIENCE)
        return _families(self._status)

    def _start_reading(self, loop: asyncio.AbstractEventLoop | None) -> futures.Future[None]:
        with self._lock:
            if self._reading is None or (self._reading.done() and time.monotonic() >= self._rest_until):
                if loop is not None and loop.is_running():
                    self._reading = asyncio.run_coroutine_threadsafe(self._read(), loop)
                else:
                    thread = futures.ThreadPoolExecutor(1, "idempotency-metrics")
                    self._reading = thread.submit(asyncio.run, self._read())
                    thread.shutdown(wait=False)
            return self._reading

    async def _read(self) -> None:
        began = time.monotonic()
        try:
            self._status = await self._cases.status()
        except Exception as error:
            self._status = None
            logger.error("Open cases could not be counted: %s", error, exc_info=not isinstance(error, StoreError))
            return
        # With very many cases, counting them may take a tenth of a worker's time and no more.
        took = time.monotonic() - began
        self._rest_until = began + 10 * took if took > _SLOW else 0


def _families(status: Status | None) -> Iterator[GaugeMetricFamily]:
    yield GaugeMetricFamily(
        "idempotency_store_readable", "Whether open cases could be counted.", value=float(status is not None)
    )
    if status is None:
        return
    by_state = GaugeMetricFamily("idempotency_open_cases", "Open cases.", labels=("state",))
    for state in OPEN:
        by_state.add_metric((state,), status.counts[state])
    yield by_state
    by_cause = GaugeMetricFamily(
        "idempotency_open_cases_by_cause", "The largest groups of open cases.", labels=("route", "state", "cause")
    )
    for group in status.groups[:_GROUPS]:
        by_cause.add_metric((group.route, group.state, group.cause), group.count)
    yield by_cause
    yield GaugeMetricFamily(
        "idempotency_oldest_case_age_seconds", "The age of the oldest open case, or zero.", value=status.oldest_age or 0
    )
    yield GaugeMetricFamily(
        "idempotency_running_operations", "Operations under a live lease, less overdue.", value=status.counts["running"]
    )


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
