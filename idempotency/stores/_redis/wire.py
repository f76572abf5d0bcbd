"""An open connection to Redis, on which commands go out in batches and replies come back in the same order.

redis-py opens it, with the client's TLS, credentials and protocol version. We then read its socket ourselves, because
redis-py's reader takes several coroutines for each reply.
"""

import asyncio
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from idempotency.stores._clock import Clock
from idempotency.stores._redis import driver

_INCOMPLETE = object()
_Notice = hiredis.PushNotification


class Wire(asyncio.Protocol):
    def __init__(self, connection: AbstractConnection, clock: Clock) -> None:
        self._connection = connection
        self._clock = clock
        self._reader = hiredis.Reader(exceptions.InvalidResponse, driver.parse_error, notEnoughData=_INCOMPLETE)
        self._replies: list[Any] = []
        self._expected = 0
        self._answered: asyncio.Future[list[Any]] | None = None
        self._transport = driver.transport_of(connection)
        self._transport.set_protocol(self)

    def exchange(self, packed: bytes, count: int, deadline: float) -> asyncio.Future[list[Any]]:
        """Send `count` commands. The future gives their replies, of which some may be a ResponseError.

        If it fails or is cancelled, replies may still be on their way, so the wire must be dropped.
        """
        if self._transport.is_closing():
            raise exceptions.ConnectionError("Connection closed by server.")
        self._transport.write(packed)
        self._expected, self._answered = count, self._clock.future_until(deadline)
        return self._answered

    async def drop(self) -> None:
        await driver.drop(self._connection)

    def data_received(self, data: bytes) -> None:
        reader, replies = self._reader, self._replies
        try:
            reader.feed(data)
            while (reply := reader.gets()) is not _INCOMPLETE:
                if isinstance(reply, exceptions.ConnectionError):  # Such as LOADING or NOAUTH.
                    raise reply
                if type(reply) is not _Notice:  # Under RESP3 a server may send one between two replies.
                    replies.append(reply)
            if len(replies) > self._expected:
                raise exceptions.InvalidResponse("It sent a reply that no command had asked for")
        except exceptions.RedisError as error:
            self._end(error)
            return self._transport.abort()
        if len(replies) == self._expected:
            self._end(None)

    def eof_received(self) -> None:
        # asyncio would first send what is still buffered, and a transport that has closed that way raises on `abort`.
        self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._end(exceptions.ConnectionError(str(error or "Connection closed by server.")))

    def _end(self, error: Exception | None) -> None:
        answered, replies = self._answered, self._replies
        self._answered, self._replies, self._expected = None, [], 0
        if answered is not None:
            self._clock.forget(answered)
            if answered.done():
                return
            if error is None:
                answered.set_result(replies)
            else:
                answered.set_exception(error)
