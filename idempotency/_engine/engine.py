"""Applies the rules to a store, for every way in."""

import asyncio
import os
import random
import time

from msgspec import Struct
from msgspec.structs import replace

from idempotency._core import transitions
from idempotency._core.errors import NotSentError, StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._core.transitions import Decision
from idempotency._engine.keeper import Keeper
from idempotency._engine.lease import ROUNDS, Lease
from idempotency._engine.records import from_entry, to_write
from idempotency._engine.reporter import Reporter
from idempotency.stores._backend import VERSION_BYTES, Backend, Entry


class Answer(Struct, frozen=True, gc=False):
    """`lease` comes with "run" and "check". `unprotected` says that the store failed and we run all the same."""

    decision: Decision
    record: Record
    lease: Lease | None = None
    unprotected: bool = False


_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def new_owner() -> bytes:
    # Unique, not secret, so it is not worth a system call. The clock parts the clones of a machine's snapshot.
    return (_random.getrandbits(64) ^ time.time_ns()).to_bytes(VERSION_BYTES)


class Engine:
    def __init__(self, store: Backend, reporter: Reporter) -> None:
        self.store = store
        self.reporter = reporter
        self._keepers: dict[asyncio.AbstractEventLoop, Keeper] = {}

    def keeper(self) -> Keeper:
        loop = asyncio.get_running_loop()
        if loop not in self._keepers:
            for other in list(self._keepers):
                if other.is_closed():
                    self._keepers.pop(other, None)
            self._keepers[loop] = Keeper()
        return self._keepers[loop]

    async def aclose(self) -> None:
        if keeper := self._keepers.pop(asyncio.get_running_loop(), None):
            await keeper.close(self.store.timeout)

    async def claim(self, name: str, claim: Record, can_check: bool, or_run: bool = False) -> Answer:
        """Start an attempt, or say why not. Raises StoreError or UnreadableError, and then nothing may run."""
        for _ in range(ROUNDS):
            write = to_write(self.store, name, claim, 0, claim.owner)
            try:
                entry = await self.store.create(name, write)
            except BaseException as error:
                lease = self._lease(name, claim, None, write.version, time.time_ns() // 1_000_000)
                if or_run and isinstance(error, StoreError):
                    self.reporter.store_error(name, error)
                    lease.hold()
                    return Answer("run", claim, lease, unprotected=True)
                if not isinstance(error, NotSentError):
                    lease.withdraw()
                raise
            if isinstance(entry, int):
                lease = self._lease(name, claim, None, write.version, entry)
                lease.hold()
                return Answer("run", claim, lease)
            or_run = False  # There is a record, so we know better than to run blind.
            record = from_entry(self.store, name, entry)
            decision, _ = transitions.arrive(record, claim, entry.now, can_check=can_check)
            if decision == "replay":
                return Answer(decision, record)
            if answer := await self._arrive(name, claim, entry, record, can_check):
                return answer
        raise StoreError("the record keeps changing")

    async def claim_with_ticket(self, name: str, claim: Record) -> Answer:
        """Like `claim`, but it never makes a new operation."""
        for _ in range(ROUNDS):
            entry = await self.store.get(name)
            if entry is None:
                return Answer("redelivery_refused", claim)
            record = from_entry(self.store, name, entry)
            decision, running = transitions.arrive_with_ticket(record, claim, entry.now)
            if running is None:
                return Answer(decision, record)
            if lease := await self.take(name, running, record, entry):
                return Answer(decision, running, lease)
        raise StoreError("the record keeps changing")

    async def take(self, name: str, running: Record, before: Record, entry: Entry) -> Lease | None:
        """Put a lease on a record, unless it has changed since `entry` was read."""
        write = to_write(self.store, name, running, entry.now)
        lease = self._lease(name, running, before, write.version, entry.now)
        try:
            written = await self.store.replace(name, entry.version, write)
        except BaseException as error:
            if not isinstance(error, NotSentError):
                lease.withdraw()
            raise
        if written is None:
            return None
        lease.hold()
        return lease

    async def read(self, name: str) -> Record | None:
        entry = await self.store.get(name)
        return from_entry(self.store, name, entry) if entry else None

    async def _arrive(self, name: str, claim: Record, entry: Entry, record: Record, can_check: bool) -> Answer | None:
        """None means that the record changed under us."""
        unsaved = self.keeper().unsaved.get(record.owner)
        if unsaved is not None and record.state in ("running", "unknown") and await unsaved.flush():
            fresh = await self.store.get(name)
            if fresh is None:
                return None
            entry, record = fresh, from_entry(self.store, name, fresh)

        decision, changed = transitions.arrive(record, claim, entry.now, can_check=can_check)
        if changed is None:
            return Answer(decision, record)
        if changed.state == "running":
            lease = await self.take(name, changed, record, entry)
            return Answer(decision, changed, lease) if lease else None

        # The refusal stands whether or not it can be counted.
        try:
            write = to_write(self.store, name, changed, entry.now)
            if await self.store.replace(name, entry.version, write) is None:
                self.keeper().spawn(self._count_later(name, changed.owner))
            elif changed.state != record.state or _first_to_see_crash(record):
                self.reporter.opened(name, changed)
        except StoreError as error:
            self.reporter.store_error(name, error)
        return Answer(decision, changed)

    async def _count_later(self, name: str, owner: bytes) -> None:
        """Retries that arrive together collide. They take turns off the request's path, and give up if it is long."""
        for _ in range(ROUNDS):
            await asyncio.sleep(os.urandom(1)[0] / 2000)
            try:
                entry = await self.store.get(name)
                record = entry and from_entry(self.store, name, entry)
                if not entry or not record or record.owner != owner or record.state not in ("unknown", "parked"):
                    return
                write = to_write(self.store, name, transitions.turned_away(record), entry.now)
                if await self.store.replace(name, entry.version, write) is not None:
                    return
            except (StoreError, UnreadableError):
                return

    def _lease(self, name: str, running: Record, before: Record | None, version: bytes, now: int) -> Lease:
        keeper = self.keeper()
        if not running.created:
            running = replace(running, created=now, started=now)
        return Lease(self.store, self.reporter, keeper, name, running, before, version, now - keeper.loop.time() * 1000)


def _first_to_see_crash(record: Record) -> bool:
    return not record.turned_away and bool(record.attempts) and record.attempts[-1].cause == transitions.LAPSED
