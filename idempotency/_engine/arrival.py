"""One try at a claim: create the record, or apply the rules to the one that is there."""

import contextlib
from collections.abc import Callable

from idempotency._core import transitions
from idempotency._core.errors import NotSentError, StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._core.transitions import Decision
from idempotency._engine import tally
from idempotency._engine.claim import Claim, Denied, Replayed
from idempotency._engine.keeper import Keeper
from idempotency._engine.records import Seen, as_seen, read, to_write, update
from idempotency._engine.run import Run
from idempotency._engine.sharing import News
from idempotency.stores._backend import TakenError, Write

# A claim that keeps a larger body looks first, so that a retry doesn't upload it for nothing.
_LARGE_CLAIM = 32 * 1024
_STARTS = ("run", "check")


async def arrive(keeper: Keeper, claim: Claim, can_check: bool) -> Run | Replayed | Denied:
    """Raises StoreError or UnreadableError, and then nothing may run."""
    name, record, reads = claim.name, claim.record, keeper.reads
    if record.ticket:  # A redelivery never makes a new operation.
        return await _meet(keeper, name, record, can_check, await read(keeper.store, name))

    or_run = claim.or_run
    while name in reads.under_way:
        or_run = False  # This is a duplicate, and the request that it waits for may run.
        if (seen := await reads.join(name)) is not None:
            if transitions.replays(seen.record, record):
                return Replayed(seen.record)
            # Only one can start an attempt, so those that could take turns.
            if transitions.arrive(seen.record, record, seen.now, can_check=can_check)[0] not in _STARTS:
                return await _meet(keeper, name, record, can_check, seen)

    reads.under_way[name] = []
    news: News = None
    try:
        answer = await _create(keeper, claim, or_run)
        if isinstance(answer, Seen):
            news = answer
            if transitions.replays(answer.record, record):
                return Replayed(answer.record)
            # There is a record, so from here on a failing store never lets the request run unprotected.
            news = await _after_owed_write(keeper, name, answer)
            return await _meet(keeper, name, record, can_check, news)
        news = StoreError("it has just failed for the same key") if answer.unprotected else answer.running
        return answer
    except (StoreError, UnreadableError) as error:
        news = error
        raise
    finally:
        reads.share(name, news)


async def _create(keeper: Keeper, claim: Claim, or_run: bool) -> Run | Seen:
    """The first attempt, or else the record that is there."""
    name, record, store = claim.name, claim.record, keeper.store
    sent: float | None = None
    try:
        if record.request and len(record.request.body) > _LARGE_CLAIM and (seen := await read(store, name)):
            return seen
        sent = keeper.loop.time()
        found = await store.create(name, to_write(store, name, record, 0, record.owner))
    except BaseException as error:
        run = Run.of(keeper, name, record, None, record.owner, None)
        if or_run and isinstance(error, StoreError) and not isinstance(error, TakenError):
            keeper.reporter.store_error(name, error)
            run.unprotected = True
            run.hold()
            return run
        if sent is not None and not isinstance(error, NotSentError):
            run.withdraw()
        raise
    if not isinstance(found, int):
        return as_seen(store, name, found)
    run = Run.of(keeper, name, record, None, record.owner, found)
    run.hold(sent=sent)
    return run


async def _after_owed_write(keeper: Keeper, name: str, seen: Seen) -> Seen | None:
    """If this worker still owes the store a write for that attempt, the retry need not be told "in flight"."""
    if owed := keeper.backlog.jobs.get(seen.record.owner):
        with contextlib.suppress(StoreError):
            await owed.retry()
            return await read(keeper.store, name)
    return seen


async def take(
    keeper: Keeper, name: str, choose: Callable[[Seen | None], Record | None], seen: Seen | None
) -> Run | None:
    """Begin a run with the running record that `choose` makes of the stored one. None if it makes none."""
    running: Record | None = None
    version, sent = b"", 0.0

    def decide(found: Seen | None) -> Write | None:
        nonlocal seen, running, version, sent
        seen, running = found, None  # If `choose` raises, there is nothing to withdraw.
        if (running := choose(found)) is None:
            return None
        write = to_write(keeper.store, name, running, found.now if found else 0)
        version, sent = write.version, keeper.loop.time()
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
    run.hold(sent=sent)
    return run


async def _meet(
    keeper: Keeper, name: str, claim: Record, can_check: bool, seen: Seen | None
) -> Run | Replayed | Denied:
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
        return changed if decision in _STARTS else None

    if run := await take(keeper, name, choose, seen):
        return run
    if seen is None:
        return Denied(decision, claim)
    if decision == "replay":
        return Replayed(seen.record)
    if changed is not None:
        await tally.turn_away(keeper, name, seen, changed)
    return Denied(decision, changed or seen.record, seen.now)
