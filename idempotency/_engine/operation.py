"""What a handler sees of its operation."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from idempotency._core.identity import derived_key
from idempotency._engine.run import Run

MAX_NOTES = 16 * 1024


class Operation:
    """One keyed request, through all its attempts. Get it from `operation(request)`."""

    __slots__ = ("_run",)

    def __init__(self, _run: Run, /) -> None:
        self._run = _run

    @property
    def id(self) -> str:
        return self._run.name

    @property
    def key(self) -> str:
        return self._run.running.key

    @property
    def caller(self) -> str | None:
        return self._run.running.caller

    @property
    def attempt(self) -> int:
        """Counts from 1, and from 1 again after a release."""
        return self._run.running.count

    @property
    def notes(self) -> Mapping[str, Any]:
        return MappingProxyType(read_notes(self._run.running.notes))

    def derive(self, name: str) -> str:
        """A key to pass downstream. It is the same on every attempt, even if the record was lost."""
        return derived_key(self.id, name)

    async def note(self, /, **facts: Any) -> None:
        """Store facts at once, as JSON, for a reconcile function or an operator.

        Raises StoreError if they could not be stored, and ConflictError if the operation is no longer ours or
        has been erased.
        """
        notes = msgspec.json.encode({**self.notes, **facts})
        if len(notes) > MAX_NOTES:
            raise ValueError(f"An operation's notes may take {MAX_NOTES} bytes of JSON; these would take {len(notes)}.")
        await self._run.note(notes)

    def __repr__(self) -> str:
        return f"Operation(id={self.id!r}, key={self.key!r}, attempt={self.attempt})"


def read_notes(notes: bytes) -> dict[str, Any]:
    return msgspec.json.decode(notes, type=dict[str, Any]) if notes else {}
