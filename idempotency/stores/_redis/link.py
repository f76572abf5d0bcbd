"""Commands to one Redis server, from one event loop.

redis-py spends more CPU on a command than Redis does, mostly on the pool and on timeouts. So we hold a few of
its connections ourselves, and the commands of one loop tick share one write and one timeout. A lone command
skips the queue. Every command that comes here is safe to send twice.

Overload is shed, not stored up. The queue has a limit, and a command is never sent once its caller has given up or
its time is nearly over. Commands with large replies have a queue of their own, so that they don't hold up the rest.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import hiredis
from msgspec import Struct
from redis.asyncio.connection import AbstractConnection

from idempotency._core.errors import NotSentError, StoreError
from idempotency.stores._clock import Clock
from idempotency.stores._redis.pool import Inspector, Pool
from idempotency.stores._redis.wire import Wire

_SENDERS = 8
_SENDERS_FOR_LARGE_REPLIES = 2
_BATCH_COMMANDS = 256
_BATCH_BYTES = 256 * 1024
_QUEUE_COMMANDS = 10_000
_QUEUE_BYTES = 128 * 1024 * 1024
_TRIES = 2

pack: Callable[[Any], bytes] = hiredis.pack_command
_ASKING = pack(("ASKING",))


class Command(Struct, eq=False):
    """One command, and how far it has come."""

    packed: bytes
    deadline: float
    # How many replicas must have the write before it counts. A script says that it wrote by returning an integer.
    replicas: int = 0
    # The most that the reply can take, if it is known to be large.
    reply_bytes: int = 0
    asking: bool = False
    # Whether Redis may have applied it without our hearing so. No later refusal proves that nothing changed.
    in_doubt: bool = False
    tries: int = 0
    reply: Any = None  # A future, while it is queued.

    def failure(self, message: str) -> StoreError:
        return (StoreError if self.in_doubt else NotSentError)(message)


class Link:
    def __init__(
        self, name: str, make_connection: Callable[[], AbstractConnection], clock: Clock, inspector: Inspector | None
    ) -> None:
        self._pool = Pool(name, make_connection, clock, inspector)
        self._small = _Lane(self._pool, clock, _SENDERS)
        self._large = _Lane(self._pool, clock, _SENDERS_FOR_LARGE_REPLIES)

    def call(self, command: Command) -> Awaitable[Any]:
        """The reply, which may be a ResponseError. Raises StoreError if none comes by the command's deadline."""
        if command.reply_bytes:
            return self._large.enqueue(command)
        if self._small.quiet and self._pool.idle and not (command.replicas or command.asking):
            return self._small.call_directly(command)
        return self._small.enqueue(command)

    async def drop_idle(self) -> None:
        await self._pool.drop_idle()

    async def close(self) -> None:
        if senders := self._small.senders | self._large.senders:
            await asyncio.wait(senders)
        await self._pool.close()
        await asyncio.sleep(0)  # Sockets close on the next tick.


class _Lane:
    """A queue of commands, and the tasks that send them in batches."""

    def __init__(self, pool: Pool, clock: Clock, most_senders: int) -> None:
        self.senders: set[asyncio.Task[None]] = set()
        # Whether the last command was alone. Under load, one that went ahead would only cost a write of its own.
        self.quiet = False
        self._pool = pool
        self._clock = clock
        self._most_senders = most_senders
        self._queue: deque[Command] = deque()
        self._queued_bytes = 0
        self._sending = 0
        # Whether a sender is about to start, or waits for a connection. It will look at the queue, so no other need.
        self._sender_is_coming = False

    def enqueue(self, command: Command) -> asyncio.Future[Any]:
        reply = command.reply = self._clock.loop.create_future()
        if len(self._queue) >= _QUEUE_COMMANDS or self._queued_bytes >= _QUEUE_BYTES:
            reply.set_exception(command.failure("Too many commands are waiting for Redis"))
            return reply
        self._queue.append(command)
        self._queued_bytes += len(command.packed)
        if not self._sender_is_coming:
            self._start_sender()
        return reply

    async def call_directly(self, command: Command) -> Any:
        pool = self._pool
        if not (self.quiet and pool.idle):  # Others came between the call and its await.
            return await self.enqueue(command)
        wire = pool.idle.pop()
        self.quiet = False
        try:
            [reply] = await wire.exchange(command.packed, 1, command.deadline)
        except BaseException as error:
            command.in_doubt = True
            await wire.drop()
            if not isinstance(error, Exception):
                raise
            await pool.drop_idle()
            if not self._may_repeat(command):
                raise command.failure(self._explain(error)) from None
            return await self.enqueue(command)
        self.quiet = not self.senders
        pool.put(wire)
        if pool.closed:
            await pool.drop_idle()
        return reply

    def _start_sender(self) -> None:
        if len(self.senders) < self._most_senders:
            self._sender_is_coming = True
            self.senders.add(self._clock.loop.create_task(self._send_queued()))

    async def _send_queued(self) -> None:
        self._sender_is_coming = False
        try:
            # A batch is taken only once there is a connection for it, so a slow connect holds up no command that
            # another connection could carry.
            while self._queue and (self._pool.idle or not self._sender_is_coming):
                if not self._pool.idle:
                    if not await self._wait_for_connection():
                        break
                elif batch := self._next_batch():
                    await self._send(self._pool.idle.pop(), batch)
                    self.quiet = len(batch) == len(self.senders) == 1 and not self._queue
        finally:
            self.senders.discard(asyncio.current_task())
        if self._pool.closed:
            await self._pool.close()

    async def _wait_for_connection(self) -> bool:
        """False if this sender should leave the queue to those that have a connection."""
        self._sender_is_coming = True
        try:
            error = await self._pool.wait(self._clock.last_start(min(command.deadline for command in self._queue)))
        finally:
            self._sender_is_coming = False
        if self._pool.idle:
            return True
        if error is not None and self._sending:
            return False
        waiting, self._queue, self._queued_bytes = self._queue, deque(), 0
        if error is not None:
            self._repeat_or_fail(waiting, error)
        else:
            now = self._clock.now()
            self._put_back([command for command in waiting if self._is_wanted(command, now)])
        return True

    def _next_batch(self) -> list[Command]:
        queue, now = self._queue, self._clock.now()
        ample = now + self._clock.margin
        batch: list[Command] = []
        size = 0
        while queue and len(batch) < _BATCH_COMMANDS:
            command = queue[0]
            length = len(command.packed)
            if batch and size + length + command.reply_bytes > _BATCH_BYTES:
                break
            queue.popleft()
            self._queued_bytes -= length
            if (command.deadline > ample and not command.reply.done()) or self._is_wanted(command, now):
                batch.append(command)
                size += length + command.reply_bytes
        if queue and not self._sender_is_coming:
            self._start_sender()
        return batch

    def _is_wanted(self, command: Command, now: float) -> bool:
        """Whether its caller still waits. A command whose time is nearly over is failed here."""
        if command.reply.done():
            return False
        if now < self._clock.last_start(command.deadline):
            return True
        command.reply.set_exception(command.failure(self._explain(TimeoutError())))
        return False

    async def _send(self, wire: Wire, batch: list[Command]) -> None:
        self._sending += 1
        try:
            await self._exchange(wire, batch, min([command.deadline for command in batch]))
        except BaseException as error:
            unanswered = [command for command in batch if not command.reply.done()]
            for command in unanswered:
                command.in_doubt = True
            self._repeat_or_fail(unanswered, error)
            await wire.drop()
            await self._pool.drop_idle()
            if not isinstance(error, Exception):
                raise
        else:
            self._pool.put(wire)
        finally:
            self._sending -= 1

    async def _exchange(self, wire: Wire, batch: list[Command], deadline: float) -> None:
        packed = []
        for command in batch:
            if command.asking:
                packed.append(_ASKING)
            packed.append(command.packed)
        replies = await wire.exchange(b"".join(packed), len(packed), deadline)
        if len(packed) > len(batch):
            replies = [reply for sent, reply in zip(packed, replies, strict=True) if sent is not _ASKING]

        writes = []
        for command, reply in zip(batch, replies, strict=True):
            if command.replicas and isinstance(reply, int):
                writes.append((command, reply))
            elif not command.reply.done():
                command.reply.set_result(reply)
        if writes:
            await self._await_replicas(wire, writes, deadline)

    async def _await_replicas(self, wire: Wire, writes: list[tuple[Command, int]], deadline: float) -> None:
        # WAIT follows the writes on their own connection, outside any script or transaction, or it means nothing.
        wanted = writes[0][0].replicas
        patience = max(1, int(self._clock.timeout * 500))
        [count] = await wire.exchange(pack(("WAIT", wanted, patience)), 1, deadline)
        problem = None
        if not isinstance(count, int):
            problem = f"Redis refused WAIT, which min_replicas needs: {count}"
        elif count < wanted:
            problem = f"{count} replicas took the write; min_replicas is {wanted}"
        for command, reply in writes:
            if command.reply.done():
                continue
            if problem:
                command.in_doubt = True
                command.reply.set_exception(command.failure(problem))
            else:
                command.reply.set_result(reply)

    def _repeat_or_fail(self, commands: Iterable[Command], error: BaseException) -> None:
        repeats = []
        for command in commands:
            if command.reply.done():
                continue
            if isinstance(error, Exception) and self._may_repeat(command):
                repeats.append(command)
            else:
                command.reply.set_exception(command.failure(self._explain(error)))
        self._put_back(repeats)

    def _put_back(self, commands: list[Command]) -> None:
        self._queue.extendleft(reversed(commands))
        self._queued_bytes += sum(len(command.packed) for command in commands)

    def _may_repeat(self, command: Command) -> bool:
        command.tries += 1
        return command.tries < _TRIES and self._clock.has_time(command.deadline)

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"Redis did not answer within {self._clock.timeout} s"
        return f"Redis: {str(error) or type(error).__name__}"
