"""A record under the id that the first release gives to a request, where today's rules give it another.

That release takes a folded key, `K, K`, for a key of its own. During an upgrade its workers would find nothing under
that id, and run the operation a second time. So before we claim the operation, we reserve their id. They read the
reservation as a running operation, and later find a copy of the result there.
"""

import contextlib

from msgspec import Struct
from msgspec.structs import replace

from idempotency._core.errors import StoreError, UnreadableError
from idempotency._core.record import Record, Terms
from idempotency._engine.records import Seen, read, to_write, update
from idempotency.stores._backend import Backend, Write


class StandIn(Struct, frozen=True):
    """`name` is the released id. `operation` and `key` are today's, and the key tells a stand-in from a real record."""

    store: Backend
    name: str
    operation: str
    key: str
    terms: Terms

    async def reserve(self) -> bool:
        """False if the first release has already recorded the operation under `name`, which then stays its id."""
        found: Seen | None = None

        def decide(seen: Seen | None) -> Write | None:
            nonlocal found
            found = seen
            return None if seen else self._reservation()

        try:
            await update(self.store, self.name, decide, None)
        except UnreadableError:
            return False
        return found is None or found.record.key == self.key

    async def follow(self) -> None:
        """Copy the operation's result if it has one, and otherwise go back to the reservation."""
        # If this fails the reservation stays, and it prevents a second run just as well.
        with contextlib.suppress(StoreError, UnreadableError):
            real = await read(self.store, self.operation)
            result = real.record if real and real.record.state in ("done", "declined") else None

            def decide(seen: Seen | None) -> Write | None:
                if seen is None or seen.record.key != self.key or seen.record == result:
                    return None
                if result is not None:
                    return to_write(self.store, self.name, result, seen.now)
                return None if seen.record.state == "running" else self._reservation()

            await update(self.store, self.name, decide, await read(self.store, self.name))

    def _reservation(self) -> Write:
        # With no fingerprint it matches every request. It expires as its lease ends, and so never becomes a case.
        span = self.terms.overdue_after + self.terms.ttl
        record = Record("running", self.key, b"", "", "", terms=Terms(span, span, self.terms.ttl, case_ttl=1))
        return replace(to_write(self.store, self.name, record, 0), ttl=span, due=None)
