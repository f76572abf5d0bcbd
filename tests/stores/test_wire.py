"""Reading replies from the socket, against a server that sends what the test gives it."""

import asyncio
import contextlib

import hiredis
import pytest
from redis import exceptions
from redis.asyncio import Redis

from idempotency.stores._clock import Clock
from idempotency.stores._redis import driver
from idempotency.stores._redis.wire import Wire

ECHO = hiredis.pack_command(("ECHO", "x"))


@contextlib.asynccontextmanager
async def wired(server):
    """A wire to a real Redis. A test that needs other bytes than Redis sends gives them to `data_received`."""
    connection = driver.connection_of(Redis(host="127.0.0.1", port=server.port))
    await connection.connect()
    wire, loop = Wire(connection, Clock(10)), asyncio.get_running_loop()
    try:
        yield wire, lambda packed, count: wire.exchange(packed, count, loop.time() + 10)
    finally:
        await wire.drop()


async def test_replies_keep_their_order_and_an_error_takes_only_its_own_place(shared_redis):
    async with wired(shared_redis) as (_, exchange):
        first, error, last = await exchange(ECHO + hiredis.pack_command(("EVALSHA", "0" * 40, 0)) + ECHO, 3)
    assert first == last == b"x"
    assert isinstance(error, exceptions.NoScriptError)


async def test_replies_may_arrive_byte_by_byte(shared_redis):
    async with wired(shared_redis) as (wire, exchange):
        replies = exchange(b"", 3)
        for byte in b"$-1\r\n*2\r\n:0\r\n$2\r\n\r\n\r\n+OK\r\n":
            assert not replies.done()
            wire.data_received(bytes([byte]))
        assert await replies == [None, [0, b"\r\n"], b"OK"]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b":1\r\n:2\r\n", exceptions.InvalidResponse),
        (b"HTTP/1.1 400 Bad Request\r\n", exceptions.InvalidResponse),
        (b"-LOADING Redis is loading the dataset in memory\r\n", exceptions.BusyLoadingError),
    ],
)
async def test_wire_that_can_no_longer_be_trusted_is_closed(shared_redis, data, error):
    async with wired(shared_redis) as (wire, exchange):
        replies = exchange(b"", 1)
        wire.data_received(data)
        with pytest.raises(error):
            await replies
        with pytest.raises(exceptions.ConnectionError):
            exchange(ECHO, 1)


async def test_reply_that_nobody_asked_for_is_not_given_to_the_next_command(shared_redis):
    async with wired(shared_redis) as (wire, exchange):
        wire.data_received(b":1\r\n")
        with pytest.raises(exceptions.ConnectionError):
            exchange(ECHO, 1)


async def test_notice_is_never_taken_for_a_reply(shared_redis):
    async with wired(shared_redis) as (wire, exchange):
        replies = exchange(b"", 1)
        wire.data_received(b">2\r\n+MIGRATING\r\n:7\r\n")
        assert not replies.done()
        wire.data_received(b":1\r\n")
        assert await replies == [1]
