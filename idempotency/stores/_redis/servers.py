"""Which server a command goes to. redis-py knows the topology and makes the connections; a Link uses them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import AbstractConnection

from idempotency._core.errors import NotSentError, StoreError
from idempotency.stores._redis.link import Command, Link

OnConnect = Callable[[AbstractConnection], Awaitable[None]]


class Single:
    """One primary, named directly or found through Sentinel."""

    def __init__(self, client: Redis, owned: bool, on_connect: OnConnect, timeout: float) -> None:
        self._client = client
        self._owned = owned
        self._link = Link(client.connection_pool.make_connection, on_connect, timeout)

    def call(self, key: str, command: Command) -> Awaitable[Any]:
        return self._link.call(command)

    async def primaries(self, deadline: float) -> list[Link]:
        return [self._link]

    async def reconnect(self) -> None:
        await self._link.drop_idle()

    async def close(self) -> None:
        await self._link.close()
        sentinel = getattr(self._client.connection_pool, "sentinel_manager", None)
        if self._owned and sentinel is not None:
            for client in sentinel.sentinels:
                await client.aclose()


class Cluster:
    def __init__(self, client: RedisCluster, owned: bool, on_connect: OnConnect, timeout: float) -> None:
        self._client = client
        self._owned = owned
        self._on_connect = on_connect
        self._timeout = timeout
        self._links: dict[str, Link] = {}
        self._by_tag: dict[str, Link] = {}
        self._refreshing: asyncio.Task[Exception | None] | None = None

    async def call(self, key: str, command: Command) -> Any:
        link = self._by_tag.get(key.partition("}")[0]) or await self._locate(key, command)
        while True:
            try:
                reply = await link.call(command)
            except StoreError:
                self._refresh()  # The node may have been replaced.
                raise
            # To redis-py a MovedError is a kind of AskError.
            if not isinstance(reply, exceptions.AskError | exceptions.TryAgainError | exceptions.ClusterDownError):
                return reply
            if asyncio.get_running_loop().time() > command.deadline - self._timeout / 10:
                return reply
            command.asking = False
            if isinstance(reply, exceptions.AskError) and (node := self._client.get_node(reply.host, reply.port)):
                link = self._link_to(node)
                if isinstance(reply, exceptions.MovedError):
                    self._by_tag[key.partition("}")[0]] = link
                    self._refresh()
                else:
                    command.asking = True
                continue
            if not isinstance(reply, exceptions.TryAgainError):
                self._refresh()
            await asyncio.sleep(min(0.05, self._timeout / 20))
            link = await self._locate(key, command)

    async def primaries(self, deadline: float) -> list[Link]:
        await self._await_refresh(deadline, StoreError)
        return [self._link_to(node) for node in self._client.get_primaries()]

    async def reconnect(self) -> None:
        self._refresh()

    async def close(self) -> None:
        if self._refreshing is not None:
            self._refreshing.cancel()
            await asyncio.wait([self._refreshing])
        for link in list(self._links.values()):
            await link.close()
        if self._owned:
            await self._client.aclose()

    async def _locate(self, key: str, command: Command) -> Link:
        failure = StoreError if command.sent else NotSentError
        node = self._node_of(key)
        if node is None:
            await self._await_refresh(command.deadline, failure)
            node = self._node_of(key)
        if node is None:
            raise failure("Redis Cluster has no node for this slot")
        link = self._by_tag[key.partition("}")[0]] = self._link_to(node)
        return link

    def _node_of(self, key: str) -> ClusterNode | None:
        with contextlib.suppress(exceptions.SlotNotCoveredError):
            return self._client.get_node_from_key(key)
        return None

    def _link_to(self, node: ClusterNode) -> Link:
        if node.name not in self._links:
            self._links[node.name] = Link(
                lambda: node.connection_class(**node.connection_kwargs), self._on_connect, self._timeout
            )
        return self._links[node.name]

    def _refresh(self) -> asyncio.Task[Exception | None]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._read_topology())
        return self._refreshing

    async def _read_topology(self) -> Exception | None:
        try:
            if self._client.get_nodes() and self._client.get_default_node():
                await self._client.nodes_manager.initialize()
            else:
                await self._client.initialize()
        except Exception as error:
            return error
        self._by_tag.clear()
        return None

    async def _await_refresh(self, deadline: float, failure: type[StoreError]) -> None:
        task = self._refresh()
        await asyncio.wait([task], timeout=deadline - asyncio.get_running_loop().time())
        if not task.done() or task.cancelled():
            raise failure(f"Redis Cluster did not answer within {self._timeout} s")
        if error := task.result():
            raise failure(f"Redis Cluster: {error}")
