"""What an operator sees of records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from idempotency._core import transitions
from idempotency._core.record import Record
from idempotency._engine.operation import read_notes
from idempotency._engine.reporter import cause_of

OPEN = ("unknown", "parked", "overdue", "unreadable")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    started: datetime
    ended: datetime
    outcome: str
    cause: str
    trace_id: str | None


@dataclass(frozen=True, kw_only=True)
class Settlement:
    action: str
    by: str
    reason: str
    at: datetime


@dataclass(frozen=True, kw_only=True)
class Case:
    """An operation as it stood when it was read. `age` is the seconds for which it has needed attention."""

    id: str
    state: str
    outcome: str
    next: str
    key: str = ""
    caller: str | None = None
    method: str = ""
    path: str = ""
    route: str = ""
    cause: str = ""
    age: float | None = None
    created: datetime | None = None
    opened: datetime | None = None
    trace_id: str | None = None
    attempts: tuple[Attempt, ...] = ()
    notes: Mapping[str, Any] = field(default_factory=dict)
    turned_away: int = 0
    settlements: tuple[Settlement, ...] = ()
    response_status: int | None = None
    has_response: bool = False
    has_request: bool = False
    withheld: tuple[str, ...] = ()
    _owner: bytes = field(default=b"", repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a command left behind. `changed` is False if it had nothing to do."""

    case: Case
    changed: bool


@dataclass(frozen=True, kw_only=True)
class Group:
    """Open cases that share a route, a state and a cause. `route` is empty where the app's routes can't be seen."""

    route: str
    state: str
    cause: str
    count: int
    oldest_age: float


@dataclass(frozen=True, kw_only=True)
class Status:
    """`counts` has the open states and "running". Settled records are not counted: that would take a scan."""

    counts: Mapping[str, int]
    oldest_age: float | None
    groups: tuple[Group, ...]


def summary(record: Record, now: int) -> tuple[str, str, int | None]:
    """The state and the cause that an operator sees, and since when it has needed attention."""
    if transitions.is_overdue(record, now):
        since = record.opened or record.started + record.terms.overdue_after
        return "overdue", "still running", since
    return record.state, cause_of(record), record.opened if record.state in OPEN else None


def describe(name: str, record: Record, now: int) -> Case:
    state, cause, since = summary(record, now)
    return Case(
        id=name,
        state=state,
        outcome=transitions.outcome_of(record),
        next=_next_action(state, record),
        key=record.key,
        caller=record.caller,
        method=record.method,
        path=record.path,
        route=record.route,
        cause=cause,
        age=None if since is None else (now - since) / 1000,
        created=_time(record.created) if record.created else None,
        opened=None if since is None else _time(since),
        trace_id=record.trace_id or None,
        attempts=tuple(
            Attempt(
                started=_time(attempt.started),
                ended=_time(attempt.ended),
                outcome=attempt.outcome,
                cause=attempt.cause,
                trace_id=attempt.trace_id or None,
            )
            for attempt in record.attempts
        ),
        notes=read_notes(record.notes),
        turned_away=record.turned_away,
        settlements=tuple(
            Settlement(action=settled.action, by=settled.by, reason=settled.reason, at=_time(settled.at))
            for settled in record.settlements
        ),
        response_status=record.response.status if record.response else None,
        has_response=record.response is not None and record.response.body is not None,
        has_request=record.request is not None,
        withheld=tuple(record.request.withheld) if record.request else (),
        _owner=record.owner,
    )


def describe_unreadable(name: str, cause: str, written: int, now: int) -> Case:
    return Case(
        id=name,
        state="unreadable",
        outcome="unknown",
        next="supply its encryption key or upgrade; if it is damaged, discard it by force",
        cause=cause,
        age=max(0, now - written) / 1000,
    )


def _next_action(state: str, record: Record) -> str:
    if state in ("unknown", "parked") and record.doubt:
        return "check the target system, then confirm or release"
    if state == "parked":
        return f"mend the cause, then {'redeliver' if record.request else 'release'}; or discard"
    if state == "failed":
        return "wait for a retry, or redeliver" if record.request else "wait for a retry"
    return {"overdue": "look at the worker that runs it", "running": "wait"}.get(state, "nothing")


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
