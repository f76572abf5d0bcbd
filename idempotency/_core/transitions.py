"""Every rule about an operation's state, as pure functions.

    (none) -> running -> done | declined -> expires
                 |-> failed  -> running ...           -> parked
                 '-> unknown -> running ... (rerun)   -> parked
    unknown, parked -> done (confirm) | failed (release) | discarded (discard)

Three parties write to a record. A request *arrives*, and may start an attempt. The attempt's owner *ends* it.
An operator, or a reconcile function, *settles* a case. Each reads the record through `observe`, because a
crash writes nothing: a lapsed lease is a state that only the clock shows.

Doubt is the one thing that must never be lost. It begins when an attempt ends unknown, and ends only with a
definite result or a settlement. The handler runs under doubt only if the policy says "rerun".
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from idempotency._core.errors import ConflictError
from idempotency._core.record import Attempt, Outcome, Record, Settlement, StoredResponse

LAPSED = "lease lapsed"
HISTORY = 20
# The states that stay until somebody or something settles them.
CASES = ("unknown", "parked")

Decision = Literal[
    "run",
    "check",
    "replay",
    "credential_mismatch",
    "payload_mismatch",
    "in_flight",
    "response_unavailable",
    "outcome_unknown",
    "parked",
    "discarded",
    "redelivery_refused",
]


class Ending(Struct, frozen=True, gc=False):
    """How an attempt ended. `bare_conflict` marks a 409 that nobody gave an outcome."""

    outcome: Outcome
    cause: str = ""
    response: StoredResponse | None = None
    bare_conflict: bool = False
    where: str = ""


def observe(record: Record, written: int, now: int) -> Record:
    """The record as it stands at `now`, given when it was written."""
    if record.state != "running":
        return record
    if not record.created:
        record = replace(record, created=written, started=written)
    end = written + record.terms.lease
    if now < end:
        return record
    if record.full_lease:
        record = replace(record, terms=replace(record.terms, lease=record.full_lease), full_lease=0)
    if record.checking:
        return replace(record, state="unknown", checking=False, owner=record.checked, checked=b"")
    return _opened(_with_attempt(record, "unknown", LAPSED, end), "unknown", end)


def outcome_of(record: Record) -> str:
    if record.state == "running":
        return "pending"
    if record.state in ("parked", "discarded"):
        return "unknown" if record.doubt else "failed"
    return record.state


def had_no_effect(record: Record) -> bool:
    """Whether the operation was declined and nothing under its key took effect, so that a new key is safe."""
    return outcome_of(record) == "declined" and not any(redirect.acted for redirect in record.redirects)


def is_overdue(record: Record, now: int) -> bool:
    return record.state == "running" and now >= record.started + record.terms.overdue_after


def lifetime(record: Record, now: int) -> tuple[int | None, int | None]:
    """How long until the record expires, and until it needs attention. None is never."""
    terms = record.terms
    if record.state == "running":
        overdue = terms.overdue_after - (now - record.started if record.started else 0)
        return terms.case_ttl and terms.lease + terms.case_ttl, min(terms.lease, overdue)
    if record.state in ("unknown", "parked"):
        return terms.case_ttl and max(1, record.opened + terms.case_ttl - now), record.opened - now
    return terms.ttl, None


# A request arrives. `claim` is the running record that it would have created.


def replays(record: Record, claim: Record) -> bool:
    """Whether the request gets the stored response. Most retries do, and need no more of the rules than this."""
    return (
        record.state in ("done", "declined")
        and record.response is not None
        and record.response.body is not None
        and not claim.ticket
        and not claim.redirects
        and _mismatch(record, claim) is None
    )


def _mismatch(record: Record, claim: Record) -> Decision | None:
    if record.fingerprint:  # Empty only where an unreadable record was discarded.
        if record.credentials != claim.credentials:
            return "credential_mismatch"
        if record.fingerprint != claim.fingerprint:
            return "payload_mismatch"
    return None


def _follows(claim: Record, record: Record) -> bool:
    """Whether `record` holds the redirect that `claim` has followed. The claim then takes the key over."""
    return (
        record.state in ("done", "declined")
        and len(claim.redirects) == len(record.redirects) + 1
        and claim.redirects[-1].response == record.response
        and claim.redirects[-1].fingerprint == record.fingerprint
    )


def arrive(record: Record, claim: Record, now: int, *, can_check: bool) -> tuple[Decision, Record | None]:
    """What to do with a request whose key has a record, and what to write first, if anything."""
    if _follows(claim, record):
        return "run", replace(claim, created=now, started=now)
    if mismatch := _mismatch(record, claim):
        return mismatch, None

    match record.state:
        case "done" | "declined":
            return "replay" if replays(record, replace(claim, redirects=())) else "response_unavailable", None
        case "running":
            return "in_flight", None
        case "discarded":
            return "discarded", None
        case "parked":
            return "parked", turned_away(record)
        case "unknown" if can_check and may_check(record):
            return "check", begin_check(replace(record, terms=claim.terms), claim.owner, now)
        case "unknown" if not claim.terms.rerun:
            return "outcome_unknown", turned_away(record)

    if record.count >= claim.terms.max_attempts:
        return "parked", turned_away(_opened(record, "parked", now))
    return "run", _next_attempt(record, claim, now)


def arrive_with_ticket(record: Record, claim: Record, now: int) -> tuple[Decision, Record | None]:
    """A redelivery. The ticket stands in for the credentials, and is good for one attempt."""
    if not holds_ticket(record, claim.ticket) or record.caller != claim.caller:
        return "redelivery_refused", None
    # A credential in the query is part of the fingerprint, and the operator's is not the client's.
    kept = [
        each.request and (each.method, each.request.target, each.request.body, each.request.withheld_fields)
        for each in (record, claim)
    ]
    if record.fingerprint != claim.fingerprint and (kept[0] is None or kept[0] != kept[1]):
        return "payload_mismatch", None
    # No client is there to retry, so a failure goes straight back among the cases.
    claim = replace(claim, terms=replace(claim.terms, max_attempts=1))
    return "run", _next_attempt(record, claim, now)


def holds_ticket(record: Record, ticket: bytes) -> bool:
    return bool(ticket) and record.ticket == ticket and record.state in ("parked", "failed") and not record.doubt


def turned_away(record: Record, retries: int = 1) -> Record:
    return replace(record, turned_away=record.turned_away + retries)


def may_check(record: Record) -> bool:
    """Whether a reconcile function may judge the case. Erasure takes away the notes that it would go by."""
    return record.state in CASES and record.doubt and not record.erased


def begin_check(record: Record, owner: bytes, now: int) -> Record:
    return replace(record, state="running", checking=True, checked=record.owner, owner=owner, started=now)


def _next_attempt(record: Record, claim: Record, now: int) -> Record:
    return replace(
        record,
        state="running",
        owner=claim.owner,
        terms=claim.terms,
        trace_id=claim.trace_id,
        request=None if record.erased else record.request or claim.request,
        started=now,
        count=record.count + 1,
        ticket=b"",
    )


# The owner of an attempt writes. `running` is its own copy of the record, and `before` what it replaced.


def reported(running: Record, ending: Ending) -> Outcome:
    """The outcome that the client is told. An attempt that did nothing can't vouch for an earlier one."""
    if running.doubt and (ending.outcome in ("rejected", "failed") or ending.bare_conflict):
        return "unknown"
    return ending.outcome


def end(running: Record, before: Record | None, ending: Ending, now: int) -> Record | None:
    """The record after an attempt. None means that there is none."""
    if ending.outcome == "rejected":
        # A rejection brings a response only if it is a redirect that can't be proved harmless. That is remembered,
        # unless it would take the place of earlier attempts.
        if ending.response is None or running.attempts or running.settlements:
            return undone(before)
        ending = replace(ending, outcome="declined")

    outcome = reported(running, ending)
    if outcome == "done" or outcome == "declined":
        if running.attempts or running.settlements:
            record = _with_attempt(running, outcome, ending.cause, now)
            return replace(record, state=outcome, response=ending.response, doubt=False, request=None, opened=0)
        return Record(
            outcome,
            running.key,
            running.fingerprint,
            running.method,
            running.path,
            running.credentials,
            running.caller,
            running.owner,
            ending.response,
            running.notes,
            terms=running.terms,
            redirects=running.redirects,
        )

    record = _with_attempt(running, ending.outcome, ending.cause, now, ending.where)
    if ending.outcome == "unknown" and ending.response is not None:
        record = replace(record, response=ending.response)
    spent = record.count >= record.terms.max_attempts
    if outcome == "failed":
        return _opened(record, "parked", now) if spent else replace(record, state="failed", opened=0)
    return _opened(record, "parked" if spent and record.terms.rerun else "unknown", now)


def undone(before: Record | None) -> Record | None:
    """The record after an attempt that did nothing at all."""
    return before and replace(before, ticket=b"")


def end_check(running: Record, before: Record, verdict: Settlement | None, response: StoredResponse | None) -> Record:
    """The record after a reconcile function. Unlike an operator's release, its "not done" resets no attempts."""
    record = replace(before, notes=running.notes, terms=running.terms)
    if verdict is None:
        return record
    record = _settled(record, verdict, response)
    if verdict.action == "confirm":
        return record
    if before.count >= record.terms.max_attempts:
        return replace(record, state="parked", count=before.count, opened=before.opened)
    return replace(record, count=before.count)


def merge(record: Record, current: Record) -> Record:
    """Keep what others may add to a record without taking it from its owner."""
    if current.turned_away > record.turned_away:
        record = replace(record, turned_away=current.turned_away)
    if current.assignments:
        record = replace(record, assignments=current.assignments)
    return erase(record) if current.erased else record


def _with_attempt(record: Record, outcome: Outcome, cause: str, now: int, where: str = "") -> Record:
    attempts = (*record.attempts, Attempt(record.started, now, outcome, cause, record.trace_id, where))
    if len(attempts) > HISTORY:  # The first attempt says how the trouble began.
        attempts = (attempts[0], *attempts[1 - HISTORY :])
    return replace(record, attempts=attempts, doubt=record.doubt or outcome == "unknown")


def _opened(record: Record, state: Literal["unknown", "parked"], now: int) -> Record:
    return replace(record, state=state, opened=record.opened or now)


# An operator writes. None means that the command has already taken effect.


def settle(record: Record, verdict: Settlement, response: StoredResponse | None, *, force: bool) -> Record | None:
    state, action = record.state, verdict.action
    if state in ("unknown", "parked") or (state == "running" and force):
        if state == "running" and not record.checking:
            record = _with_attempt(record, "unknown", "overridden", verdict.at)
        return _settled(record, verdict, response)
    if state == "failed" and action != "release":
        return _settled(record, verdict, response)

    released = bool(record.settlements) and record.settlements[-1].action == "release"
    if (action, state) in (("confirm", "done"), ("release", "failed"), ("discard", "discarded")):
        return None
    if action == "release" and released and state != "running":
        return None
    if state == "running":
        raise ConflictError("It is still running under a live lease. Wait for it, or use force.")
    raise ConflictError(f"It is already {state}.")


def _settled(record: Record, verdict: Settlement, response: StoredResponse | None) -> Record:
    settlements = (*record.settlements, verdict)[-HISTORY:]
    record = replace(record, settlements=settlements, owner=b"", ticket=b"", checking=False, checked=b"", opened=0)
    if verdict.action == "confirm":
        return replace(record, state="done", doubt=False, request=None, response=response or record.response)
    if verdict.action == "release":
        return replace(record, state="failed", doubt=False, count=0, response=None)
    return replace(record, state="discarded", request=None, response=None)


def tombstone(verdict: Settlement) -> Record:
    """What stands in for an unreadable record that was discarded."""
    return Record("discarded", "", b"", "", "", doubt=True, settlements=(verdict,))


def issue_ticket(record: Record, ticket: bytes) -> Record | None:
    if record.state in ("done", "declined"):
        return None
    if record.doubt and record.state in ("unknown", "parked"):
        raise ConflictError("It may have taken effect. Check the target system, and release it before you redeliver.")
    if record.state not in ("parked", "failed"):
        raise ConflictError(f"It is {record.state}. Only a parked, failed or released operation can be redelivered.")
    if record.request is None:
        raise ConflictError(
            "Its request was not kept: keep_request was off, the body was over 1 MiB, or it was erased."
        )
    return replace(record, ticket=ticket)


def revoke_ticket(record: Record, ticket: bytes) -> Record | None:
    return replace(record, ticket=b"") if record.ticket == ticket else None


def erase(record: Record) -> Record:
    response = record.response and StoredResponse(record.response.status, [], None)
    return replace(record, erased=True, redirects=(), response=response, request=None, notes=b"")
