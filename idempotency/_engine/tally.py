"""Counting the retries that a case has turned away, without a write for each."""

import contextlib

from idempotency._core import transitions
from idempotency._core.errors import StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._engine.backlog import Job
from idempotency._engine.keeper import Keeper
from idempotency._engine.records import Seen, read, to_write, update
from idempotency.stores._backend import Backend, Write

# A case's first few retries are counted at once. Later ones are added up, and written once in each interval.
_COUNTED_AT_ONCE = 10
_INTERVAL = 1.0


async def turn_away(keeper: Keeper, name: str, seen: Seen, changed: Record) -> None:
    """Store `changed`, which is the case after it has refused one more retry. The refusal stands even if that fails."""
    if isinstance(tally := keeper.backlog.jobs.get(name), _Tally):
        tally.retries += 1
        return
    # The tally is queued first, so that retries which come during the write below add to it and don't collide with us.
    keeper.backlog.add(tally := _Tally(keeper.store, name), _INTERVAL)
    record = seen.record
    if record.turned_away < _COUNTED_AT_ONCE or changed.state != record.state:
        try:
            if await keeper.store.replace(name, seen.version, to_write(keeper.store, name, changed, seen.now)) is None:
                return
        except StoreError as error:
            keeper.reporter.store_error(name, error)
            return
        tally.retries = max(0, tally.retries - 1)
        if not tally.retries:
            keeper.backlog.remove(tally)
        if changed.state != record.state or _first_to_see_crash(record):
            keeper.reporter.opened(name, changed)


def _first_to_see_crash(record: Record) -> bool:
    return not record.turned_away and bool(record.attempts) and record.attempts[-1].cause == transitions.LAPSED


class _Tally(Job):
    def __init__(self, store: Backend, name: str) -> None:
        super().__init__(name, name, patience=60)
        self._store = store
        self.retries = 1

    async def retry(self) -> float | None:
        # If the write fails these are not counted again, because it may have been applied.
        retries, self.retries = self.retries, 0

        def decide(seen: Seen | None) -> Write | None:
            if seen is None or seen.record.state not in transitions.CASES:
                return None
            return to_write(self._store, self.name, transitions.turned_away(seen.record, retries), seen.now)

        if retries:
            with contextlib.suppress(UnreadableError):
                await update(self._store, self.name, decide, await read(self._store, self.name))
        return _INTERVAL if self.retries else None
