from collections.abc import Sequence
from datetime import timedelta

from idempotency.stores._backend import Backend
from idempotency.stores._memory import MemoryBackend
from idempotency.stores._redis.store import RedisStore
from idempotency.stores._redis.urls import SCHEMES, client_for
from idempotency.stores._sqlite import SQLiteBackend
from idempotency.stores._store import Store


def open_store(
    url: str,
    *,
    prefix: str = "idempotency",
    timeout: float | timedelta = 2,
    encryption_keys: Sequence[str | bytes] = (),
    min_replicas: int = 0,
) -> Store:
    """The store that a URL names. Nothing connects until it is used."""
    if not isinstance(url, str):
        raise TypeError(f"store must be a URL or a store, not {type(url).__name__}. Wrap a client in RedisStore.")
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower() if separator else ""

    if scheme in SCHEMES:
        client = client_for(scheme, rest)
        return RedisStore(
            client, prefix=prefix, timeout=timeout, encryption_keys=encryption_keys, min_replicas=min_replicas
        )
    if scheme not in ("memory", "sqlite"):
        # The URL is not repeated: it may hold a password.
        raise ValueError(f"store must be a URL that starts with {'://, '.join(SCHEMES)}://, sqlite:// or memory://")
    if min_replicas:
        raise ValueError(f"min_replicas needs Redis: a {scheme} store has no replicas")
    if scheme == "memory":
        return Store(MemoryBackend(prefix, timeout, encryption_keys))
    if not rest.startswith("/") or rest.endswith(("/", ":memory:")):
        raise ValueError("store must name a file: sqlite:///relative/path.db or sqlite:////absolute/path.db")
    return Store(SQLiteBackend(rest[1:], prefix, timeout, encryption_keys))


def existing(store: Store) -> Store:
    """For an operator's tools, to which a mistyped SQLite path must be an error and not an empty store."""
    if isinstance(backend := backend_of(store), SQLiteBackend):
        backend._file.must_exist = True
    return store


def as_store(store: str | Store) -> Store:
    return store if isinstance(store, Store) else open_store(store)


def backend_of(store: str | Store) -> Backend:
    return as_store(store)._backend
