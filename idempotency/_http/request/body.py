"""A request body, read once and then handed to whoever asks: the fingerprint, hooks and the app."""

import asyncio
import contextlib
import tempfile
from collections.abc import Awaitable, Iterator
from typing import IO

from msgspec import Struct
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from idempotency._core.policy import MIB
from idempotency._engine.threads import in_thread
from idempotency._http.response.problems import Refusal

_CHUNK = 256 * 1024
# A body that drips in would otherwise cost an object for each byte.
_PIECES = 1000


class ReceiveFailed(Exception):
    """A layer outside us raised `error` in place of the body, as a size limit does."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Body(Struct, eq=False):
    """Up to 1 MiB is in `data`. A larger body is in a temporary file, which only threads touch."""

    _receive: Receive
    _limit: int
    _declared: bytes | None
    data: bytes = b""
    loaded: bool = False
    size: int = 0
    _file: IO[bytes] | None = None
    # Set once a hook has asked for the body. The read has a task of its own, so a hook that gives up loses nothing.
    _loading: asyncio.Task[None] | None = None

    @property
    def spooled(self) -> bool:
        return self._file is not None

    def load(self) -> Awaitable[None]:
        """Read the whole body. Raises Refusal, ClientDisconnect or ReceiveFailed, even if a hook met it first."""
        return self._loading or self._read_all()

    async def message_at(self, position: int) -> Message:
        if self._file is None:
            return {"type": "http.request", "body": self.data, "more_body": False}
        chunk = await in_thread(self._read, position)
        return {"type": "http.request", "body": chunk, "more_body": position + len(chunk) < self.size}

    def reader(self) -> Receive:
        """A `receive` for a hook. The body is loaded only if the hook reads it."""
        position = 0

        async def receive() -> Message:
            nonlocal position
            if not self.loaded:
                self._loading = self._loading or asyncio.create_task(self._read_all())
                await asyncio.wait([self._loading])
                self._loading.result()
            message = await self.message_at(position)
            position += len(message["body"])
            return message

        return receive

    def close(self) -> None:
        if self._loading is not None and not self._loading.cancel() and not self._loading.cancelled():
            self._loading.exception()  # Otherwise asyncio logs an error that no hook stayed to hear.
        if self._file is not None:
            with contextlib.suppress(OSError):  # Closing tries once more to write what a full disk refused.
                self._file.close()

    def __iter__(self) -> Iterator[bytes]:
        if self._file is None:
            return iter([self.data])
        return map(self._read, range(0, self.size, _CHUNK))

    async def _read_all(self) -> None:
        declared = self._declared
        if declared and declared.isdigit() and (len(declared) > 20 or int(declared) > self._limit):
            raise self._too_large()
        pending: list[bytes] = []
        written, more = 0, not self.loaded
        while more:
            try:
                message = await self._receive()
            except ClientDisconnect:
                raise
            except Exception as error:
                raise ReceiveFailed(error) from error
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self.size += len(chunk)
            if self.size > self._limit:
                raise self._too_large()
            more = message.get("more_body", False)
            if not (more or pending or self.size > MIB):  # Most bodies come in one piece.
                self.data = bytes(chunk)
                break
            pending.append(chunk)
            if self.size > MIB:
                if not more or self.size - written >= _CHUNK or len(pending) > _PIECES:
                    await in_thread(self._append, pending)
                    pending, written = [], self.size
            elif not more:
                self.data = b"".join(pending)
            elif len(pending) > _PIECES:
                pending = [b"".join(pending)]
        self.loaded = True

    def _append(self, chunks: list[bytes]) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.writelines(chunks)
            self._file.flush()
        except OSError as error:
            raise Refusal("body_not_buffered") from error

    def _read(self, position: int) -> bytes:
        assert self._file is not None
        self._file.seek(position)
        return self._file.read(_CHUNK)

    def _too_large(self) -> Refusal:
        return Refusal("request_too_large", f"The body is over the limit of {self._limit} bytes. Send a smaller one.")
