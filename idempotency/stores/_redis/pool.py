"""The open connections to one Redis server, from one event loop.

A connection is made in a task of its own, which outlives the commands that wait for it. So a slow first token from a
credential provider, or a slow name lookup, fails some requests and then succeeds. An attempt that hangs must not
hold us up either, so after each `timeout` a fresh one is started beside the oldest.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, Protocol

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from idempotency.stores._clock import Clock
from idempotency.stores._redis import driver
from idempotency.stores._redis.wire import Wire

_PATIENCE = 60


class Inspector(Protocol):
    """Wants to see each server's reply to INFO, or None if there is none."""

    def wants(self, server: str) -> bool: ...

    def inspect(self, server: str, reply: Any) -> None: ...


class Pool:
    def __init__(
        self, name: str, make_connection: Callable[[], AbstractConnection], clock: Clock, inspector: Inspector | None
    ) -> None:
        self.idle: list[Wire] = []
        self.closed = False
        self._name = name
        self._make_connection = make_connection
        self._clock = clock
        self._inspector = inspector
        self._attempts: list[asyncio.Task[Exception | None]] = []
        self._next_attempt_at = 0.0
        self._waiters: list[asyncio.Future[Exception | None]] = []

    def put(self, wire: Wire) -> None:
        self.idle.append(wire)
        if self._waiters:
            self._wake(None)

    async def wait(self, deadline: float) -> Exception | None:
        """Wait until a connection may be idle, or until the deadline. Returns the error if connecting failed."""
        if not self._attempts or self._clock.now() >= self._next_attempt_at:
            self._start_attempt()
        waiter: asyncio.Future[Exception | None] = self._clock.loop.create_future()
        self._waiters.append(waiter)
        try:
            async with self._clock.until(min(deadline, self._next_attempt_at)):
                return await waiter
        except TimeoutError:
            return None
        finally:
            self._waiters.remove(waiter)

    async def drop_idle(self) -> None:
        """What broke one connection, such as a restart or a failover, has usually broken the rest."""
        idle, self.idle = self.idle, []
        for wire in idle:
            await wire.drop()

    async def close(self) -> None:
        self.closed = True
        for attempt in self._attempts:
            attempt.cancel()
        await asyncio.gather(*self._attempts, return_exceptions=True)
        await self.drop_idle()

    def _start_attempt(self) -> None:
        for newer in self._attempts[1:]:
            newer.cancel()
        attempt = self._clock.loop.create_task(self._attempt(), context=contextvars.Context())
        attempt.add_done_callback(self._on_attempt_done)
        self._attempts.append(attempt)
        self._next_attempt_at = self._clock.deadline()

    def _on_attempt_done(self, attempt: asyncio.Task[Exception | None]) -> None:
        is_newest = attempt is self._attempts[-1]
        self._attempts.remove(attempt)
        if is_newest:
            self._next_attempt_at = self._clock.now()
            self._wake(None if attempt.cancelled() else attempt.result())

    def _wake(self, error: Exception | None) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(error)

    async def _attempt(self) -> Exception | None:
        try:
            async with asyncio.timeout(self._clock.timeout + _PATIENCE):
                self.put(Wire(await self._inspected(await self._open()), self._clock))
        except Exception as error:
            return error
        return None

    async def _open(self) -> AbstractConnection:
        connection = self._make_connection()
        try:
            await driver.connect(connection)
            # A frozen server still accepts connections. Until it answers, even with a refusal, we send it no writes.
            await _ask(connection, "PING")
        except BaseException:
            await driver.drop(connection)
            raise
        return connection

    async def _inspected(self, connection: AbstractConnection) -> AbstractConnection:
        """The connection, or a new one if a proxy hangs up on INFO or never answers it."""
        if self._inspector is None or not self._inspector.wants(self._name):
            return connection
        reply = None
        try:
            with contextlib.suppress(exceptions.RedisError, TimeoutError):
                async with self._clock.until(self._clock.now() + self._clock.timeout / 4):
                    reply = await _ask(connection, "INFO")
        finally:
            if reply is None:
                await driver.drop(connection)
        if reply is None:
            connection = await self._open()
        self._inspector.inspect(self._name, reply)
        return connection


async def _ask(connection: AbstractConnection, command: str) -> Any:
    """The reply, which may be a ResponseError."""
    await connection.send_command(command, check_health=False)
    try:
        return await connection.read_response(disable_decoding=True, disconnect_on_error=False)
    except exceptions.ResponseError as error:
        return error.with_traceback(None)
