"""A request body, read once and then handed to whoever asks: the fingerprint, hooks and the app."""

import asyncio
import tempfile
from collections.abc import Iterator
from typing import IO

from msgspec import Struct
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from idempotency._core.policy import MIB
from idempotency._http.request import fingerprint
from idempotency._http.response.problems import Refusal

_CHUNK = 256 * 1024
# A body that drips in would otherwise cost an object for each byte.
_PIECES = 1000
# Parsing this much takes about as long as a trip to a thread.
INLINE = 32 * 1024


class Body(Struct, eq=False):
    """Up to 1 MiB is in `data`. A larger body is in a temporary file, which only threads touch."""

    _receive: Receive
    _limit: int
    _declared: bytes | None
    data: bytes = b""
    loaded: bool = False
    size: int = 0
    _file: IO[bytes] | None = None

    @property
    def spooled(self) -> bool:
        return self._file is not None

    async def load(self) -> None:
        declared = self._declared
        if declared and declared.isdigit() and (len(declared) > 20 or int(declared) > self._limit):
            raise self._too_large()
        pending: list[bytes] = []
        written = 0
        while not self.loaded:
            if self.size > self._limit:  # A hook met the limit first, and caught the refusal.
                raise self._too_large()
            message = await self._receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self.size += len(chunk)
            if self.size > self._limit:
                raise self._too_large()
            self.loaded = not message.get("more_body")
            pending.append(chunk)
            if self.size > MIB:
                if self.loaded or self.size - written >= _CHUNK or len(pending) > _PIECES:
                    await asyncio.to_thread(self._append, pending)
                    pending, written = [], self.size
            elif self.loaded:
                self.data = b"".join(pending)
            elif len(pending) > _PIECES:
                pending = [b"".join(pending)]

    async def meaning_in_thread(self, content_type: bytes, gil_turn: asyncio.Lock) -> bytes:
        if self._file is None:
            async with gil_turn:
                return await asyncio.to_thread(fingerprint.small_body, content_type, self.data)
        return await asyncio.to_thread(fingerprint.large_body, content_type, self)

    async def message_at(self, position: int) -> Message:
        if self._file is None:
            return {"type": "http.request", "body": self.data, "more_body": False}
        chunk = await asyncio.to_thread(self._read, position)
        return {"type": "http.request", "body": chunk, "more_body": position + len(chunk) < self.size}

    def reader(self) -> Receive:
        """A `receive` for a hook. The body is loaded only if the hook reads it."""
        position = 0

        async def receive() -> Message:
            nonlocal position
            await self.load()
            message = await self.message_at(position)
            position += len(message["body"])
            return message

        return receive

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def __iter__(self) -> Iterator[bytes]:
        return map(self._read, range(0, self.size, _CHUNK))

    def _append(self, chunks: list[bytes]) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.writelines(chunks)

    def _read(self, position: int) -> bytes:
        assert self._file is not None
        self._file.seek(position)
        return self._file.read(_CHUNK)

    def _too_large(self) -> Refusal:
        return Refusal("request_too_large", f"The body is over the limit of {self._limit} bytes. Send a smaller one.")
