from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    # What became of a protected request.
    "ran",
    "replayed",
    "refused",
    "unprotected",
    # What happened to an operation or the store along the way.
    "opened",
    "unfinished",
    "step",
    "parked",
    "overdue",
    "reconciled",
    "recovered",
    "recovery_failed",
    "conflict",
    "store_error",
    # What an operator did through `Cases`.
    "confirmed",
    "released",
    "discarded",
    "assigned",
    "redelivered",
    "purged",
    "erased",
]


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """What `on_event` hooks are given. `key`, `caller` and `method` come from the client; the rest does not."""

    kind: Kind
    outcome: str | None = None
    code: str | None = None
    status: int | None = None
    cause: str | None = None
    route: str | None = None
    method: str | None = None
    operation: str | None = None
    key: str | None = None
    caller: str | None = None
    store_seconds: float | None = None
    by: str | None = None
    """The person who acted through `Cases`, or the reconcile function that settled the doubt."""
    reason: str | None = None
    """The reason or the evidence that they gave."""
    assignee: str | None = None
    """Who got the case, in an "assigned" event."""
    step: str | None = None
    """The name of the step that the event is about."""
    behind_seconds: float | None = None
    """How long a case had been due when recovery took it up."""
