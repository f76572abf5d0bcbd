"""Responses that pass through us with no claim behind them."""

from collections.abc import Awaitable

from starlette.types import Message, Send

from idempotency._core.events import Kind
from idempotency._engine.reporter import logger
from idempotency._engine.responses import OURS

_SET_OUTCOME = b"idempotency-set-outcome"


def hiding_set_outcome(send: Send) -> Send:
    """A handler sets the header whether or not the request has a key, and it is never meant for the client."""

    # Quoted, because annotations are evaluated each time that the function is made.
    def hide(message: "Message") -> "Awaitable[None]":
        if "headers" in message:
            headers = message["headers"]
            if type(headers) is not list:
                headers = message["headers"] = list(headers)
            for name, _ in headers:
                if len(name) == 23 and name.lower() == _SET_OUTCOME:
                    return send({**message, "headers": [each for each in headers if each[0].lower() != _SET_OUTCOME]})
        return send(message)

    return hide


def label_unclaimed(start: Message, route: str) -> tuple[Message, Kind, str]:
    """Label a response that came before the route's `Idempotent` dependency ran, and so before its handler."""
    headers = [header for header in start.get("headers", ()) if header[0].lower() not in OURS]
    status = start["status"]
    if status < 300:
        logger.error("%s succeeded without running its Idempotent dependency, and so without protection.", route)
        return {**start, "headers": [*headers, (b"idempotency-unprotected", b"true")]}, "unprotected", "done"
    outcome = "rejected" if status < 500 else "unknown"
    if outcome == "rejected":
        headers.append((b"idempotency-outcome", b"rejected"))
    return {**start, "headers": headers}, "refused", outcome
