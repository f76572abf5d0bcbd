from __future__ import annotations

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from idempotency._core.policy import seconds

if TYPE_CHECKING:
    from idempotency.stores._encryption import Cipher

KEEP: Final = -1
VERSION_BYTES: Final = 8


class Entry(Struct, frozen=True, gc=False):
    """What a store holds under a name, with its clock, in milliseconds, at the write and at this read."""

    version: bytes
    data: bytes
    written: int
    now: int


class Write(Struct, frozen=True, gc=False):
    """`ttl` and `due` are milliseconds from the moment of the write, or None for never. `ttl` may be KEEP."""

    version: bytes
    data: bytes
    ttl: int | None
    due: int | None


class Backend(ABC):
    """What each kind of store implements: bytes under a name, changed only by comparing and swapping a version.

    A backend knows nothing of states. Each method is atomic, answers within `timeout` or raises StoreError, and may
    be repeated: a write that finds its own version succeeds.
    """

    def __init__(self, prefix: str, timeout: float | timedelta, encryption_keys: Sequence[str | bytes]) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(r"[\w.:/-]{1,100}", prefix, re.ASCII):
            raise ValueError(f"prefix must be 1 to 100 letters, digits or any of '_.:/-', not {prefix!r}")
        self.prefix = prefix
        self.timeout = seconds("timeout", timeout)
        self.cipher: Cipher | None = None
        if encryption_keys != () and encryption_keys != []:
            from idempotency.stores import _encryption

            self.cipher = _encryption.Cipher(encryption_keys)

    @abstractmethod
    async def create(self, name: str, write: Write) -> int | Entry:
        """Write if the name is free, and return the time. Otherwise return what is there."""

    @abstractmethod
    async def replace(self, name: str, version: bytes, write: Write) -> int | None:
        """Write if `version` is still there, and return the time. Otherwise return None."""

    @abstractmethod
    async def delete(self, name: str, version: bytes) -> bool:
        """Remove the entry if `version` is still there. True if the name is now free."""

    @abstractmethod
    async def get(self, name: str) -> Entry | None: ...

    async def get_many(self, names: Sequence[str]) -> list[Entry | None]:
        return await asyncio.gather(*map(self.get, names))

    @abstractmethod
    async def due(self, limit: int | None = None) -> list[str]:
        """The names that have a due time, earliest first. One that has expired may be listed until it is read."""

    @abstractmethod
    def scan(self) -> AsyncIterator[list[str]]:
        """Every name, in batches. A name may come twice."""

    @abstractmethod
    async def aclose(self) -> None:
        """Let go of connections. The store opens them again if it is used afterwards."""
