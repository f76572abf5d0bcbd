import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from datetime import timedelta
from functools import lru_cache, partial
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection

from idempotency._core.errors import NotSentError, StoreError
from idempotency._core.policy import whole_number
from idempotency.stores._backend import VERSION_BYTES, Backend, Due, Entry, Finding, Write
from idempotency.stores._redis.diagnosis import examine, parse_info, unreachable
from idempotency.stores._redis.index import merge_shards
from idempotency.stores._redis.link import Command, Link, pack
from idempotency.stores._redis.servers import Servers, servers_of

logger = logging.getLogger("idempotency")

_SHARDS = [f"{shard:02x}" for shard in range(256)]
_HEAD = VERSION_BYTES + 6
_REFUSALS = (exceptions.OutOfMemoryError, exceptions.ReadOnlyError, exceptions.TryAgainError, exceptions.AskError)


class _Script:
    def __init__(self, name: str) -> None:
        self.source = files(__package__).joinpath(f"{name}.lua").read_bytes()
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


_CREATE, _REPLACE, _DELETE, _GET, _DUE = map(_Script, ("create", "replace", "delete", "get", "due"))
_GET_MANY = _Script("get_many")


class RedisBackend(Backend):
    """Each record is a string, changed by Lua scripts. docs/storage.md has the layout."""

    def __init__(
        self,
        client: Redis | RedisCluster,
        *,
        prefix: str = "idempotency",
        timeout: float | timedelta = 2,
        encryption_keys: Sequence[str | bytes] = (),
        min_replicas: int = 0,
    ) -> None:
        if not isinstance(client, Redis | RedisCluster):
            given = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(f"client must be a redis.asyncio.Redis or RedisCluster, not {given}")
        super().__init__(prefix, timeout, encryption_keys)
        self._client = client
        self._shards = {shard: (f"{prefix}:{{{shard}}}:", f"{prefix}:{{{shard}}}:due") for shard in _SHARDS}
        self._is_cluster = isinstance(client, RedisCluster)
        self._min_replicas = whole_number("min_replicas", min_replicas, least=0)
        self._servers: dict[asyncio.AbstractEventLoop, Servers] = {}
        self._closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
        self._eviction_checked: set[object] = set()
        self._warn_of_eviction = True

    def create(self, name: str, write: Write) -> Coroutine[Any, Any, int | Entry]:
        arguments = (write.version, write.data, _duration(write.ttl), _duration(write.due))
        return self._run(_CREATE, name, arguments, self._min_replicas)

    def replace(self, name: str, version: bytes, write: Write) -> Coroutine[Any, Any, int | None]:
        arguments = (write.version, write.data, _duration(write.ttl), _duration(write.due), version)
        return self._run(_REPLACE, name, arguments, self._min_replicas)

    async def delete(self, name: str, version: bytes) -> bool:
        return bool(await self._run(_DELETE, name, (version,), self._min_replicas))

    def get(self, name: str) -> Coroutine[Any, Any, Entry | None]:
        return self._run(_GET, name, ())

    async def get_many(self, names: Sequence[str]) -> list[Entry | None]:
        by_shard: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            by_shard[name[:2]].append(name)
        found: dict[str, Entry | None] = {}
        replies = await asyncio.gather(*(self._get_from_shard(*each) for each in by_shard.items()))
        for asked, entries in zip(by_shard.values(), replies, strict=True):
            found.update(zip(asked, entries, strict=True))
        return [found[name] for name in names]

    async def version(self, name: str) -> bytes | None:
        key = self._shards[name[:2]][0] + name
        command = self._command("GETRANGE", key, 0, VERSION_BYTES - 1)
        return _checked(await (await self._here()).call(key, command)) or None

    async def due(self, limit: int | None = None, *, within: int | None = None, after: Due | None = None) -> list[Due]:
        async def read(shard: str, after: Due | None, count: int) -> list[Due]:
            _, key = self._shards[shard]
            reply = await self._read_with(_DUE, [key], count, _duration(within), *(after or ()))
            pairs = zip(_checked(reply)[::2], reply[1::2], strict=True)
            return [Due(int(float(at)), name.decode()) for name, at in pairs]

        return await merge_shards(read, _SHARDS, limit, after)

    async def due_names(self) -> list[str]:
        servers = await self._here()
        keys = [key for _, key in self._shards.values()]
        replies = await asyncio.gather(*(servers.call(key, self._command("ZRANGE", key, 0, -1)) for key in keys))
        return [name.decode() for reply in replies for name in _checked(reply)]

    async def scan(self) -> AsyncIterator[list[str]]:
        pattern = f"{self.prefix}:{{??}}:{'?' * 32}"
        for link in (await self.primaries()).values():
            cursor = None
            while cursor != b"0":
                command = self._command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                cursor, keys = _checked(await link.call(command))
                yield [key[-32:].decode() for key in keys]

    async def diagnose(self) -> dict[str, list[Finding]]:
        def call(link: Link, *arguments: Any) -> Any:
            return link.call(self._command(*arguments))

        self._warn_of_eviction = False  # The findings say it.
        try:
            links = await self.primaries()
        except StoreError as error:
            return {"Redis": [unreachable(error)]}
        findings = (examine(partial(call, link), self.prefix, self._is_cluster) for link in links.values())
        return dict(zip(links, await asyncio.gather(*findings), strict=True))

    async def aclose(self) -> None:
        if closer := self._closers.get(asyncio.get_running_loop()):
            await closer.aclose()

    async def primaries(self) -> dict[str, Link]:
        return await (await self._here()).primaries(asyncio.get_running_loop().time() + self.timeout)

    def _command(self, *arguments: Any) -> Command:
        return Command(pack(arguments), asyncio.get_running_loop().time() + self.timeout)

    async def _read_with(self, script: _Script, keys: Sequence[str], *arguments: Any) -> Any:
        """The reply of a script that is safe to repeat. An error is returned, not raised."""
        servers = await self._here()
        reply = await servers.call(keys[0], self._command("EVALSHA", script.sha, len(keys), *keys, *arguments))
        if isinstance(reply, exceptions.NoScriptError):
            reply = await servers.call(keys[0], self._command("EVAL", script.source, len(keys), *keys, *arguments))
        return reply

    async def _get_from_shard(self, shard: str, names: Sequence[str]) -> list[Entry | None]:
        start, index = self._shards[shard]
        entries: list[Entry | None] = []
        while rest := names[len(entries) :]:
            reply = await self._read_with(_GET_MANY, [index, *[start + name for name in rest]])
            if isinstance(reply, exceptions.ResponseError):
                # While a slot moves, its keys are on two nodes. `get` copes with that, and raises any other error.
                return entries + await super().get_many(rest)
            now, *values = reply
            entries += [None if value is None else _entry(value, now) for value in values]
        return entries

    async def _run(self, script: _Script, name: str, arguments: tuple[Any, ...], replicas: int = 0) -> Any:
        """A script's reply: an integer, None, or an Entry."""
        loop = asyncio.get_running_loop()
        servers = self._servers.get(loop) or await self._here()
        shard, index = self._shards[name[:2]]
        key = shard + name
        packed = pack((b"EVALSHA", script.sha, b"2", key, index, *arguments))
        command = Command(packed, loop.time() + self.timeout, replicas)
        reply = await servers.call(key, command)
        if isinstance(reply, exceptions.ResponseError):
            reply = await self._recover(reply, servers, command, script, key, index, arguments)
        if type(reply) is not list:
            return reply
        now, value = reply
        return _entry(value, now)

    async def _recover(
        self, reply: Any, servers: Servers, first: Command, script: _Script, key: str, index: str, arguments: Any
    ) -> Any:
        """Get past an error that a flushed script cache, a failover or a moving slot explains."""
        loop, deadline, replicas = asyncio.get_running_loop(), first.deadline, first.replicas
        # A refusal changed nothing, but an earlier try whose reply was lost may have.
        in_doubt = first.tries > 0

        async def send(script: _Script, keys: tuple[str, ...], *arguments: Any, replicas: int = 0) -> Any:
            nonlocal in_doubt
            command = Command(pack((b"EVAL", script.source, len(keys), *keys, *arguments)), deadline, replicas)
            command.sent = in_doubt
            reply = await servers.call(key, command)
            in_doubt = in_doubt or command.tries > 0
            return reply

        if isinstance(reply, exceptions.ReadOnlyError):  # After a failover, the same address may lead elsewhere.
            await servers.reconnect()
        if isinstance(reply, exceptions.NoScriptError | exceptions.ReadOnlyError):
            reply = await send(script, (key, index), *arguments, replicas=replicas)
        while isinstance(reply, exceptions.TryAgainError) and loop.time() < deadline - self.timeout / 5:
            # While a slot moves, Redis refuses two keys unless one node has both. The record alone can be read.
            if script is _GET or script is _CREATE:
                found = await send(_GET, (key,))
                if script is _GET or (isinstance(found, list) and not found[1].startswith(arguments[0])):
                    return _checked(found)
            await asyncio.sleep(min(0.02, self.timeout / 20))
            reply = await send(script, (key, index), *arguments, replicas=replicas)
        if isinstance(reply, _REFUSALS) and not in_doubt:
            raise NotSentError(_explain(reply))
        return _checked(reply)

    async def _here(self) -> Servers:
        """The connections of the running event loop."""
        loop = asyncio.get_running_loop()
        if loop not in self._servers:
            for other in list(self._servers):
                if other.is_closed():
                    self._servers.pop(other, None)
                    self._closers.pop(other, None)
            self._servers[loop] = servers_of(self._client, self._check_eviction, self.timeout)
            self._closers[loop] = self._close_with(loop)
            await anext(self._closers[loop])
        return self._servers[loop]

    async def _close_with(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        # A loop that shuts down closes its async generators. Without a lifespan event, no other notice comes.
        try:
            yield
        finally:
            self._closers.pop(loop, None)
            if servers := self._servers.pop(loop, None):
                await servers.close()

    async def _check_eviction(self, connection: AbstractConnection) -> None:
        server = getattr(connection, "host", None), getattr(connection, "port", None)
        if server in self._eviction_checked or not self._warn_of_eviction:
            return
        with contextlib.suppress(exceptions.ResponseError):  # INFO may be denied.
            await connection.send_command("INFO", "memory")
            policy = parse_info(await connection.read_response(disable_decoding=True)).get("maxmemory_policy")
            if policy not in (None, "noeviction") and self._warn_of_eviction:
                self._warn_of_eviction = False
                logger.warning(
                    "Redis may evict records (maxmemory-policy is %s), and a retry of an evicted operation runs "
                    "again. Set maxmemory-policy to noeviction.",
                    policy,
                )
        self._eviction_checked.add(server)


def _entry(value: bytes, now: int) -> Entry:
    return Entry(value[:VERSION_BYTES], value[_HEAD:], int.from_bytes(value[VERSION_BYTES:_HEAD]), now)


@lru_cache(maxsize=256)
def _duration(milliseconds: int | None) -> bytes:
    return b"" if milliseconds is None else b"%d" % milliseconds


def _checked(reply: Any) -> Any:
    if isinstance(reply, exceptions.ResponseError):
        raise StoreError(_explain(reply))
    return reply


def _explain(error: exceptions.ResponseError) -> str:
    if isinstance(error, exceptions.MovedError):
        return "Redis keeps this record on another node of a Cluster. The store's URL must start with redis+cluster://"
    if isinstance(error, exceptions.AskError | exceptions.TryAgainError):
        return "Redis Cluster is still moving this record's slot"
    return f"Redis: {error}"
