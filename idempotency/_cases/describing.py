"""Turns a record into what an operator sees of it."""

from datetime import UTC, datetime

from idempotency._cases.case import OPEN, Assignment, Attempt, Case, Settlement
from idempotency._core import casework, transitions
from idempotency._core.errors import UnreadableError
from idempotency._core.record import Record
from idempotency._engine.operation import read_notes
from idempotency._engine.records import from_entry
from idempotency.stores._backend import Backend, Entry


def summary(record: Record, now: int) -> tuple[str, str, str, int | None]:
    """The state, cause and place that an operator sees, and since when the operation has needed attention."""
    state = record.state
    if state == "running" and transitions.is_overdue(record, now):
        return "overdue", "still running", "", record.opened or record.started + record.terms.overdue_after
    since = record.opened if state in OPEN else None
    if not record.attempts:
        return state, "", "", since
    latest = record.attempts[-1]
    return state, latest.cause, latest.where, since


def describe_entry(store: Backend, name: str, entry: Entry) -> Case:
    """Like `describe`, for a record that may be unreadable."""
    try:
        return describe(name, from_entry(store, name, entry), entry.now)
    except UnreadableError as error:
        return Case(
            id=name,
            state="unreadable",
            outcome="unknown",
            next="supply its encryption key or upgrade; if it is damaged, discard it by force",
            cause=str(error),
            age=max(0, entry.now - entry.written) / 1000,
        )


def describe(name: str, record: Record, now: int) -> Case:
    state, cause, where, since = summary(record, now)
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
        where=where,
        age=None if since is None else (now - since) / 1000,
        created=_time(record.created) if record.created else None,
        opened=None if since is None else _time(since),
        trace_id=record.trace_id or None,
        attempt_id=record.owner.hex(),
        attempts=tuple(
            Attempt(
                started=_time(attempt.started),
                ended=_time(attempt.ended),
                outcome=attempt.outcome,
                cause=attempt.cause,
                where=attempt.where,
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
        assignee=casework.assignee(record) or None,
        assignments=tuple(
            Assignment(to=assigned.to or None, by=assigned.by, reason=assigned.reason, at=_time(assigned.at))
            for assigned in record.assignments
        ),
        response_status=record.response.status if record.response else None,
        has_response=record.response is not None and record.response.body is not None,
        has_request=record.request is not None,
        withheld=tuple(record.request.withheld) if record.request else (),
    )


def _next_action(state: str, record: Record) -> str:
    if state in ("unknown", "parked") and casework.holds_success(record):
        return "it answered with a success: check that this lasted, then confirm or release"
    if state in ("unknown", "parked") and record.doubt:
        return "check the target system, then confirm or release"
    if state == "parked":
        return f"mend the cause, then {'redeliver' if record.request else 'release'}; or discard"
    if state == "failed":
        return "wait for a retry, or redeliver" if record.request else "wait for a retry"
    return {"overdue": "look at the worker that runs it", "running": "wait"}.get(state, "nothing")


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
