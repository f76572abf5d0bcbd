"""The one queue of writes that must be tried again, with one backoff.

While the store fails, one write at a time probes it, at a growing interval, however many are waiting. Once it answers,
more and more go out together. So an outage costs a worker almost nothing, and its end is not a flood.
"""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from typing import ClassVar

from idempotency._core.errors import StoreError
from idempotency._engine.reporter import logger

CAPACITY = 10_000  # For each kind of job, so that no kind can crowd out results.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5
_WIDEST = 64


class Job(ABC):
    """A write that is still owed to the store. `patience` is for how many seconds it is worth trying."""

    is_result: ClassVar[bool] = False

    def __init__(self, key: Hashable, name: str, patience: float) -> None:
        self.key = key
        self.name = name
        self.expires = asyncio.get_running_loop().time() + patience

    @abstractmethod
    async def retry(self) -> float | None:
        """Try once. Returns the seconds until it should be tried again, or None if it is done. May raise StoreError."""


class Backlog:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.jobs: dict[Hashable, Job] = {}
        self._sizes: Counter[type[Job]] = Counter()
        self._queue: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        self._worker: asyncio.Task[None] | None = None
        self._nudge = asyncio.Event()

    def add(self, job: Job, delay: float = 0) -> None:
        """Queue a job, unless one with its key is there already. A result is never delayed."""
        if job.key in self.jobs:
            return
        if self._sizes[type(job)] >= CAPACITY:
            return _log_loss(job, f"{CAPACITY:,} others are waiting for the store")
        self.jobs[job.key] = job
        self._sizes[type(job)] += 1
        if job.is_result:
            # The newest result goes first. Those before it may all be for one server of a cluster that is down.
            heapq.heappush(self._queue, (0, -next(self._order), job))
        else:
            self._schedule(job, delay)
        self._nudge.set()
        if self._worker is None or self._worker.done():
            self._worker = self._loop.create_task(self._work(), context=contextvars.Context())

    async def close(self, grace: float, timeout: float) -> None:
        """Keep trying results for `grace` seconds. The other jobs get one more try, within `timeout` seconds."""
        if self._worker is None:
            return
        deadline = self._loop.time() + grace
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await _try_once([job for job in self.jobs.values() if not job.is_result])
        for job in list(self.jobs.values()):
            if not job.is_result:
                self.remove(job)
        await asyncio.wait([self._worker], timeout=min(grace, _LONGEST_PAUSE * 2))
        if self.jobs and (left := deadline - self._loop.time()) > 0:
            for job in self.jobs.values():  # Say it now, because the process may be killed while it waits.
                logger.warning("Shutdown waits up to %.0f s to store the result of operation %s.", left, job.name)
            await asyncio.wait([self._worker], timeout=left)
        self._drop_all()
        self._worker.cancel()
        await asyncio.wait([self._worker])

    async def _work(self) -> None:
        width, pause = 8, _FIRST_PAUSE
        try:
            while self.jobs:
                if not (batch := self._take_due(width)):
                    await self._until_next_is_due()
                    continue
                answered = await asyncio.gather(*map(self._try, batch))
                if any(answered):
                    width, pause = (min(2 * width, _WIDEST) if all(answered) else max(1, width // 2)), _FIRST_PAUSE
                else:
                    await asyncio.sleep(pause)
                    width, pause = 1, min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._drop_all()

    def _take_due(self, most: int) -> list[Job]:
        batch: list[Job] = []
        now = self._loop.time() + 0.001  # A timer may fire a little early.
        while self._queue and self._queue[0][0] <= now and len(batch) < most:
            job = heapq.heappop(self._queue)[2]
            if self.jobs.get(job.key) is job:
                batch.append(job)
        return batch

    async def _until_next_is_due(self) -> None:
        self._nudge.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._queue[0][0]):
                await self._nudge.wait()

    async def _try(self, job: Job) -> bool:
        """False if the store failed."""
        try:
            delay = await job.retry()
        except StoreError:
            if self._loop.time() < job.expires:
                self._schedule(job, _FIRST_PAUSE)
            else:
                self.remove(job)
                _log_loss(job, "the store has refused it for too long")
            return False
        except Exception:  # One broken job must not take the others with it.
            logger.exception("A write for operation %s failed, and is not tried again.", job.name)
            delay = None
        if delay is None:
            self.remove(job)
        else:
            self._schedule(job, delay)
        return True

    def _schedule(self, job: Job, delay: float) -> None:
        heapq.heappush(self._queue, (self._loop.time() + delay, next(self._order), job))

    def remove(self, job: Job) -> None:
        if self.jobs.get(job.key) is job:
            del self.jobs[job.key]
            self._sizes[type(job)] -= 1
            self._nudge.set()

    def _drop_all(self) -> None:
        for job in self.jobs.values():
            _log_loss(job, "the worker is stopping")
        self.jobs.clear()
        self._sizes.clear()
        self._queue.clear()


async def _try_once(jobs: list[Job]) -> None:
    """Try each job, a batch at a time, and stop at a batch that fails altogether."""
    for start in range(0, len(jobs), _WIDEST):
        answers = await asyncio.gather(*(job.retry() for job in jobs[start : start + _WIDEST]), return_exceptions=True)
        if all(isinstance(answer, StoreError) for answer in answers):
            return


def _log_loss(job: Job, cause: str) -> None:
    if job.is_result:
        logger.error("The result of operation %s was not stored, because %s. Look it up by that id.", job.name, cause)
