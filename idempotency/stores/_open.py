"""From a URL to a store."""

from collections.abc import Sequence
from datetime import timedelta
from importlib import import_module
from typing import NamedTuple

from idempotency.stores._backend import Backend
from idempotency.stores._store import Store, backend_in


class _Kind(NamedTuple):
    """`module` is imported at first use, and has `from_url(scheme, rest, *, prefix, timeout, encryption_keys)`.

    That function returns a Store. `rest` is what follows "://". With `replicas` it takes `min_replicas` too.
    """

    module: str
    replicas: bool = False


_REDIS = _Kind("_redis.store", replicas=True)
_POSTGRES = _Kind("_postgres.backend")
_SCHEMES = {
    "redis": _REDIS,
    "rediss": _REDIS,
    "unix": _REDIS,
    "redis+cluster": _REDIS,
    "rediss+cluster": _REDIS,
    "redis+sentinel": _REDIS,
    "rediss+sentinel": _REDIS,
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "sqlite": _Kind("_sqlite"),
    "memory": _Kind("_memory"),
}


def open_store(
    url: str,
    *,
    prefix: str = "idempotency",
    timeout: float | timedelta = 2,
    encryption_keys: Sequence[str | bytes] = (),
    min_replicas: int = 0,
) -> Store:
    """The store that a URL names. Nothing connects until it is used.

    Args:
        url: Such as `redis://host:6379/0`, `redis+cluster://`, `redis+sentinel://`, `postgresql://`,
            `sqlite:///file.db` or `memory://`. Each store opened from `memory://` is new and empty.
        prefix: Separates services that share a store. Under a new prefix every key runs again.
        timeout: How long each command may take, in seconds or as a `timedelta`. Past it, a keyed request gets 503.
        encryption_keys: Random secrets of 32 characters or more. The first encrypts records, and all of them decrypt.
            They need the `encryption` extra. By default records are not encrypted.
        min_replicas: How many Redis replicas must have a claim before the handler runs.
    """
    if not isinstance(url, str):
        raise TypeError(f"store must be a URL or a store, not {type(url).__name__}. Wrap a client in RedisStore.")
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme.startswith(("postgresql+", "postgres+")):  # SQLAlchemy's URLs name a driver, and we use our own.
        scheme = "postgresql"

    if (kind := _SCHEMES.get(scheme)) is None:
        # The URL is not repeated: it may hold a password.
        *others, last = _SCHEMES
        raise ValueError(f"store must be a URL that starts with {'://, '.join(others)}:// or {last}://")
    if min_replicas and not kind.replicas:
        remedy = (
            "set synchronous_standby_names on the server" if kind is _POSTGRES else f"a {scheme} store has no replicas"
        )
        raise ValueError(f"min_replicas needs Redis: {remedy}")
    replicas = {"min_replicas": min_replicas} if kind.replicas else {}
    from_url = import_module(f"{__package__}.{kind.module}").from_url
    store: Store = from_url(scheme, rest, prefix=prefix, timeout=timeout, encryption_keys=encryption_keys, **replicas)
    return store


def existing(store: Store) -> Store:
    """For an operator's tools, to which a mistyped URL must be an error and not a new, empty store."""
    backend_in(store).may_create = False
    return store


def as_store(store: str | Store) -> Store:
    return store if isinstance(store, Store) else open_store(store)


def backend_of(store: str | Store) -> Backend:
    return backend_in(as_store(store))
