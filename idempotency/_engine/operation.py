"""What a handler sees of its operation, and what a reconcile function may say about one."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from idempotency._core import transitions
from idempotency._core.identity import derived_key
from idempotency._core.record import Settlement
from idempotency._core.verdicts import Done, NotDone, Reconcile, StillUnknown
from idempotency._engine import responses
from idempotency._engine.lease import Lease
from idempotency._engine.reporter import Reporter, logger

MAX_NOTES = 16 * 1024
MAX_REASON = 2000


class Operation:
    """One keyed request, through all its attempts. Get it from `operation(request)`."""

    __slots__ = ("_lease",)

    def __init__(self, _lease: Lease, /) -> None:
        self._lease = _lease

    @property
    def id(self) -> str:
        return self._lease.name

    @property
    def key(self) -> str:
        return self._lease.running.key

    @property
    def caller(self) -> str | None:
        return self._lease.running.caller

    @property
    def attempt(self) -> int:
        """Counts from 1, and from 1 again after a release."""
        return self._lease.running.count

    @property
    def notes(self) -> Mapping[str, Any]:
        return MappingProxyType(read_notes(self._lease.running.notes))

    def derive(self, name: str) -> str:
        """A key to pass downstream. It is the same on every attempt, even if the record was lost."""
        return derived_key(self.id, name)

    async def note(self, /, **facts: Any) -> None:
        """Store facts at once, as JSON, for a reconcile function or an operator.

        Raises StoreError if they could not be stored, and ConflictError if the operation is no longer ours.
        """
        notes = msgspec.json.encode({**self.notes, **facts})
        if len(notes) > MAX_NOTES:
            raise ValueError(f"An operation's notes may take {MAX_NOTES} bytes of JSON; these would take {len(notes)}.")
        await self._lease.note(notes)

    def __repr__(self) -> str:
        return f"Operation(id={self.id!r}, key={self.key!r}, attempt={self.attempt})"


def read_notes(notes: bytes) -> dict[str, Any]:
    return msgspec.json.decode(notes, type=dict[str, Any]) if notes else {}


def settlement(action: Any, by: str, reason: str, now: int) -> Settlement:
    by, reason = (text.encode(errors="backslashreplace").decode() for text in (by, reason))
    return Settlement(action, by[:200], reason[:MAX_REASON], now)


async def ask(function: Reconcile, operation: Operation) -> Any:
    """What a reconcile function answers. A `def` function may block, so it gets a thread."""
    # A lambda usually just makes an awaitable, for which it may need the event loop.
    on_loop = inspect.iscoroutinefunction(function) or getattr(function, "__name__", "") == "<lambda>"
    answer = function(operation) if on_loop else await asyncio.to_thread(function, operation)
    return await answer if inspect.isawaitable(answer) else answer


async def reconcile(lease: Lease, function: Reconcile, reporter: Reporter, *, for_retry: bool) -> bool:
    """Ask the function under `lease`, and store what it says. True if that settled the doubt."""
    before = lease.before
    assert before is not None
    by = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', type(function).__name__)}"
    verdict = response = None
    try:
        match answer := await ask(function, Operation(lease)):
            case Done():
                if answer.response is not None:
                    response = await responses.compressed(responses.given_by_hand(answer.response))
                verdict = settlement("confirm", by, str(answer.evidence) or "reconciled", lease.now())
            case NotDone():
                verdict = settlement("release", by, str(answer.evidence) or "reconciled", lease.now())
            case StillUnknown():
                pass
            case _:
                raise TypeError(f"it must return Done, NotDone or StillUnknown, not {type(answer).__name__}")
    except Exception:
        logger.exception("The reconcile function failed, so operation %s stays unknown", lease.name)
    except BaseException:
        lease.withdraw()
        raise

    if verdict is None and for_retry:
        before = transitions.turned_away(before)
    record = transitions.end_check(lease.running, before, verdict, response)
    lease.end(record)
    if not await lease.save() or verdict is None:
        return False
    reporter.case("reconciled", lease.name, record, verdict.action)
    return True
