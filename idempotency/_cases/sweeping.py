"""The actions that read every record in the store: purging and erasing."""

import asyncio
import contextlib

from idempotency._cases.changing import Action
from idempotency._cases.filters import Filter
from idempotency._cases.finding import released_case, warn_of_unreadable
from idempotency._cases.reading import Scan
from idempotency._core import casework, transitions
from idempotency._core.errors import ConflictError, NotFoundError
from idempotency._core.record import Record
from idempotency._engine.records import Seen


async def purge(action: Action, wanted: Filter) -> int:
    async def delete(name: str, seen: Seen) -> bool:
        # A record that has changed since it was read has probably been retried, and is left alone.
        if deleted := action.dry_run or await action.store.delete(name, seen.version):
            action.report(name, seen.record)
        return deleted

    purged, scan = 0, Scan(action.store)
    tried: set[str] = set()
    async for batch in scan.batches():
        chosen = {
            name: seen
            for name, seen in batch
            if name not in tried and casework.may_purge(seen.record) and released_case(name, seen, wanted)
        }
        tried.update(chosen)
        purged += sum(await asyncio.gather(*(delete(name, seen) for name, seen in chosen.items())))
    warn_of_unreadable(scan)
    return purged


async def erase(action: Action, caller: str) -> int:
    erased, scan = 0, Scan(action.store)
    async for batch in scan.batches():
        for name, seen in batch:
            if seen.record.caller == caller:
                with contextlib.suppress(NotFoundError):  # It has just expired.
                    erased += (await action.apply(name, _erased)).changed
    if scan.unreadable:
        raise ConflictError(
            f"Erased {erased}, but {len(scan.unreadable)} records can't be read and may be this caller's. "
            "Supply every encryption key, and erase again."
        )
    return erased


def _erased(seen: Seen) -> Record | None:
    erased = transitions.erase(seen.record)
    return None if erased == seen.record else erased
