"""The work that one event loop has for PostgreSQL.

A commit costs far more than a row, so the commands that queue up during a turn of the loop, or while every connection
is busy, go out as one statement and share one commit. Everything that comes here is safe to send twice.

Three kinds of thing run here. A sender owns a connection until the queue is empty. An opener makes a connection, apart
from any caller, so that a slow login is not cancelled with the request that needed it. A timer gives up on whatever
is late. It counts its own ticks and not seconds, so time for which a handler blocked the loop is not the server's.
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
from idempotency.stores._postgres import schema
from idempotency.stores._postgres.commands import LATER, MAX_BATCH, Command, Procedure
from idempotency.stores._postgres.connection import Connection, IdleConnections, describe

Query = Callable[[Connection], Awaitable[Any]]

CONNECTIONS = 4
_BATCH_BYTES = 1024 * 1024
_TICKS_IN_TIMEOUT = 20
_SLOWEST_LOGIN = 30

_TABLE_IS_GONE = (errors.UndefinedTable, errors.UndefinedFunction, errors.InvalidSchemaName)
# These can only come before the commit, so the statement certainly changed nothing.
_ROLLED_BACK = (
    *_TABLE_IS_GONE,
    *(errors.ReadOnlySqlTransaction, errors.DiskFull, errors.InsufficientPrivilege, errors.LockNotAvailable),
)


class _Job(Struct, eq=False):
    work: Command | Query
    reply: asyncio.Future[Any]
    last_tick: int
    alone: bool
    in_doubt: bool = False
    repeated: bool = False

    def fail(self, message: str) -> None:
        if not self.reply.done():
            self.reply.set_exception((StoreError if self.in_doubt else NotSentError)(message))


class Link:
    def __init__(
        self, connect: Callable[[], Awaitable[Connection]], idle: IdleConnections, procedure: Procedure, timeout: float
    ) -> None:
        self._connect = connect
        self._idle = idle
        self._procedure = procedure
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Job] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._next_sender: asyncio.Task[None] | None = None
        # These three hold what the timer watches, oldest first, each with the tick at which it is late.
        self._jobs: deque[_Job] = deque()
        self._openers: dict[asyncio.Task[None], int] = {}
        self._statements: dict[asyncio.Timeout, int] = {}
        self._tick = 0
        self._timer: asyncio.TimerHandle | None = None
        self._may_grow_at = 0

    def call(self, work: Command | Query) -> asyncio.Future[Any]:
        """The reply. It is a StoreError if none comes within the timeout."""
        job = _Job(work, self._loop.create_future(), self._tick + _TICKS_IN_TIMEOUT, not isinstance(work, Command))
        self._jobs.append(job)
        self._queue.append(job)
        if self._timer is None:
            self._set_timer()
        self._dispatch()
        return job.reply

    async def close(self) -> None:
        """Wait for what has been asked, and then leave nothing running."""
        while unfinished := [*self._senders, *(job.reply for job in self._jobs if not job.reply.done())]:
            await asyncio.wait(unfinished)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._jobs.clear()
        self._queue.clear()
        for opener in self._openers:
            opener.cancel()
        await asyncio.gather(*self._openers, return_exceptions=True)

    def _dispatch(self) -> None:
        """See to it that the queue will be served."""
        if self._next_sender or not self._queue or len(self._senders) >= CONNECTIONS:
            return
        if self._idle:
            self._next_sender = self._start(self._send_queued())
            self._next_sender.add_done_callback(self._forget)
            self._senders.add(self._next_sender)
        elif not self._is_opening() and (not self._senders or self._tick >= self._may_grow_at):
            opener = self._start(self._open())
            self._openers[opener] = self._tick + _TICKS_IN_TIMEOUT
            opener.add_done_callback(self._openers.pop)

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

    def _is_opening(self) -> bool:
        return any(self._tick < late and not opener.done() for opener, late in self._openers.items())

    async def _open(self) -> None:
        try:
            async with asyncio.timeout(max(_SLOWEST_LOGIN, self._timeout)):
                self._idle.put(await self._connect())
        except TimeoutError:
            pass
        except Exception as error:
            # A server with no connection to spare can still serve us through those that we have.
            self._may_grow_at = self._tick + _TICKS_IN_TIMEOUT
            while self._queue and not (self._senders or self._idle):
                self._queue.popleft().fail(_explain(error))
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
        batch: list[_Job] = []
        size = 0
        while self._queue and len(batch) < MAX_BATCH and size < _BATCH_BYTES:
            job = self._queue.popleft()
            if job.reply.done():
                continue
            if job.alone and batch:
                self._queue.appendleft(job)
                break
            batch.append(job)
            if job.alone:
                break
            size += len(_command(job).data or b"")
        return batch

    async def _send(self, connection: Connection, batch: list[_Job]) -> None:
        certain = [job for job in batch if not job.in_doubt]
        for job in certain:
            job.in_doubt = True
        try:
            async with asyncio.timeout(None) as limit:
                self._statements[limit] = self._tick + _TICKS_IN_TIMEOUT
                try:
                    replies = await self._execute(connection, batch)
                finally:
                    self._statements.pop(limit, None)
        except TimeoutError:
            await connection.cancel(self._timeout / 4)
        except Exception as error:
            if isinstance(error, _ROLLED_BACK) and connection.usable:
                for job in certain:
                    job.in_doubt = False
            self._repeat_or_fail(connection, batch, error)
        else:
            for job, reply in zip(batch, replies, strict=True):
                if reply is LATER:
                    self._queue.append(job)
                elif not job.reply.done():
                    job.reply.set_result(reply)

    async def _execute(self, connection: Connection, batch: list[_Job]) -> list[Any]:
        if not isinstance(query := batch[0].work, Command):
            return [await query(connection)]
        batch.sort(key=lambda job: _command(job).name)
        return await self._procedure.apply(connection, [_command(job) for job in batch])

    def _repeat_or_fail(self, connection: Connection, batch: list[_Job], error: Exception) -> None:
        # After a failover the same address may lead to the new primary. A new connection already leads there.
        demoted = isinstance(error, errors.ReadOnlySqlTransaction) and time.monotonic() > connection.opened + 1
        if demoted or isinstance(error, _TABLE_IS_GONE):
            connection.close()
        for job in reversed(batch):
            if connection.usable and len(batch) > 1:
                # One command must not fail the others: a full disk still serves replays, and a locked row is one key.
                job.alone = True
            elif not job.repeated and (not connection.usable or isinstance(error, errors.LockNotAvailable)):
                job.repeated = True
            else:
                job.fail(_explain(error))
                continue
            self._queue.appendleft(job)

    def _set_timer(self) -> None:
        self._timer = self._loop.call_later(
            self._timeout / _TICKS_IN_TIMEOUT, self._give_up_on_what_is_late, context=contextvars.Context()
        )

    def _give_up_on_what_is_late(self) -> None:
        self._tick += 1
        while self._jobs and (self._jobs[0].reply.done() or self._jobs[0].last_tick <= self._tick):
            self._jobs.popleft().fail(f"PostgreSQL did not answer within {self._timeout} s")
        while self._queue and self._queue[0].reply.done():
            self._queue.popleft()
        for limit in [limit for limit, late in self._statements.items() if late <= self._tick]:
            del self._statements[limit]
            limit.reschedule(self._loop.time())
        # The oldest late opener goes on, in case logins are merely slow. The rest make way for new tries.
        for opener in [opener for opener, late in self._openers.items() if late <= self._tick][1:]:
            opener.cancel()
        self._timer = None
        if self._jobs or self._statements:
            self._set_timer()
            self._dispatch()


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
