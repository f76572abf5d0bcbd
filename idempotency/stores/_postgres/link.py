"""The work that one event loop has for PostgreSQL.

A commit costs far more than a row, so the commands that queue up during a turn of the loop, or while every connection
is busy, go out as one statement and share one commit. Everything that comes here is safe to send twice.

Two kinds of task run here. A sender owns a connection until the queue is empty. An opener makes a connection, apart
from any caller, so that a slow login is not cancelled with the request that needed it.
"""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import psycopg
from msgspec import Struct
from psycopg import errors

from idempotency._core.errors import NotSentError, StoreError
from idempotency.stores._backend import TakenError
from idempotency.stores._clock import Clock
from idempotency.stores._postgres import schema
from idempotency.stores._postgres.commands import LATER, MAX_BATCH, Command, Procedure
from idempotency.stores._postgres.connection import Connection, IdleConnections, describe

Query = Callable[[Connection], Awaitable[Any]]

CONNECTIONS = 4
_BATCH_BYTES = 1024 * 1024
# The first repeat can meet a connection that was being opened when the others broke.
_REPEATS = 2
_SLOWEST_LOGIN = 30

_TABLE_IS_GONE = (errors.UndefinedTable, errors.UndefinedFunction, errors.InvalidSchemaName)
# These can only come before the commit, so the statement certainly changed nothing.
_ROLLED_BACK = (
    *_TABLE_IS_GONE,
    *(errors.ReadOnlySqlTransaction, errors.DiskFull, errors.InsufficientPrivilege, errors.LockNotAvailable),
)


class _TakenAndNotSentError(TakenError, NotSentError):
    pass


class _Job(Struct, eq=False):
    work: Command | Query
    reply: asyncio.Future[Any]
    deadline: float
    alone: bool
    in_doubt: bool = False
    repeats: int = 0
    # The server has said that there is an entry, but has not sent it yet.
    taken: bool = False

    def failure(self, message: str) -> StoreError:
        if self.taken:
            return (TakenError if self.in_doubt else _TakenAndNotSentError)(message)
        return (StoreError if self.in_doubt else NotSentError)(message)

    def fail(self, message: str) -> None:
        if not self.reply.done():
            self.reply.set_exception(self.failure(message))


class Link:
    def __init__(
        self, connect: Callable[[], Awaitable[Connection]], idle: IdleConnections, procedure: Procedure, timeout: float
    ) -> None:
        self._connect = connect
        self._idle = idle
        self._procedure = procedure
        self._clock = Clock(timeout)
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Job] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._next_sender: asyncio.Task[None] | None = None
        # Oldest first, each with the time at which it is late.
        self._openers: dict[asyncio.Task[None], float] = {}
        self._may_grow_at = 0.0

    async def call(self, work: Command | Query) -> Any:
        """The reply. Raises StoreError if none comes within the timeout."""
        job = _Job(work, self._loop.create_future(), self._clock.deadline(), not isinstance(work, Command))
        self._queue.append(job)
        self._dispatch()
        try:
            async with self._clock.until(job.deadline):
                return await job.reply
        except TimeoutError:
            raise job.failure(f"PostgreSQL did not answer within {self._clock.timeout} s") from None

    async def close(self) -> None:
        """Wait for what has been asked, and then leave nothing running."""
        while unfinished := [*self._senders, *(job.reply for job in self._queue if not job.reply.done())]:
            await asyncio.wait(unfinished)
        self._queue.clear()
        for opener in self._openers:
            opener.cancel()
        await asyncio.gather(*self._openers, return_exceptions=True)

    def _dispatch(self) -> None:
        """See to it that the queue will be served."""
        # During an outage no sender takes jobs, so those whose callers have left are dropped here.
        while self._queue and self._queue[0].reply.done():
            self._queue.popleft()
        if self._next_sender or not self._queue or len(self._senders) >= CONNECTIONS:
            return
        if self._idle:
            self._next_sender = self._start(self._send_queued())
            self._next_sender.add_done_callback(self._forget)
            self._senders.add(self._next_sender)
        elif self._may_open():
            # The oldest late opener goes on, in case logins are merely slow. The rest make way for the new one.
            for late in list(self._openers)[1:]:
                late.cancel()
            opener = self._start(self._open())
            self._openers[opener] = self._clock.deadline()
            opener.add_done_callback(self._openers.pop)

    def _may_open(self) -> bool:
        now = self._clock.now()
        if any(now < late and not opener.done() for opener, late in self._openers.items()):
            return False
        return not self._senders or now >= self._may_grow_at

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Not create_task: an eager task factory would send each command before the next could join it. The task
        # serves many requests, so it must not carry the context of the one that started it.
        return asyncio.Task(work, loop=self._loop, context=contextvars.Context())

    def _forget(self, sender: asyncio.Task[None]) -> None:
        self._senders.discard(sender)
        if self._next_sender is sender:  # It was cancelled before it began.
            self._next_sender = None
        if not sender.cancelled():
            self._dispatch()

    async def _open(self) -> None:
        # A job that comes later gets a login of its own, because this one may fail for a reason that has passed.
        waiting = set(self._queue)
        try:
            async with asyncio.timeout(max(_SLOWEST_LOGIN, self._clock.timeout)):
                self._idle.put(await self._connect())
        except TimeoutError:
            pass
        except Exception as error:
            # A server with no connection to spare can still serve us through those that we have.
            self._may_grow_at = self._clock.deadline()
            if not (self._senders or self._idle):
                for job in waiting:
                    job.fail(_explain(error))
        self._loop.call_soon(self._dispatch)

    async def _send_queued(self) -> None:
        self._next_sender = None
        connection = self._idle.take()
        try:
            while connection and connection.usable and (batch := self._next_batch()):
                self._dispatch()
                await self._send(connection, batch)
        finally:
            if connection and connection.usable:
                self._idle.put(connection)
            elif connection:
                # What broke one connection, such as a restart or a failover, has usually broken the rest.
                connection.close()
                self._idle.close()

    def _next_batch(self) -> list[_Job]:
        """One query, or some commands in the order of their names."""
        batch: list[_Job] = []
        size, now = 0, self._clock.now()
        while self._queue and len(batch) < MAX_BATCH and size < _BATCH_BYTES:
            job = self._queue.popleft()
            if job.reply.done() or now >= self._clock.last_start(job.deadline):
                continue
            if job.alone and batch:
                self._queue.appendleft(job)
                break
            batch.append(job)
            if job.alone:
                break
            size += len(_command(job).data or b"")
        return sorted(batch, key=lambda job: _command(job).name) if len(batch) > 1 else batch

    async def _send(self, connection: Connection, batch: list[_Job]) -> None:
        doubts = [(job, job.in_doubt) for job in batch]
        for job in batch:
            job.in_doubt = True
        try:
            async with self._clock.until(self._clock.deadline()):
                replies = await self._execute(connection, batch)
        except TimeoutError:
            await connection.cancel(self._clock.timeout / 4)
        except Exception as error:
            if isinstance(error, _ROLLED_BACK) and connection.usable:
                for job, earlier_doubt in doubts:
                    job.in_doubt = earlier_doubt
            self._repeat_or_fail(connection, batch, error)
        else:
            for (job, earlier_doubt), reply in zip(doubts, replies, strict=True):
                if reply is LATER:
                    job.in_doubt, job.taken = earlier_doubt, True
                    self._queue.append(job)
                elif not job.reply.done():
                    job.reply.set_result(reply)

    async def _execute(self, connection: Connection, batch: list[_Job]) -> list[Any]:
        if not isinstance(query := batch[0].work, Command):
            return [await query(connection)]
        return await self._procedure.apply(connection, [_command(job) for job in batch])

    def _repeat_or_fail(self, connection: Connection, batch: list[_Job], error: Exception) -> None:
        # After a failover the same address may lead to the new primary. A new connection already leads there.
        demoted = isinstance(error, errors.ReadOnlySqlTransaction) and time.monotonic() > connection.opened + 1
        if demoted or isinstance(error, _TABLE_IS_GONE):
            connection.close()
        for job in reversed(batch):
            if not connection.usable and job.repeats < _REPEATS:
                job.repeats += 1
            elif connection.usable and not job.alone and (len(batch) > 1 or isinstance(error, errors.LockNotAvailable)):
                # One command must not fail the others: a full disk still serves replays, and a locked row is one key.
                job.alone = True
            else:
                job.fail(_explain(error))
                continue
            self._queue.appendleft(job)


def _command(job: _Job) -> Command:
    assert isinstance(job.work, Command)
    return job.work


def _explain(error: Exception) -> str:
    if not isinstance(error, psycopg.Error):
        return str(error) if isinstance(error, StoreError) else f"PostgreSQL: {type(error).__name__}: {error}"
    if isinstance(error, errors.InsufficientPrivilege):
        return f"{describe(error)}. `idempotency doctor` names the rights that this role lacks."
    if isinstance(error, _TABLE_IS_GONE):
        return f"{describe(error)}. {schema.CREATE_IT}"
    return describe(error)
