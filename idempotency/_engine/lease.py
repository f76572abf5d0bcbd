"""The owner's side of an attempt.

A lease knows what its record should be, and `_save` makes the store agree for as long as the record is ours.
Renewals, notes and results all go through it, so a lost reply to any of them is repaired by the next.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from idempotency._core import transitions
from idempotency._core.errors import ConflictError, StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._core.transitions import Ending
from idempotency._engine.keeper import Keeper
from idempotency._engine.records import from_entry, to_write
from idempotency._engine.reporter import Reporter
from idempotency.stores._base import Store

ROUNDS = 30
_RETRY_AT_MOST = 0.5
_RECHECKS = (0.2, 0.8, 2.0, 4.0)
_BACKLOG = 10_000


class Lease:
    # Set only on the rare paths.
    _result: Callable[[int], Record | None] | None = None
    _seen: Record | None = None
    _unanswered: tuple[bytes, ...] = ()
    _announced: str | None = None
    _harmless = False
    _withdrawn = False
    _overdue = False
    lost = False
    renew_at = math.inf

    def __init__(
        self,
        store: Store,
        reporter: Reporter,
        keeper: Keeper,
        name: str,
        running: Record,
        before: Record | None,
        version: bytes,
        now: int,
    ) -> None:
        self._store = store
        self._reporter = reporter
        self._keeper = keeper
        self.name = name
        self.running = running if running.created else replace(running, created=now, started=now)
        self.before = before
        self._version: bytes | None = version
        self._offset = now - keeper.loop.time() * 1000
        self._lock = asyncio.Lock()

    def now(self) -> int:
        """The store's clock, carried forward from its last reading."""
        return int(self._keeper.loop.time() * 1000 + self._offset)

    def hold(self, share: float = 1 / 3) -> None:
        """Renew once this share of the lease has passed, or when the attempt becomes overdue."""
        terms = self.running.terms
        delay = terms.lease * share
        if not self._overdue:
            delay = min(delay, self.running.started + terms.overdue_after - self.now() + 10)
        self.renew_at = self._keeper.loop.time() + delay / 1000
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

    def end(self, ending: Ending) -> None:
        """Decide the result. A later ending replaces an earlier one. Follow it with `save` or `save_later`."""
        self._harmless = ending.outcome in ("rejected", "failed")
        self.end_with(partial(self._ended, ending))

    def end_with(self, result: Callable[[int], Record | None]) -> None:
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

    def _ended(self, ending: Ending, now: int) -> Record | None:
        return transitions.end(self.running, self.before, ending, now)

    async def _save(self) -> bool:
        async with self._lock:
            for _ in range(ROUNDS):
                now = self.now()
                record = self.running if self._result is None else self._result(now)
                if record is not None and self._seen is not None:
                    record = transitions.merge(record, self._seen)
                if await self._write(record, now):
                    if record is not None and record.opened:
                        self._announce(record)
                    return True
                if not await self._look():
                    self.lost = True
                    harmless = self._result is None or self._harmless or self.running.checking
                    if not harmless and self._announced != "conflict":
                        self._announced = "conflict"
                        cause = f"its result, {record and record.state}, was refused"
                        self._reporter.case("conflict", self.name, record or self.running, cause)
                    return False
        raise StoreError("the record keeps changing")

    async def _write(self, record: Record | None, now: int) -> bool:
        if record is None:
            if self._version is not None and not await self._store._delete(self.name, self._version):
                return False
            self._version = None
            return True

        write = to_write(self._store, self.name, record, now)
        written: object
        try:
            if self._version is None:  # Lost by the store, or removed by our own earlier result.
                written = await self._store._create(self.name, write)
            else:
                written = await self._store._replace(self.name, self._version, write)
        except BaseException:
            self._unanswered = (*self._unanswered[-ROUNDS:], write.version)
            raise
        if not isinstance(written, int):
            return False
        self._version = write.version
        self._offset = written - self._keeper.loop.time() * 1000
        return True

    async def _look(self) -> bool:
        """Read the record again. False if it belongs to somebody else."""
        entry = await self._store._get(self.name)
        if entry is None:
            self._version = None
            return True
        try:
            record = from_entry(self._store, self.name, entry)
        except UnreadableError:
            return False
        # A record that we put back as it was names its earlier owner, so there only the version shows our hand.
        if self.running.owner not in (record.owner, record.checked) and entry.version not in self._unanswered:
            return False
        self._version, self._seen = entry.version, record
        return True

    def _announce(self, record: Record) -> None:
        news = record.state != (self.before and self.before.state) or not (self._harmless or self.running.checking)
        if record.state in ("unknown", "parked") and news and self._announced != record.state:
            self._announced = record.state
            self._reporter.opened(self.name, record)
