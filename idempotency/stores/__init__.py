"""Where records live. `idempotency.open_store` makes any of them from a URL."""

from idempotency.stores._base import Store
from idempotency.stores._redis.store import RedisStore

__all__ = ["RedisStore", "Store"]
