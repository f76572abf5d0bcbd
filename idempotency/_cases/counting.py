"""Counts open cases, by state and in groups."""

from collections import defaultdict
from collections.abc import Iterable

from idempotency._cases import reading
from idempotency._cases.case import OPEN, Group, Status
from idempotency._cases.describing import summary
from idempotency._core import schedule
from idempotency._core.errors import UnreadableError
from idempotency._engine.records import from_entry
from idempotency.stores._backend import Backend, Entry


async def count(store: Backend) -> Status:
    """An exact count. The index is read once, so a record that is written meanwhile is not counted twice."""
    tally = Tally(store)
    async for batch in reading.named_ahead(store, await store.due_names()):
        tally.add(batch)
    return tally.status()


class Tally:
    """A count that grows as records are added to it."""

    def __init__(self, store: Backend) -> None:
        self._store = store
        self._running = 0
        self._behind = 0
        self._ages: defaultdict[tuple[str, str, str, str], list[int]] = defaultdict(list)

    def add(self, batch: Iterable[tuple[str, Entry]]) -> None:
        store, ages = self._store, self._ages
        for name, entry in batch:
            try:
                record = from_entry(store, name, entry)
                route, (state, cause, where, since) = record.route, summary(record, entry.now)
                if record.watched and (due := schedule.recovery_at(record, entry.now)) is not None:
                    self._behind = max(self._behind, entry.now - due)
            except UnreadableError as error:
                route, state, cause, where, since = "", "unreadable", str(error), "", min(entry.written, entry.now)
            if since is not None:
                ages[route, state, cause, where].append(entry.now - since)
            elif state == "running":
                self._running += 1

    def status(self) -> Status:
        groups = [
            Group(route=route, state=state, cause=cause, where=where, count=len(ages), oldest_age=max(ages) / 1000)
            for (route, state, cause, where), ages in self._ages.items()
        ]
        groups.sort(key=lambda group: (-group.count, -group.oldest_age))
        counts = dict.fromkeys(OPEN, 0) | {"running": self._running}
        for group in groups:
            counts[group.state] += group.count
        oldest = max((group.oldest_age for group in groups), default=None)
        return Status(counts=counts, oldest_age=oldest, groups=tuple(groups), recovery_behind=self._behind / 1000)
