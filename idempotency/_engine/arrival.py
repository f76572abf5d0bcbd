"""One try at a claim: create the record, or apply the rules to the one that is there."""

import contextlib
from collections.abc import Callable

from idempotency._core import transitions
from idempotency._core.errors import NotSentError, StoreError
from idempotency._core.record import Record
from idempotency._core.transitions import Decision
from idempotency._engine import tally
from idempotency._engine.claim import Claim, Denied, Replayed
from idempotency._engine.keeper import Keeper
from idempotency._engine.records import Seen, as_seen, read, to_write, update
from idempotency._engine.run import Run
from idempotency.stores._backend import TakenError, Write

# A claim that keeps a larger body looks first, so that a retry doesn't upload it for nothing.
_LARGE_CLAIM = 32 * 1024


async def arrive(keeper: Keeper, claim: Claim, can_check: bool) -> Run | Replayed | Denied:
    """Raises StoreError or UnreadableError, and then nothing may run."""
    name, record, store, reads = claim.name, claim.record, keeper.store, keeper.reads
    seen: Seen | None = None
    try:
        if record.ticket:  # A redelivery never makes a new operation.
            seen = await read(store, name)
        elif name not in reads.under_way or (seen := await reads.join(name)) is None:
            reads.under_way[name] = []
            news: Seen | StoreError | None = None
            try:
                found = await _create(keeper, claim)
                if isinstance(found, Run):
                    return found
                news = seen = found
            except StoreError as error:
                news = error
                raise
            finally:
                reads.share(name, news)
    except StoreError as error:
        if not _runs_anyway(claim, error) or record.ticket:
            raise
        keeper.reporter.store_error(name, error)
        run = Run.of(keeper, name, record, None, record.owner, None)
        run.unprotected = True
        run.hold()
        return run
    # There is a record, so from here on a failing store never lets the request run unprotected.
    if seen is not None and transitions.replays(seen.record, record):
        return Replayed(seen.record)
    return await _meet(keeper, name, record, can_check, seen)


def _runs_anyway(claim: Claim, error: BaseException) -> bool:
    return claim.or_run and isinstance(error, StoreError) and not isinstance(error, TakenError)


async def _create(keeper: Keeper, claim: Claim) -> Run | Seen:
    """The first attempt, or else the record that is there."""
    name, record, store = claim.name, claim.record, keeper.store
    if record.request is not None and len(record.request.body) > _LARGE_CLAIM and (seen := await read(store, name)):
        return seen
    try:
        found = await store.create(name, to_write(store, name, record, 0, record.owner))
    except BaseException as error:
        if not _runs_anyway(claim, error) and not isinstance(error, NotSentError):
            Run.of(keeper, name, record, None, record.owner, None).withdraw()
        raise
    if not isinstance(found, int):
        return as_seen(store, name, found)
    run = Run.of(keeper, name, record, None, record.owner, found)
    run.hold()
    return run


async def take(
    keeper: Keeper, name: str, choose: Callable[[Seen | None], Record | None], seen: Seen | None
) -> Run | None:
    """Begin a run with the running record that `choose` makes of the stored one. None if it makes none."""
    running: Record | None = None
    version = b""

    def decide(found: Seen | None) -> Write | None:
        nonlocal seen, running, version
        seen, running = found, None  # If `choose` raises, there is nothing to withdraw.
        if (running := choose(found)) is None:
            return None
        write = to_write(keeper.store, name, running, found.now if found else 0)
        version = write.version
        return write

    try:
        written = await update(keeper.store, name, decide, seen)
    except BaseException as error:
        if running is not None and not isinstance(error, NotSentError):
            before, now, replaced = (seen.record, seen.now, seen.version) if seen else (None, None, None)
            Run.of(keeper, name, running, before, version, now).withdraw(replaced)
        raise
    if running is None:
        return None
    run = Run.of(keeper, name, running, seen.record if seen else None, version, written)
    run.hold()
    return run


async def _meet(
    keeper: Keeper, name: str, claim: Record, can_check: bool, seen: Seen | None
) -> Run | Replayed | Denied:
    # If this worker still owes the store a write for that attempt, the retry need not be told "in flight".
    if seen is not None and (owed := keeper.backlog.jobs.get(seen.record.owner)):
        with contextlib.suppress(StoreError):
            await owed.retry()
            seen = await read(keeper.store, name)

    decision: Decision = "redelivery_refused"
    changed: Record | None = None

    def choose(found: Seen | None) -> Record | None:
        nonlocal seen, decision, changed
        seen = found
        if found is None:
            decision, changed = "redelivery_refused", None
            return None if claim.ticket else claim
        if claim.ticket:
            decision, changed = transitions.arrive_with_ticket(found.record, claim, found.now)
        else:
            decision, changed = transitions.arrive(found.record, claim, found.now, can_check=can_check)
        return changed if decision in ("run", "check") else None

    if run := await take(keeper, name, choose, seen):
        return run
    if seen is None:
        return Denied(decision, claim)
    if decision == "replay":
        return Replayed(seen.record)
    if changed is not None:
        await tally.turn_away(keeper, name, seen, changed)
    return Denied(decision, changed or seen.record, seen.now)
