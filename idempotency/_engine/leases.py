"""Renewing the leases of one event loop.

One timer serves them all. Most attempts end long before it fires, and then cost it nothing.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from idempotency._engine.reporter import Reporter


class Holder(Protocol):
    async def renew(self) -> None:
        """Write the record again, and call `Leases.hold` for the next time."""


class Leases:
    def __init__(self, reporter: Reporter, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self._reporter = reporter
        self._spawn = spawn
        self._loop = asyncio.get_running_loop()
        self._renew_at: dict[Holder, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        self._shortest = math.inf

    def hold(self, holder: Holder, when: float, lease: float) -> None:
        """`when` is the loop's time for the renewal, and `lease` is in seconds."""
        self._renew_at[holder] = when
        if lease < self._shortest:
            self._shortest = lease
        # A timer that is due is left to fire. On a busy loop, each turn's late holders would put it off to the next.
        if when < self._wake_at and self._loop.time() < self._wake_at:
            self._wake(when)

    def release(self, holder: Holder) -> None:
        self._renew_at.pop(holder, None)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _wake(self, when: float) -> None:
        self.close()
        self._wake_at = max(when, self._loop.time())
        # The timer serves every request, so it must not carry the context of the one that set it.
        self._timer = self._loop.call_at(when, self._renew_what_is_due, context=contextvars.Context())

    def _renew_what_is_due(self) -> None:
        now = self._loop.time()
        if now - self._wake_at > self._shortest / 3:
            self._reporter.warn(
                "The event loop was blocked, or this process was paused, for at least %.1f s. A lease of %g s lapses "
                "when that takes two thirds of it. Move blocking calls out of `async def` code, or raise `lease`.",
                now - self._wake_at,
                self._shortest,
            )
        self._timer, self._wake_at = None, math.inf
        for holder in [holder for holder, when in self._renew_at.items() if when <= now + 0.01]:
            del self._renew_at[holder]
            self._spawn(holder.renew())
        if self._renew_at:
            self._wake(min(self._renew_at.values()))
        else:
            self._shortest = math.inf
