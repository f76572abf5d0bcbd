"""What `doctor` checks on one Redis primary."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from redis import exceptions

from idempotency._core.errors import StoreError
from idempotency.stores._backend import Finding, Result

Call = Callable[..., Awaitable[Any]]

# Each is one command that the store needs, with KEY for a key under the prefix.
_NEEDED = (
    *("EVALSHA 0 1 KEY", "GET KEY", "GETRANGE KEY 0 7", "SET KEY 0", "DEL KEY", "TIME", "SCAN 0"),
    *("ZADD KEY 0 0", "ZREM KEY 0", "ZRANGE KEY 0 0"),
)
_MAY = "return redis.acl_check_cmd(unpack(ARGV)) and 1 or 0"
# With a shebang, Redis refuses a script whenever it would refuse a write.
_WOULD_WRITE = "#!lua\nreturn 1"
_ASK_FOR_INFO = "Allow +info for this user, or ask whoever runs Redis."


async def examine(call: Call, prefix: str, is_cluster: bool) -> list[Finding]:
    try:
        return [finding async for finding in _Primary(call, prefix, is_cluster).examine()]
    except StoreError as error:
        return [unreachable(error)]


def parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)


def unreachable(error: StoreError) -> Finding:
    remedy = "Check that Redis runs, and the URL's scheme, address, user, password and TLS options."
    return Finding("reachability", "problem", str(error), remedy)


class _Primary:
    def __init__(self, call: Call, prefix: str, is_cluster: bool) -> None:
        self._call = call
        self._prefix = prefix
        self._is_cluster = is_cluster
        self._info: dict[str, str] = {}

    async def examine(self) -> AsyncIterator[Finding]:
        reply = await self._call("INFO")
        self._info = parse_info(reply) if isinstance(reply, bytes) else {}
        yield Finding("reachability", "ok", "It answers.")
        mode = self._info.get("redis_mode") or self._info.get("server_mode")
        if mode == "sentinel" or (mode == "cluster" and not self._is_cluster):
            remedy = f"Use a redis+{mode}:// URL."
            yield Finding("topology", "problem", f"It runs in {mode} mode, which the URL does not say.", remedy)
            return
        if mode == "cluster" and b"cluster_state:fail" in await self._bytes("CLUSTER", "INFO"):
            yield Finding("topology", "problem", "The Cluster is down.", "Run `redis-cli --cluster check`.")
        yield self._version()
        yield await self._permissions()
        yield await self._writes()
        yield self._eviction()
        yield self._memory()
        yield await self._persistence()
        yield self._replicas()

    async def _bytes(self, *arguments: Any) -> bytes:
        reply = await self._call(*arguments)
        return reply if isinstance(reply, bytes) else b""

    def _version(self) -> Finding:
        if version := self._info.get("valkey_version"):
            return Finding("version", "ok", f"Valkey {version}")
        if not (version := self._info.get("redis_version")):
            return _denied("version")
        if int(version.partition(".")[0]) < 7:
            return Finding("version", "problem", f"Redis {version}", "Upgrade to Redis 7 or later, or to Valkey.")
        return Finding("version", "ok", f"Redis {version}")

    async def _permissions(self) -> Finding:
        key = f"{self._prefix}:{{00}}:due"
        denied = []
        for line in (*_NEEDED, *(["ASKING"] if self._is_cluster else []), "WAIT 1 1"):
            words = [key if word == "KEY" else word for word in line.split()]
            reply = await self._call("EVAL", _MAY, 0, *words)
            if isinstance(reply, exceptions.NoPermissionError):
                return Finding("permissions", "problem", "This user may not run scripts.", "Allow +eval +evalsha.")
            if not isinstance(reply, int):
                return Finding("permissions", "can't tell", str(reply), "Compare the user's ACL with the manual's.")
            if not reply:
                denied.append(words[0])
        if denied == ["WAIT"]:
            return Finding("permissions", "warning", "WAIT is denied.", "Allow +wait if the app sets min_replicas.")
        if denied:
            rules = " ".join(f"+{name.lower()}" for name in denied)
            remedy = f"Allow ~{self._prefix}:* {rules}."
            return Finding("permissions", "problem", f"Denied under this prefix: {', '.join(denied)}.", remedy)
        return Finding("permissions", "ok", "Every command that the store needs is allowed.")

    async def _writes(self) -> Finding:
        reply = await self._call("EVAL", _WOULD_WRITE, 0)
        if reply == 1:
            return Finding("writes", "ok", "It takes writes.")
        if isinstance(reply, exceptions.NoPermissionError):
            return Finding("writes", "can't tell", "EVAL is denied.", "Allow +eval.")
        if isinstance(reply, exceptions.ReadOnlyError):
            return Finding("writes", "problem", "It is a read-only replica.", "Point the URL at the primary.")
        if isinstance(reply, exceptions.OutOfMemoryError):
            detail = "It is full, so new operations get 503."
            return Finding("writes", "problem", detail, "Raise maxmemory, or shorten the policy's ttl.")
        return Finding("writes", "problem", str(reply), "Mend what Redis reports; its log says more.")

    def _eviction(self) -> Finding:
        if not (policy := self._info.get("maxmemory_policy")):
            return _denied("eviction")
        if policy == "noeviction":
            return Finding("eviction", "ok", "maxmemory-policy is noeviction.")
        detail = f"maxmemory-policy is {policy}: a retry of an evicted operation runs again."
        return Finding("eviction", "problem", detail, "Set maxmemory-policy to noeviction.")

    def _memory(self) -> Finding:
        if "maxmemory" not in self._info:
            return _denied("memory")
        used, limit = int(self._info["used_memory"]), int(self._info["maxmemory"])
        if not limit:
            detail = f"{used / 2**20:,.0f} MiB used, with no limit: the system may kill Redis when memory runs out."
            return Finding("memory", "warning", detail, "Set maxmemory.")
        detail = f"{used / 2**20:,.0f} of {limit / 2**20:,.0f} MiB used."
        if used > limit * 0.8:
            return Finding("memory", "warning", detail, "Raise maxmemory, or shorten the policy's ttl.")
        return Finding("memory", "ok", detail)

    async def _persistence(self) -> Finding:
        if "aof_enabled" not in self._info:
            return _denied("persistence")
        if self._info["aof_enabled"] == "0":
            result: Result = "warning" if int(self._info.get("connected_slaves", 0)) else "problem"
            detail = "appendonly is off: a restart forgets every record since the last snapshot."
            return Finding("persistence", result, detail, "Set appendonly to yes.")
        reply = await self._call("CONFIG", "GET", "appendfsync")
        if isinstance(reply, exceptions.ResponseError) or not reply:
            detail = "appendonly is on, but CONFIG GET is denied."
            return Finding("persistence", "can't tell", detail, "Ask whoever runs Redis if appendfsync is always.")
        fsync = (reply[b"appendfsync"] if isinstance(reply, dict) else reply[1]).decode()
        if fsync == "always":
            return Finding("persistence", "ok", "Every write is synced to disk.")
        detail = f"appendfsync is {fsync}: a power cut loses the latest records."
        return Finding("persistence", "warning", detail, "Set appendfsync to always.")

    def _replicas(self) -> Finding:
        if "connected_slaves" not in self._info:
            return _denied("replicas")
        online = sum(name.startswith("slave") and "state=online" in value for name, value in self._info.items())
        if not online:
            detail = "None is online: the records are lost with this server's disk."
            return Finding("replicas", "warning", detail, "Add a replica, and then set min_replicas.")
        return Finding("replicas", "ok", f"{online} online, so min_replicas can be up to {online}.")


def _denied(check: str) -> Finding:
    return Finding(check, "can't tell", "INFO is denied, or leaves this out.", _ASK_FOR_INFO)
