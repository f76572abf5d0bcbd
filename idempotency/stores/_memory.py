import heapq
import threading
import time
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from idempotency.stores._backend import KEEP, Backend, Entry, Write


class _Row(NamedTuple):
    version: bytes
    data: bytes
    written: int
    expires: int | None


class MemoryBackend(Backend):
    """For tests: one process, and gone with it."""

    def __init__(self, prefix: str, timeout: float | timedelta, encryption_keys: Sequence[str | bytes]) -> None:
        super().__init__(prefix, timeout, encryption_keys)
        self._lock = threading.Lock()
        self._rows: dict[str, _Row] = {}
        self._due_times: dict[str, int] = {}
        self._expiries: list[tuple[int, str]] = []

    async def create(self, name: str, write: Write) -> int | Entry:
        with self._lock:
            now = self._purge()
            row = self._rows.get(name)
            if row is None:
                return self._put(name, write, now)
            return row.written if row.version == write.version else Entry(row.version, row.data, row.written, now)

    async def replace(self, name: str, version: bytes, write: Write) -> int | None:
        with self._lock:
            now = self._purge()
            row = self._rows.get(name)
            if row is None or row.version not in (version, write.version):
                return None
            return self._put(name, write, now) if row.version == version else row.written

    async def delete(self, name: str, version: bytes) -> bool:
        with self._lock:
            self._purge()
            if name in self._rows and self._rows[name].version == version:
                self._remove(name)
            return name not in self._rows

    async def get(self, name: str) -> Entry | None:
        with self._lock:
            now = self._purge()
            row = self._rows.get(name)
            return row and Entry(row.version, row.data, row.written, now)

    async def due(self, limit: int | None = None) -> list[str]:
        with self._lock:
            self._purge()
            return sorted(self._due_times, key=lambda name: (self._due_times[name], name))[:limit]

    async def scan(self) -> AsyncIterator[list[str]]:
        with self._lock:
            self._purge()
            names = list(self._rows)
        yield names

    async def aclose(self) -> None:
        pass

    def _clock(self) -> int:
        return time.time_ns() // 1_000_000

    def _purge(self) -> int:
        now = self._clock()
        while self._expiries and self._expiries[0][0] <= now:
            expires, name = heapq.heappop(self._expiries)
            if name in self._rows and self._rows[name].expires == expires:
                self._remove(name)
        return now

    def _put(self, name: str, write: Write, now: int) -> int:
        expires = None
        if write.ttl == KEEP:
            expires = self._rows[name].expires if name in self._rows else None
        elif write.ttl is not None:
            expires = now + write.ttl
            heapq.heappush(self._expiries, (expires, name))
        self._rows[name] = _Row(write.version, write.data, now, expires)
        if write.due is None:
            self._due_times.pop(name, None)
        else:
            self._due_times[name] = now + write.due
        return now

    def _remove(self, name: str) -> None:
        del self._rows[name]
        self._due_times.pop(name, None)
