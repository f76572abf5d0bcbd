"""Duplicates that wait for the original. All that wait for one operation, on one event loop, share one poller."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from idempotency._core.errors import StoreError, UnreadableError
from idempotency._engine.engine import Engine

_SLOWEST_POLL = 0.25


class Waiting:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pollers: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Task[None]] = {}
        self._waiters: Counter[asyncio.Task[None]] = Counter()

    @contextlib.contextmanager
    def until_it_ends(self, name: str) -> Iterator[asyncio.Task[None]]:
        """A task that is done when the operation is no longer running, or can't be read."""
        slot = (asyncio.get_running_loop(), name)
        poller = self._pollers.get(slot)
        if poller is None or poller.done():
            poller = self._pollers[slot] = self._engine.keeper().spawn(self._poll(name))
        self._waiters[poller] += 1
        try:
            yield poller
        finally:
            self._waiters[poller] -= 1
            if not self._waiters[poller]:
                del self._waiters[poller]
                poller.cancel()
                if self._pollers.get(slot) is poller:
                    del self._pollers[slot]

    async def _poll(self, name: str) -> None:
        pause = 0.01
        task = asyncio.current_task()
        with contextlib.suppress(StoreError, UnreadableError):
            while True:
                await asyncio.sleep(pause := min(1.5 * pause, _SLOWEST_POLL))
                record = await self._engine.read(name)
                # Python 3.11 can swallow a cancellation inside redis-py, so ask whether anybody still waits.
                # Not before the first sleep: an eager task starts before its waiter is counted.
                if record is None or record.state != "running" or task not in self._waiters:
                    return
