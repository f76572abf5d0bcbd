"""From a URL to a redis-py client."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import SSLConnection, parse_url

SCHEMES = ("redis", "rediss", "unix", "redis+cluster", "rediss+cluster", "redis+sentinel", "rediss+sentinel")


def client_factory(scheme: str, rest: str) -> Callable[[], Redis | RedisCluster]:
    transport, _, topology = scheme.partition("+")
    try:
        if topology == "sentinel":
            return _sentinel(transport, rest)
        if topology == "cluster":
            return _cluster(transport, rest)
        url = f"{transport}://{rest}"
        parse_url(url)
    except ValueError:
        # The parser's message can quote a piece of the password.
        raise ValueError(
            f"store is not a valid {scheme}:// URL. Check its port and options, and percent-encode its password."
        ) from None
    return lambda: Redis.from_url(url, protocol=2)


def _cluster(transport: str, rest: str) -> Callable[[], RedisCluster]:
    addresses, _, options = _split(transport, rest, 6379)
    return lambda: RedisCluster(
        startup_nodes=[ClusterNode(*address) for address in addresses], require_full_coverage=False, **options
    )


def _sentinel(transport: str, rest: str) -> Callable[[], Redis]:
    addresses, path, options = _split(transport, rest, 26379)
    service, _, db = path.strip("/").partition("/")
    if not service:
        raise ValueError("no service")
    options["db"] = int(db or options.get("db", 0))
    # A sentinel that hangs must leave time to ask the next.
    own = {"protocol": 2, "socket_timeout": 0.5, "socket_connect_timeout": 0.5}
    own |= {name: value for name, value in options.items() if name.startswith("ssl")}
    own |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}

    def factory() -> Redis:
        sentinel: Any = Sentinel(addresses, sentinel_kwargs=own, **options)
        client: Redis = sentinel.master_for(service)
        return client

    return factory


def _split(transport: str, rest: str, default_port: int) -> tuple[list[tuple[str, int]], str, dict[str, Any]]:
    """The addresses, path and client options of a URL with several hosts."""
    url = urlsplit(f"{transport}://{rest.replace('[', '%5B').replace(']', '%5D')}")
    user, at, hosts = url.netloc.rpartition("@")
    hosts = hosts.replace("%5B", "[").replace("%5D", "]")
    parsed = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    addresses = [(host.hostname or "localhost", host.port or default_port) for host in parsed]
    options: dict[str, Any] = {"protocol": 2, **parse_url(f"{transport}://{user}{at}?{url.query}")}
    if options.pop("connection_class", None) is SSLConnection:
        options["ssl"] = True
    return addresses, url.path, options
