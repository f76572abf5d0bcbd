"""What goes on between requests, on one event loop: renewals, and writes that wait for the store to come back."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from idempotency._engine.lease import Lease


class Keeper:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.held: set[Lease] = set()
        # By owner. A retry that meets one of these saves it first, and so needn't be told "in flight".
        self.unsaved: dict[bytes, Lease] = {}
        # For work in a thread that holds the GIL. Several such threads at once would starve the event loop.
        self.gil_turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf

    def hold(self, lease: Lease) -> None:
        self.held.add(lease)
        if lease.renew_at < self._wake_at:
            self._wake(lease.renew_at)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self, patience: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.unsaved:
            await asyncio.wait([self.spawn(lease.flush()) for lease in self.unsaved.values()], timeout=patience)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _wake(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._wake_at = when
        # The timer serves every request, so it must not carry the context of the one that set it.
        self._timer = self.loop.call_at(when, self._renew_what_is_due, context=contextvars.Context())

    def _renew_what_is_due(self) -> None:
        # One timer for all leases: most handlers end long before it fires, and then cost it nothing.
        self._timer, self._wake_at = None, math.inf
        soon = self.loop.time() + 0.01
        for lease in [lease for lease in self.held if lease.renew_at <= soon]:
            self.held.remove(lease)
            self.spawn(lease.renew())
        if self.held:
            self._wake(min(lease.renew_at for lease in self.held))
