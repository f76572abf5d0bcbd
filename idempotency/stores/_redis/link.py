"""Commands to one Redis server, from one event loop.

redis-py spends more CPU on a command than Redis does, mostly on the pool and on timeouts. So we hold a few of
its connections ourselves, and the commands of one loop tick share one write and one timeout. A lone command
skips the queue. Every command that comes here is safe to send twice.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import hiredis
from msgspec import Struct
from redis import exceptions
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from idempotency._core.errors import NotSentError, StoreError

OnConnect = Callable[[AbstractConnection], Awaitable[None]]

_CONNECTIONS = 8
_BATCH_BYTES = 256 * 1024
_TRIES = 2

pack: Callable[[Any], bytes] = hiredis.pack_command


class Command(Struct, eq=False):
    """`replicas` must have the write before it counts. A script says that it wrote by returning an integer."""

    packed: bytes
    deadline: float
    replicas: int = 0
    asking: bool = False
    sent: bool = False
    tries: int = 0
    reply: Any = None  # A future, while it is queued.


class Link:
    def __init__(
        self,
        make_connection: Callable[[], AbstractConnection],
        on_connect: OnConnect | None,
        timeout: float,
    ) -> None:
        self._make_connection = make_connection
        self._on_connect = on_connect
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._idle: list[AbstractConnection] = []
        self._queue: list[Command] = []
        self._senders: set[asyncio.Task[None]] = set()
        self._sender_is_coming = False
        # Whether the last command was alone. Under load, one that went ahead would only cost a write of its own.
        self._quiet = False
        self._closed = False

    def call(self, command: Command) -> Awaitable[Any]:
        """The reply, which may be a ResponseError. Raises StoreError if none comes by the command's deadline."""
        if self._quiet and self._idle and not (command.replicas or command.asking):
            return self._call_directly(command)
        return self._enqueue(command)

    def _enqueue(self, command: Command) -> asyncio.Future[Any]:
        reply = command.reply = self._loop.create_future()
        self._queue.append(command)
        if not self._sender_is_coming:
            self._start_sender()
        return reply

    async def _call_directly(self, command: Command) -> Any:
        if not (self._quiet and self._idle):  # Others came between the call and its await.
            return await self._enqueue(command)
        connection = self._idle.pop()
        self._quiet, command.sent = False, True
        try:
            async with asyncio.timeout_at(command.deadline):
                await connection.send_packed_command(command.packed, check_health=False)
                reply = await _read(connection)
        except BaseException as error:
            await _drop(connection)
            if not isinstance(error, Exception):
                raise
            await self.drop_idle()
            if not self._may_repeat(command):
                raise self._failure(command, error) from None
            return await self._enqueue(command)
        self._quiet = not self._senders
        if self._closed:
            await _drop(connection)
        else:
            self._idle.append(connection)
        return reply

    async def drop_idle(self) -> None:
        """What broke one connection, such as a restart or a failover, has usually broken the rest."""
        idle, self._idle = self._idle, []
        for connection in idle:
            await _drop(connection)

    async def close(self) -> None:
        self._closed = True
        if self._senders:
            await asyncio.wait(self._senders)
        await self.drop_idle()
        await asyncio.sleep(0)  # Sockets close on the next tick.

    def _start_sender(self) -> None:
        if len(self._senders) < _CONNECTIONS:
            self._sender_is_coming = True
            self._senders.add(self._loop.create_task(self._send_queued()))

    async def _send_queued(self) -> None:
        self._sender_is_coming = False
        try:
            while self._queue and not self._sender_is_coming:
                if batch := self._next_batch():
                    await self._send(batch)
                    self._quiet = len(batch) == len(self._senders) == 1 and not self._queue
        finally:
            self._senders.discard(asyncio.current_task())

    def _next_batch(self) -> list[Command]:
        size = count = 0
        for command in self._queue:
            size += len(command.packed)
            if count and size > _BATCH_BYTES:
                break
            count += 1
        batch, self._queue = self._queue[:count], self._queue[count:]
        if self._queue:
            self._start_sender()
        return [command for command in batch if not command.reply.done()]

    async def _send(self, batch: list[Command]) -> None:
        connection = self._idle.pop() if self._idle else None
        try:
            async with asyncio.timeout_at(min(command.deadline for command in batch)):
                if connection is None:
                    connection = self._make_connection()
                    connection.socket_timeout = None  # Ours covers the whole batch.
                    connection.retry = Retry(NoBackoff(), 0)  # Retries would hide the cause behind a timeout.
                    connection.health_check_interval = 0  # Its PING can take a reply of the handshake.
                    await connection.connect()  # type: ignore[no-untyped-call]
                    if self._on_connect is not None:
                        await self._on_connect(connection)
                await self._exchange(connection, batch)
        except BaseException as error:
            repeats = []
            for command in batch:
                if command.reply.done():
                    continue
                if isinstance(error, Exception) and self._may_repeat(command):
                    repeats.append(command)
                else:
                    command.reply.set_exception(self._failure(command, error))
            self._queue[:0] = repeats
            if connection is not None:
                await _drop(connection)
            await self.drop_idle()
            if not isinstance(error, Exception):
                raise
        else:
            self._idle.append(connection)
            if self._closed:
                await self.drop_idle()

    async def _exchange(self, connection: AbstractConnection, batch: list[Command]) -> None:
        packed = []
        for command in batch:
            command.sent = True
            if command.asking:
                packed.append(pack(("ASKING",)))
            packed.append(command.packed)
        await connection.send_packed_command(b"".join(packed), check_health=False)

        writes = []
        for command in batch:
            if command.asking:
                await _read(connection)
            try:  # This is `_read`, less the cost of a coroutine for each reply.
                reply = await connection.read_response(disable_decoding=True, disconnect_on_error=False)
            except exceptions.ResponseError as error:
                reply = error.with_traceback(None)
            if command.replicas and isinstance(reply, int):
                writes.append((command, reply))
            elif not command.reply.done():
                command.reply.set_result(reply)
        if writes:
            await self._await_replicas(connection, writes)

    async def _await_replicas(self, connection: AbstractConnection, writes: list[tuple[Command, int]]) -> None:
        # WAIT follows the writes on their own connection, outside any script or transaction, or it means nothing.
        wanted = writes[0][0].replicas
        patience = max(1, int(self._timeout * 500))
        await connection.send_packed_command(pack(("WAIT", wanted, patience)), check_health=False)
        count = await _read(connection)
        for command, reply in writes:
            if command.reply.done():
                continue
            if not isinstance(count, int):
                command.reply.set_exception(StoreError(f"Redis refused WAIT, which min_replicas needs: {count}"))
            elif count < wanted:
                command.reply.set_exception(StoreError(f"{count} replicas took the write; min_replicas is {wanted}"))
            else:
                command.reply.set_result(reply)

    def _may_repeat(self, command: Command) -> bool:
        command.tries += 1
        return command.tries < _TRIES and self._loop.time() < command.deadline - self._timeout / 10

    def _failure(self, command: Command, error: BaseException) -> StoreError:
        kind = StoreError if command.sent else NotSentError
        if isinstance(error, TimeoutError):
            return kind(f"Redis did not answer within {self._timeout} s")
        return kind(f"Redis: {str(error) or type(error).__name__}")


async def _drop(connection: AbstractConnection) -> None:
    # A polite close lingers: for TLS's farewell, which may outlast the loop, or to deliver what we have given up on.
    if connection._writer is not None:
        connection._writer.transport.abort()
    await connection.disconnect(nowait=True)


async def _read(connection: AbstractConnection) -> Any:
    try:
        return await connection.read_response(disable_decoding=True, disconnect_on_error=False)
    except exceptions.ResponseError as error:
        return error.with_traceback(None)
