import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

from redis.asyncio import Redis, RedisCluster

from idempotency._core.errors import StoreError
from idempotency._core.policy import whole_number
from idempotency.stores._backend import VERSION_BYTES, Backend, Due, Entry, Finding, Write
from idempotency.stores._clock import Clock
from idempotency.stores._process import after_fork
from idempotency.stores._redis.diagnosis import Warnings, examine, unreachable
from idempotency.stores._redis.index import merge_shards
from idempotency.stores._redis.link import Link
from idempotency.stores._redis.scripts import CREATE, DELETE, DUE, GET, GET_MANY, REPLACE
from idempotency.stores._redis.servers import servers_of
from idempotency.stores._redis.session import Session, checked, entry_of

_SHARDS = [f"{shard:02x}" for shard in range(256)]
# About how many bytes of records `get_many` asks for at once: from one shard, and from all together.
_SHARD_BYTES = 1024 * 1024
_ALL_SHARDS_BYTES = 8 * _SHARD_BYTES

# The connections that a child process inherited. Closing them, even by garbage collection, would disturb the parent.
_inherited: list[object] = []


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
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}
        self._closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
        self._warnings = Warnings()
        # The shards whose server has shown that it can run every script.
        self._checked: dict[str, tuple[str, str]] = {}
        after_fork(self, RedisBackend._leave_connections_to_parent)

    # Every request comes to one of these two, so once they have a session they do without a coroutine of their own.
    # They must therefore be called on the event loop that awaits them.

    def create(self, name: str, write: Write) -> Coroutine[Any, Any, int | Entry]:
        session = self._sessions.get(asyncio.get_running_loop())
        if session is None or (shard := self._checked.get(name[:2])) is None:
            return self._create_with_check(name, write)
        arguments = (write.version, write.data, _duration(write.ttl), _duration(write.due), b"")
        return session.read(CREATE, (shard[0] + name, shard[1]), arguments, self._min_replicas)

    def replace(self, name: str, version: bytes, write: Write) -> Coroutine[Any, Any, int | None]:
        if (session := self._sessions.get(asyncio.get_running_loop())) is None:
            return self._replace_in_new_session(name, version, write)
        arguments = (write.version, write.data, _duration(write.ttl), _duration(write.due), version)
        return session.run(REPLACE, self._keys(name), arguments, self._min_replicas)

    async def _create_with_check(self, name: str, write: Write) -> int | Entry:
        session, check = await self._session(), b"" if name[:2] in self._checked else b"check"
        arguments = (write.version, write.data, _duration(write.ttl), _duration(write.due), check)
        found: int | Entry = await session.read(CREATE, self._keys(name), arguments, self._min_replicas)
        if isinstance(found, int):
            self._checked[name[:2]] = self._shards[name[:2]]
        return found

    async def _replace_in_new_session(self, name: str, version: bytes, write: Write) -> int | None:
        await self._session()
        return await self.replace(name, version, write)

    async def delete(self, name: str, version: bytes) -> bool:
        return bool(await (await self._session()).run(DELETE, self._keys(name), (version,), self._min_replicas))

    async def get(self, name: str) -> Entry | None:
        found: Entry | None = await (await self._session()).read(GET, self._keys(name), ())
        return found

    async def get_many(self, names: Sequence[str]) -> list[Entry | None]:
        by_shard: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            by_shard[name[:2]].append(name)
        most = min(_SHARD_BYTES, _ALL_SHARDS_BYTES // max(1, len(by_shard)))
        found: dict[str, Entry | None] = {}
        replies = await asyncio.gather(*(self._get_from_shard(*each, most) for each in by_shard.items()))
        for asked, entries in zip(by_shard.values(), replies, strict=True):
            found.update(zip(asked, entries, strict=True))
        return [found[name] for name in names]

    async def version(self, name: str) -> bytes | None:
        session, (key, _) = await self._session(), self._keys(name)
        return checked(await session.servers.call(key, session.command("GETRANGE", key, 0, VERSION_BYTES - 1))) or None

    async def due(self, limit: int | None = None, *, within: int | None = None, after: Due | None = None) -> list[Due]:
        session = await self._session()

        async def read(shard: str, after: Due | None, count: int) -> list[Due]:
            _, index = self._shards[shard]
            reply = await session.run(DUE, (index,), (count, _duration(within), *(after or ())))
            return [Due(int(float(at)), name.decode()) for name, at in zip(reply[::2], reply[1::2], strict=True)]

        return await merge_shards(read, _SHARDS, limit, after)

    async def due_names(self) -> list[str]:
        session = await self._session()
        keys = [key for _, key in self._shards.values()]
        calls = (session.servers.call(key, session.command("ZRANGE", key, 0, -1)) for key in keys)
        return [name.decode() for reply in await asyncio.gather(*calls) for name in checked(reply)]

    async def scan(self) -> AsyncIterator[list[str]]:
        session, pattern = await self._session(), f"{self.prefix}:{{??}}:{'?' * 32}"
        for link in (await self.primaries()).values():
            cursor = None
            while cursor != b"0":
                command = session.command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                cursor, keys = checked(await link.call(command))
                yield [key[-32:].decode() for key in keys]

    async def diagnose(self) -> dict[str, list[Finding]]:
        session = await self._session()

        def call(link: Link, *arguments: Any) -> Any:
            return link.call(session.command(*arguments))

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
        session = await self._session()
        return await session.servers.primaries(session.clock.deadline())

    def _keys(self, name: str) -> tuple[str, str]:
        """The keys of the record and of its index."""
        shard, index = self._shards[name[:2]]
        return shard + name, index

    async def _get_from_shard(self, shard: str, names: Sequence[str], most: int) -> list[Entry | None]:
        session, (start, index) = await self._session(), self._shards[shard]
        entries: list[Entry | None] = []
        while rest := names[len(entries) :]:
            reply = await session.try_once(GET_MANY, (index, *[start + name for name in rest]), (most,))
            if not isinstance(reply, list):
                # While a slot moves, its keys are on two nodes. `get` copes with that, and raises any other error.
                return entries + await super().get_many(rest)
            now, *values = reply
            entries += [None if value is None else entry_of(now, value) for value in values]
            if not values:  # The next record is too large for the script.
                entries.append(await self.get(rest[0]))
        return entries

    async def _session(self) -> Session:
        """The connections of the running event loop."""
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            for other in list(self._sessions):
                if other.is_closed():
                    self._sessions.pop(other, None)
                    self._closers.pop(other, None)
            clock = Clock(self.timeout)
            # An operator's tools have `doctor`, and would otherwise repeat the warnings at every command.
            servers = servers_of(self._client, clock, self._warnings if self.may_create else None)
            self._sessions[loop] = Session(servers, clock)
            self._closers[loop] = self._close_with(loop)
            await anext(self._closers[loop])
        return self._sessions[loop]

    async def _close_with(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        # A loop that shuts down closes its async generators. Without a lifespan event, no other notice comes.
        try:
            yield
        finally:
            self._closers.pop(loop, None)
            if session := self._sessions.pop(loop, None):
                await session.servers.close()

    def _leave_connections_to_parent(self) -> None:
        _inherited.append((self._sessions, self._closers))
        self._sessions, self._closers = {}, {}


@lru_cache(maxsize=256)
def _duration(milliseconds: int | None) -> bytes:
    return b"" if milliseconds is None else b"%d" % milliseconds
