"""What of a response is stored."""

import zlib
from collections.abc import Iterable

from idempotency._core.record import Headers, StoredResponse
from idempotency._engine.threads import in_thread

HOP_BY_HOP = frozenset(
    (
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    )
)
OURS = frozenset(
    (b"idempotency-outcome", b"idempotency-set-outcome", b"idempotency-unprotected", b"idempotent-replayed")
)
NOT_STORED = HOP_BY_HOP | OURS | {b"date", b"set-cookie"}
# Below this, a trip to a thread costs more than the work that it takes off the event loop.
LARGE = 64 * 1024


def replayable(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = list(headers)
    dropped = NOT_STORED.union(
        token.strip() for name, value in headers if name.lower() == b"connection" for token in value.lower().split(b",")
    )
    return [(name, value) for name, value in headers if name.lower() not in dropped]


async def compressed(response: StoredResponse) -> StoredResponse:
    body = response.body
    if body is None or len(body) < LARGE:
        return response
    # Images and archives don't shrink, and a sample shows that for little.
    middle = len(body) // 2
    if len(zlib.compress(body[middle : middle + 4096], 1)) > 2048:
        return response
    return StoredResponse(response.status, response.headers, await in_thread(zlib.compress, body, 1), True)


def of_result(result: bytes | None) -> StoredResponse:
    """A function's result, as JSON, in the form in which a record holds a response. None is one that is not stored."""
    return StoredResponse(200, [(b"content-type", b"application/json")], result)


def given_by_hand(response: object) -> StoredResponse:
    """A Starlette response from an operator or a reconcile function."""
    try:
        return StoredResponse(response.status_code, replayable(response.raw_headers), bytes(response.body))  # type: ignore[attr-defined]
    except AttributeError:
        raise TypeError(
            f"response must be a Starlette response with a body, such as JSONResponse, not {type(response).__name__}"
        ) from None


def header_value(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> str:
    """The first header with this lower-case name, or an empty string."""
    return next((value.decode("latin-1") for name, value in headers if name.lower() == wanted), "")
