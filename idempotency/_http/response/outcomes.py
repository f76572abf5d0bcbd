"""What a response says about its operation."""

from collections.abc import Sequence

from starlette.types import Scope

from idempotency._core.policy import Policy
from idempotency._core.record import OUTCOMES, Headers, Outcome
from idempotency._engine.responses import header_value
from idempotency._http.response import redirects
from idempotency._http.routing.body_limits import hides_the_response
from idempotency._http.routing.frameworks import Framework

_REJECTED = frozenset((401, 403, 404, 405, 408, 413, 415, 422, 425, 429))


def set_by_handler(values: Sequence[bytes]) -> Outcome:
    """The outcome that a response's `Idempotency-Set-Outcome` headers name."""
    said = {value.strip().lower().decode("latin-1") for value in values}
    return next((outcome for outcome in OUTCOMES if said == {outcome}), "unknown")


def by_status(status: int, headers: Headers, policy: Policy, scope: Scope, framework: Framework) -> Outcome:
    """The outcome of a response whose handler named none."""
    if status in policy.outcomes:
        return policy.outcomes[status]  # type: ignore[return-value]
    if 200 <= status < 400:
        return (
            "rejected" if status in redirects.MOVED and redirects.only_respells(headers, scope, framework) else "done"
        )
    if status == 413 and hides_the_response(scope):
        return "unknown"
    if 400 <= status < 500:
        # Anybody can send a webhook's id, so an error on such a route must not stick to it.
        return "rejected" if status in _REJECTED or policy.key is not None else "declined"
    return "failed" if status == 503 and header_value(headers, b"retry-after") else "unknown"
