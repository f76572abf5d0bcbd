"""Undoing a claim that may have reached the store, for an attempt that never ran."""

from idempotency._core import transitions
from idempotency._core.errors import StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._engine.backlog import Job
from idempotency._engine.ownership import OwnedRecord
from idempotency._engine.records import read
from idempotency.stores._backend import Backend

# A claim that timed out can still be on its way, so we look for it again after each of these pauses.
_RECHECKS = (0.2, 0.8, 2.0, 4.0)
_FAILED_READS = 3


class Withdrawal(Job):
    """It watches the record's version, and reads the record only when that is new, because the record may be large.

    Giving up is safe: a claim that stays becomes a case.
    """

    def __init__(
        self,
        store: Backend,
        name: str,
        owner: bytes,
        record: OwnedRecord,
        before: Record | None,
        replaced: bytes | None,
    ) -> None:
        super().__init__(owner, name, patience=86_400)
        self._store = store
        self._record = record
        self._before = before
        self._not_ours = replaced
        self._rechecks = iter(_RECHECKS)
        self._failed_reads = 0

    async def retry(self) -> float | None:
        version = await self._store.version(self.name)
        if version is None or version == self._not_ours:
            return next(self._rechecks, None)
        if self._record.last is None or version != self._record.last.version:
            try:
                seen = await read(self._store, self.name)
            except UnreadableError:
                return None
            except StoreError:
                self._failed_reads += 1
                if self._failed_reads < _FAILED_READS:
                    raise
                return None
            if seen is None or not self._record.is_ours(seen):
                self._not_ours = seen.version if seen else None
                settled = seen is not None and seen.record.state in ("done", "declined")
                return None if settled else next(self._rechecks, None)
            self._record.catch_up(seen)
        await self._record.write(lambda now: transitions.undone(self._before))
        return None
