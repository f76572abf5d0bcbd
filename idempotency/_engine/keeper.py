"""What goes on between requests, for one store on one event loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from idempotency._engine.backlog import Backlog
from idempotency._engine.leases import Leases
from idempotency._engine.reporter import Reporter
from idempotency._engine.sharing import SharedReads
from idempotency._engine.waiting import Waiting
from idempotency.stores._backend import Backend


class Keeper:
    def __init__(self, store: Backend, reporter: Reporter) -> None:
        self.store = store
        self.reporter = reporter
        self.loop = asyncio.get_running_loop()
        self.leases = Leases(reporter, self.spawn)
        self.backlog = Backlog()
        self.waiting = Waiting(store, self.spawn)
        self.reads = SharedReads()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self, grace: float) -> None:
        await self.backlog.close(grace, self.store.timeout)
        self.leases.close()
        self.reporter.summarise()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
