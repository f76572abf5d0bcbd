"""What a response says about its operation."""

from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from starlette.types import Scope

from idempotency._core.policy import Policy
from idempotency._core.record import OUTCOMES, Outcome

_REJECTED = frozenset((401, 403, 404, 405, 408, 413, 415, 422, 425, 429))


def set_by_handler(values: Sequence[bytes]) -> Outcome:
    said = {value.strip().lower().decode("latin-1") for value in values}
    return next((outcome for outcome in OUTCOMES if said == {outcome}), "unknown")


def by_status(status: int, headers: Sequence[tuple[bytes, bytes]], policy: Policy, scope: Scope) -> Outcome:
    if status in policy.outcomes:
        return policy.outcomes[status]  # type: ignore[return-value]
    if 200 <= status < 400:
        return "rejected" if status in (307, 308) and _only_respells(_value(headers, b"location"), scope) else "done"
    if 400 <= status < 500:
        # Anybody can send a webhook's id, so an error on such a route must not stick to it.
        return "rejected" if status in _REJECTED or policy.key is not None else "declined"
    return "failed" if status == 503 and _value(headers, b"retry-after") else "unknown"


def _only_respells(location: str, scope: Scope) -> bool:
    """Whether a redirect is the router's, to the same request with another scheme, host or trailing slash.

    A redirect to the very same URL, or with another query, is a handler's own, and may follow its effect.
    """
    try:
        url = urlsplit(location)
    except ValueError:
        return False
    path = unquote(url.path)
    if not path or path.rstrip("/") != scope["path"].rstrip("/"):
        return False
    if unquote(url.query) != unquote(scope.get("query_string", b"").decode("latin-1")):
        return False
    return (
        path != scope["path"]
        or url.scheme not in ("", scope.get("scheme", "http"))
        or url.netloc.lower() not in ("", _value(scope["headers"], b"host").lower())
    )


def _value(headers: Sequence[tuple[bytes, bytes]], wanted: bytes) -> str:
    return next((value.decode("latin-1") for name, value in headers if name.lower() == wanted), "")
