from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from redis.asyncio import Redis, RedisCluster

from idempotency.stores._redis.backend import RedisBackend
from idempotency.stores._redis.urls import client_for
from idempotency.stores._store import Store


class RedisStore(Store):
    """Records in Redis 6.2 or later, or Valkey, reached with the settings of a `redis.asyncio` client.

    The store opens connections of its own, so the client's pool size, retries, timeouts and decoding don't affect
    it, and it never closes the client.

    Args:
        client: A `Redis`, a `RedisCluster`, or what `Sentinel.master_for` returns.
        prefix: As for `open_store`.
        timeout: As for `open_store`.
        encryption_keys: As for `open_store`.
        min_replicas: As for `open_store`.
    """

    def __init__(
        self,
        client: Redis | RedisCluster,
        *,
        prefix: str = "idempotency",
        timeout: float | timedelta = 2,
        encryption_keys: Sequence[str | bytes] = (),
        min_replicas: int = 0,
    ) -> None:
        super().__init__(
            RedisBackend(
                client, prefix=prefix, timeout=timeout, encryption_keys=encryption_keys, min_replicas=min_replicas
            )
        )


def from_url(scheme: str, rest: str, **options: Any) -> Store:
    return RedisStore(client_for(scheme, rest), **options)
