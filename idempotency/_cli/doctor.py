"""`idempotency doctor`: whether a store can keep the promise. It writes nothing."""

import asyncio
import os
import shutil
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click
from redis import exceptions

from idempotency._cli.options import Shared, shared_options
from idempotency._cli.output import Exit, emit, say
from idempotency._core.errors import StoreError
from idempotency.stores._open import backend_of
from idempotency.stores._redis.backend import RedisBackend, parse_info
from idempotency.stores._redis.link import Link
from idempotency.stores._sqlite import SQLiteBackend

Result = Literal["ok", "warning", "problem", "can't tell"]

# Each is one command that the store needs, with KEY for a key under the prefix.
_NEEDED = (
    *("EVALSHA 0 1 KEY", "GET KEY", "GETRANGE KEY 0 7", "SET KEY 0", "DEL KEY", "TIME", "SCAN 0"),
    *("ZADD KEY 0 0", "ZREM KEY 0", "ZRANGE KEY 0 0"),
)
_MAY = "return redis.acl_check_cmd(unpack(ARGV)) and 1 or 0"
# With a shebang, Redis refuses a script whenever it would refuse a write.
_WOULD_WRITE = "#!lua\nreturn 1"
_ASK_FOR_INFO = "Allow +info for this user, or ask whoever runs Redis."


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str
    remedy: str | None = None


@click.command()
@shared_options
async def doctor(shared: Shared) -> int | None:
    """Check that the store is reachable and will keep its records.

    Use the app's own URL and prefix. Exits with 1 if it finds a problem, and 5 if a server is out of reach.
    """
    store = backend_of(shared.open())
    try:
        if isinstance(store, RedisBackend):
            servers = await _examine_redis(store)
        else:
            assert isinstance(store, SQLiteBackend)
            servers = {str(store._file.path): list(_examine_sqlite(store._file.path))}
    finally:
        await store.aclose()

    for server, findings in servers.items():
        if not shared.json:
            say(server)
        for finding in findings:
            if shared.json:
                emit(finding, server=server)
                continue
            say(f"  {finding.result:10}  {finding.check:12}  {finding.detail}")
            if finding.remedy:
                say(f"{'':28}{finding.remedy}")
    problems = {each.check for findings in servers.values() for each in findings if each.result == "problem"}
    return Exit.STORE if "reachability" in problems else Exit.ATTENTION if problems else None


async def _examine_redis(store: RedisBackend) -> dict[str, list[Finding]]:
    async def examine(link: Link) -> list[Finding]:
        try:
            return [finding async for finding in _Primary(store, link).examine()]
        except StoreError as error:
            return [_unreachable(error)]

    store._warn_of_eviction = False
    try:
        links = await store.primaries()
    except StoreError as error:
        return {"Redis": [_unreachable(error)]}
    return dict(zip(links, await asyncio.gather(*map(examine, links.values())), strict=True))


def _unreachable(error: StoreError) -> Finding:
    remedy = "Check that Redis runs, and the URL's scheme, address, user, password and TLS options."
    return Finding("reachability", "problem", str(error), remedy)


class _Primary:
    def __init__(self, store: RedisBackend, link: Link) -> None:
        self._store = store
        self._link = link
        self._info: dict[str, str] = {}

    async def examine(self) -> AsyncIterator[Finding]:
        reply = await self._call("INFO")
        self._info = parse_info(reply) if isinstance(reply, bytes) else {}
        yield Finding("reachability", "ok", "It answers.")
        mode = self._info.get("redis_mode") or self._info.get("server_mode")
        if mode == "sentinel" or (mode == "cluster" and not self._store._is_cluster):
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

    async def _call(self, *arguments: Any) -> Any:
        return await self._link.call(self._store._command(*arguments))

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
        key = f"{self._store.prefix}:{{00}}:due"
        denied = []
        for line in (*_NEEDED, *(["ASKING"] if self._store._is_cluster else []), "WAIT 1 1"):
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
            remedy = f"Allow ~{self._store.prefix}:* {rules}."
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


def _examine_sqlite(path: Path) -> Iterator[Finding]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=5, uri=True)) as db:
            db.execute("SELECT 1 FROM idempotency_records LIMIT 0")
            (damage,) = db.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        remedy = "Check the path: sqlite:///relative.db or sqlite:////absolute.db. The first keyed request makes it."
        yield Finding("reachability", "problem", f"SQLite: {error}", remedy)
        return
    yield Finding("reachability", "ok", "The file holds a store.")
    yield Finding("version", "ok", f"SQLite {sqlite3.sqlite_version}")
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        yield Finding("permissions", "ok", "This user may write the file and its directory.")
    else:
        detail = "This user may not write the file, or its directory."
        yield Finding("permissions", "problem", detail, "Allow both: SQLite keeps its log beside the file.")
    if damage == "ok":
        yield Finding("integrity", "ok", "No damage found.")
    else:
        yield Finding("integrity", "problem", damage, "Stop the app, and use the sqlite3 shell's .recover.")
    free = shutil.disk_usage(path.parent).free // 2**20
    if free < 100:
        yield Finding("disk", "warning", f"{free} MiB free.", "Make room: on a full disk keyed requests get 503.")
    else:
        yield Finding("disk", "ok", f"{free:,} MiB free.")
