"""Events for hooks, and the log lines that need no set-up."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from idempotency._core import transitions
from idempotency._core.events import Event, Kind
from idempotency._core.record import Record

logger = logging.getLogger("idempotency")

Hook = Callable[[Event], object]

_WARNINGS = {
    "opened": "has an unknown outcome (%s). Check the target system, then confirm or release it",
    "parked": "is parked (%s). Mend the cause, then release, redeliver or discard it",
    "overdue": "is overdue (%s)",
    "conflict": "was taken over or settled while an attempt still ran (%s). It may have taken effect twice",
}


class Reporter:
    def __init__(self, hooks: Sequence[Hook] = ()) -> None:
        self.hooks = tuple(hooks)
        self._running: set[asyncio.Future[Any]] = set()
        self._said: set[str] = set()
        self._quiet_until = 0.0

    def emit(self, kind: Kind, **fields: Any) -> None:
        event = Event(kind=kind, **fields)
        for hook in self.hooks:
            try:
                if inspect.isawaitable(result := hook(event)):
                    task = asyncio.ensure_future(result)
                    self._running.add(task)
                    task.add_done_callback(self._hook_ended)
            except Exception:
                logger.exception("An on_event hook failed")

    def case(self, kind: Kind, name: str, record: Record, cause: str) -> None:
        if kind in _WARNINGS:
            message = f"Operation %s (key %r, %r) {_WARNINGS[kind]}."
            logger.warning(message, name, record.key, f"{record.method} {record.path}", cause)
        self.emit(
            kind,
            outcome=transitions.outcome_of(record),
            cause=cause,
            route=record.route or None,
            method=record.method,
            operation=name,
            key=record.key,
            caller=record.caller,
        )

    def opened(self, name: str, record: Record) -> None:
        self.case("parked" if record.state == "parked" else "opened", name, record, cause_of(record))

    def store_error(self, name: str, error: Exception) -> None:
        # An outage fails every request. The events count them; the log need only say that it goes on.
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 5
            logger.error("The idempotency store failed: %s", error)
        self.emit("store_error", operation=name, cause=str(error))

    def once(self, message: str, *arguments: object) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message, *arguments)

    def _hook_ended(self, task: asyncio.Future[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("An on_event hook failed", exc_info=task.exception())


def cause_of(record: Record) -> str:
    return record.attempts[-1].cause if record.attempts else ""
