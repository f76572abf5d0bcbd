"""Running the scripts from one event loop, past the errors that a healthy Redis can give."""

import asyncio
from typing import Any

from redis import exceptions

from idempotency._core.errors import NotSentError, StoreError
from idempotency.stores._backend import VERSION_BYTES, Entry, TakenError
from idempotency.stores._clock import Clock
from idempotency.stores._redis.link import Command, pack
from idempotency.stores._redis.scripts import CREATE, GET, Script, code_of, explain
from idempotency.stores._redis.servers import Servers

# Nobody knows the size of a reply before it comes. So a script returns a record only up to this size, and otherwise
# says how large the record is. We then ask again, in the queue for large replies.
_SMALL_RECORD = b"%d" % (32 * 1024)
_ANY_SIZE = b""
# A value begins with its version and the time of its write.
_HEAD = VERSION_BYTES + 6
# Redis gives these before it changes anything.
_REFUSALS = ("OOM", "READONLY", "TRYAGAIN", "ASK", "UNFIT")


class _TakenAndUnchangedError(TakenError, NotSentError):
    pass


class Session:
    def __init__(self, servers: Servers, clock: Clock) -> None:
        self.servers = servers
        self.clock = clock
        self._reading = 0

    def command(self, *arguments: Any) -> Command:
        return Command(pack(arguments), self.clock.deadline())

    async def try_once(self, script: Script, keys: tuple[str, ...], arguments: tuple[Any, ...]) -> Any:
        """The reply of a script that only reads. An error is returned, for a caller that has another way."""
        rest = (len(keys), *keys, *arguments)
        reply = await self.servers.call(keys[0], self.command("EVALSHA", script.sha, *rest))
        if code_of(reply) == "NOSCRIPT":
            reply = await self.servers.call(keys[0], self.command("EVAL", script.source, *rest))
        return reply

    async def run(self, script: Script, keys: tuple[str, ...], arguments: tuple[Any, ...], replicas: int = 0) -> Any:
        """The reply of a script that returns no record."""
        packed = pack((b"EVALSHA", script.sha, len(keys), *keys, *arguments))
        command = Command(packed, self.clock.now(self.clock.timeout), replicas)
        reply = await self.servers.call(keys[0], command)
        if isinstance(reply, exceptions.ResponseError):
            return await self._recover(reply, command, script, keys, arguments)
        return reply

    async def read(self, script: Script, keys: tuple[str, str], arguments: tuple[Any, ...], replicas: int = 0) -> Any:
        """The reply of CREATE or GET: an integer, None, or an Entry."""
        # One read at a time may bring a record of any size, so that a lone replay always takes one round trip.
        arguments = (_SMALL_RECORD if self._reading else _ANY_SIZE, *arguments)
        packed = pack((b"EVALSHA", script.sha, b"2", *keys, *arguments))
        command = Command(packed, self.clock.now(self.clock.timeout), replicas)
        self._reading += 1
        try:
            while True:
                reply = await self.servers.call(keys[0], command)
                if isinstance(reply, exceptions.ResponseError):
                    reply = await self._recover(reply, command, script, keys, arguments)
                if type(reply) is not list:
                    return reply
                if len(reply) == 2:
                    return entry_of(reply[0], reply[1])
                found = await self._read_large(command, keys[0], reply[0])
                if script is GET or _is_anothers(found, arguments[1]):
                    return found and entry_of(*found)
                # The name has become free since, so claim it again.
        finally:
            self._reading -= 1

    async def _read_large(self, first: Command, key: str, size: int) -> Any:
        packed = pack((b"EVAL", GET.source, 1, key, _ANY_SIZE))
        try:
            return checked(await self.servers.call(key, Command(packed, first.deadline, reply_bytes=size)))
        except StoreError as error:
            raise (TakenError if first.in_doubt else _TakenAndUnchangedError)(str(error)) from None

    async def _recover(
        self, reply: Any, first: Command, script: Script, keys: tuple[str, ...], arguments: tuple[Any, ...]
    ) -> Any:
        """Get past an error that a flushed script cache, a failover or a moving slot explains."""

        async def send(script: Script, keys: tuple[str, ...], *arguments: Any, replicas: int = 0) -> Any:
            packed = pack((b"EVAL", script.source, len(keys), *keys, *arguments))
            command = Command(packed, first.deadline, replicas, in_doubt=first.in_doubt)
            reply = await self.servers.call(keys[0], command)
            first.in_doubt = command.in_doubt
            return reply

        timeout = self.clock.timeout
        if code_of(reply) == "NOSCRIPT":
            reply = await send(script, keys, *arguments, replicas=first.replicas)
        if code_of(reply) == "READONLY":  # After a failover, the same address may lead elsewhere.
            await self.servers.reconnect()
            reply = await send(script, keys, *arguments, replicas=first.replicas)
        while code_of(reply) == "TRYAGAIN" and self.clock.now() < first.deadline - timeout / 5:
            # While a slot moves, Redis refuses two keys unless one node has both. The record alone can be read.
            if script is GET or script is CREATE:
                found = await send(GET, keys[:1], arguments[0])
                if script is GET or _is_anothers(found, arguments[1]):
                    return checked(found)
            await asyncio.sleep(min(0.02, timeout / 20))
            reply = await send(script, keys, *arguments, replicas=first.replicas)
        if code_of(reply) in _REFUSALS:
            # A refusal changed nothing, but an earlier try whose reply was lost may have.
            raise first.failure(explain(reply))
        return checked(reply)


def entry_of(now: int, value: bytes) -> Entry:
    return Entry(value[:VERSION_BYTES], value[_HEAD:], int.from_bytes(value[VERSION_BYTES:_HEAD]), now)


def checked(reply: Any) -> Any:
    if isinstance(reply, exceptions.ResponseError):
        raise StoreError(explain(reply))
    return reply


def _is_anothers(found: Any, version: bytes) -> bool:
    """Whether GET's reply shows a record that is not known to be our own write."""
    return isinstance(found, list) and (len(found) == 1 or not found[1].startswith(version))
