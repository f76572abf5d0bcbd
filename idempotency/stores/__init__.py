"""Where records live. `idempotency.open_store` makes any of them from a URL."""

from idempotency.stores._redis.store import RedisStore
from idempotency.stores._store import Store

__all__ = ["RedisStore", "Store"]
