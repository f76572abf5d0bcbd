"""The owner's side of an attempt.

A lease knows what its record should be, and `_save` makes the store agree for as long as the record is ours.
Renewals, notes and results all go through it, so a lost reply to any of them is repaired by the next.
"""

import asyncio
import math

from msgspec import Struct
from msgspec.structs import replace

from idempotency._core import transitions
from idempotency._core.errors import ConflictError, StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._core.transitions import Ending
from idempotency._engine.keeper import Keeper
from idempotency._engine.records import from_entry, to_write
from idempotency._engine.reporter import Reporter
from idempotency.stores._backend import VERSION_BYTES, Backend

ROUNDS = 30
_RETRY_AT_MOST = 0.5
_RECHECKS = (0.2, 0.8, 2.0, 4.0)
_BACKLOG = 10_000


class Lease(Struct, eq=False):
    _store: Backend
    _reporter: Reporter
    _keeper: Keeper
    name: str
    running: Record
    before: Record | None
    _version: bytes | None
    _offset: float  # From the event loop's clock to the store's, in milliseconds.

    renew_at: float = math.inf
    lost: bool = False
    _result: Ending | Record | None = None
    _writes: int = 0
    _saving: bool = False
    _turn: asyncio.Event | None = None
    _seen: Record | None = None
    _announced: str | None = None
    _harmless: bool = False
    _withdrawn: bool = False
    _overdue: bool = False

    def now(self) -> int:
        """The store's clock, carried forward from its last reading."""
        return int(self._keeper.loop.time() * 1000 + self._offset)

    def hold(self, share: float = 1 / 3) -> None:
        """Renew once this share of the lease has passed, or when the attempt becomes overdue."""
        terms = self.running.terms
        renew_at = self._keeper.loop.time() + terms.lease * share / 1000
        overdue_at = (self.running.started + terms.overdue_after + 10 - self._offset) / 1000
        self.renew_at = renew_at if self._overdue or renew_at < overdue_at else overdue_at
        self._keeper.hold(self)

    async def renew(self) -> None:
        if self._result is not None:
            return
        if not self._overdue and transitions.is_overdue(self.running, self.now()):
            self._overdue = True
            self._reporter.case("overdue", self.name, self.running, "still running")
        share = 1 / 3
        try:
            await self._save()
        except StoreError as error:
            self._reporter.store_error(self.name, error)
            share = 1 / 10
        if self._result is None:
            self.hold(share)

    async def note(self, notes: bytes) -> None:
        self.running = replace(self.running, notes=notes)
        try:
            ours = await self._save()
        except StoreError as error:
            self._reporter.store_error(self.name, error)
            ours = await self._save()
        if not ours:
            raise ConflictError(f"Operation {self.name} was taken over or settled, so the note was not stored.")

    def end(self, result: Ending | Record) -> None:
        """Decide the result. A later one replaces an earlier one. Follow it with `save` or `save_later`."""
        self._harmless = isinstance(result, Ending) and result.outcome in ("rejected", "failed")
        self._result = result
        self._keeper.held.discard(self)

    async def save(self) -> bool:
        """Store the result. False if it is no longer ours to store. If that fails, it is retried in the background."""
        try:
            return await self._save()
        except BaseException as error:
            if isinstance(error, StoreError):
                self._reporter.store_error(self.name, error)
            self.save_later()
            raise

    def save_later(self) -> None:
        unsaved = self._keeper.unsaved
        if self.running.owner not in unsaved and len(unsaved) < _BACKLOG:
            unsaved[self.running.owner] = self
            self._keeper.spawn(self._persist())

    def withdraw(self) -> None:
        """Undo a claim that may have reached the store, for a handler that never ran."""
        self._withdrawn = True
        self.end(Ending("rejected"))
        self.save_later()

    async def flush(self) -> bool | None:
        """One try at an unsaved write: whether the record was ours, or None if the store is still down."""
        try:
            if self._withdrawn and not (await self._look() and self._version):
                return False
            return await self._save()
        except StoreError:
            return None

    async def _persist(self) -> None:
        loop = self._keeper.loop
        give_up = loop.time() + max(self.running.terms.ttl / 1000, 3600)
        # A claim that timed out can still be on its way, so finding none is not yet the end of it.
        rechecks = list(_RECHECKS if self._withdrawn else ())
        pause = 0.025
        try:
            while loop.time() < give_up:
                result = self._result
                saved = await self.flush()
                if saved is None:
                    await asyncio.sleep(pause := min(2 * pause, _RETRY_AT_MOST))
                elif not saved and rechecks:
                    await asyncio.sleep(rechecks.pop(0))
                elif result is self._result:
                    return
        finally:
            del self._keeper.unsaved[self.running.owner]

    async def _save(self) -> bool:
        while self._saving:  # A lock, made only when a renewal or a note is in the way.
            self._turn = self._turn or asyncio.Event()
            await self._turn.wait()
        self._saving = True
        try:
            for _ in range(ROUNDS):
                now = self.now()
                record = self._wanted(now)
                if record is None:
                    if self._version is None or await self._store.delete(self.name, self._version):
                        self._version = None
                        return True
                else:
                    write = to_write(self._store, self.name, record, now, self._next_version())
                    written: object
                    if self._version is None:  # Lost by the store, or removed by our own earlier result.
                        written = await self._store.create(self.name, write)
                    else:
                        written = await self._store.replace(self.name, self._version, write)
                    if isinstance(written, int):
                        self._version = write.version
                        if record.opened:
                            self._announce(record)
                        return True
                if not await self._look():
                    self._lose(record)
                    return False
            raise StoreError("the record keeps changing")
        finally:
            self._saving = False
            if self._turn is not None:
                self._turn.set()
                self._turn = None

    def _wanted(self, now: int) -> Record | None:
        result = self._result or self.running
        record = transitions.end(self.running, self.before, result, now) if isinstance(result, Ending) else result
        return record if record is None or self._seen is None else transitions.merge(record, self._seen)

    def _next_version(self) -> bytes:
        # Counting on from our random name gives versions that nobody else has, and that we can recognise.
        self._writes += 1
        return (int.from_bytes(self.running.owner) ^ self._writes).to_bytes(VERSION_BYTES)

    def _wrote(self, version: bytes) -> bool:
        return int.from_bytes(self.running.owner) ^ int.from_bytes(version) <= self._writes

    def _lose(self, refused: Record | None) -> None:
        self.lost = True
        harmless = self._result is None or self._harmless or self.running.checking
        if refused is not None and not harmless and self._announced != "conflict":
            self._announced = "conflict"
            self._reporter.case("conflict", self.name, refused, f"its result, {refused.state}, was refused")

    async def _look(self) -> bool:
        """Read the record again. False if it belongs to somebody else."""
        entry = await self._store.get(self.name)
        if entry is None:
            self._version = None
            return True
        try:
            record = from_entry(self._store, self.name, entry)
        except UnreadableError:
            return False
        # A record that we put back as it was names its earlier owner, so there only the version shows our hand.
        if self.running.owner not in (record.owner, record.checked) and not self._wrote(entry.version):
            return False
        self._version, self._seen = entry.version, record
        return True

    def _announce(self, record: Record) -> None:
        news = record.state != (self.before and self.before.state) or not (self._harmless or self.running.checking)
        if record.state in ("unknown", "parked") and news and self._announced != record.state:
            self._announced = record.state
            self._reporter.opened(self.name, record)
