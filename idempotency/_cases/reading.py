"""The ways to read many records: by name, in the order of the index, or all of them. Each yields batches."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import NamedTuple

from idempotency._core.errors import UnreadableError
from idempotency._engine.records import Seen, as_seen
from idempotency.stores._backend import Backend, Due, Entry

_FIRST_PAGE = 64
_LARGEST_PAGE = 4096
# Records may be a megabyte each, so few are held at once.
_BATCH = 256
# The turns of the event loop that a read takes to reach its socket.
_TURNS_TO_SEND = 4

Batch = list[tuple[str, Entry]]


class IndexPage(NamedTuple):
    """Part of the index of open and running operations. An entry is None if its record has expired."""

    entries: list[tuple[Due, Entry | None]]
    is_last: bool


async def named(store: Backend, names: Sequence[str]) -> AsyncIterator[Batch]:
    """The entries that exist under these names."""
    for start in range(0, len(names), _BATCH):
        batch = names[start : start + _BATCH]
        entries = await store.get_many(batch)
        yield [(name, entry) for name, entry in zip(batch, entries, strict=True) if entry is not None]


async def named_ahead(store: Backend, names: Sequence[str]) -> AsyncIterator[Batch]:
    """Like `named`, for a reader that wants them all. The store fetches a batch while the reader has the last one."""
    batches = named(store, names)
    batch = await anext(batches, None)
    while batch is not None:
        following = asyncio.ensure_future(anext(batches, None))
        try:
            for _ in range(_TURNS_TO_SEND):
                await asyncio.sleep(0)
            yield batch
            batch = await following
        finally:
            following.cancel()


async def indexed(store: Backend, after: Due | None = None) -> AsyncGenerator[IndexPage, None]:
    """Open and running operations, the longest open first. Pages start small, since most readers want only one.

    A record that is written meanwhile can move, and so come twice.
    """
    size = _FIRST_PAGE
    while True:
        places = await store.due(size, after=after)
        at_end = len(places) < size
        for start in range(0, len(places), _BATCH):
            batch = places[start : start + _BATCH]
            entries = await store.get_many([place.name for place in batch])
            yield IndexPage(list(zip(batch, entries, strict=True)), is_last=at_end and batch[-1] == places[-1])
        if at_end:
            return
        after, size = places[-1], min(4 * size, _LARGEST_PAGE)


class Scan:
    """Reads every record in the store. A record may come twice. `unreadable` has the names that were passed over."""

    def __init__(self, store: Backend) -> None:
        self._store = store
        self.unreadable: set[str] = set()

    async def batches(self) -> AsyncIterator[list[tuple[str, Seen]]]:
        """A batch may be empty, so that a reader with a time limit gets its turn while nothing is found."""
        async for names in self._store.scan():
            if not names:
                yield []
            async for batch in named(self._store, names):
                yield self._decoded(batch)

    def _decoded(self, batch: Batch) -> list[tuple[str, Seen]]:
        found = []
        for name, entry in batch:
            try:
                found.append((name, as_seen(self._store, name, entry)))
            except UnreadableError:
                self.unreadable.add(name)
        return found
