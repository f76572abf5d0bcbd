"""OpenTelemetry, where the app uses it."""

import re
import sys
from collections.abc import Awaitable
from typing import Any

from starlette.types import Message, Send

from idempotency._engine.responses import header_value

_TRACEPARENT = re.compile(rb"\s*[0-9a-f]{2}-([0-9a-f]{32})-")


def current_span() -> Any:
    """The request's span, or None. An app that does not use OpenTelemetry has none, and pays next to nothing."""
    context = sys.modules.get("opentelemetry.context")
    if context is None or not context.get_current():  # redis-py imports it whenever it is installed.
        return None
    trace = sys.modules.get("opentelemetry.trace")
    span = trace and trace.get_current_span()
    return span if span is not None and span.get_span_context().trace_id else None


def trace_id(span: Any, traceparent: bytes | None) -> str:
    if span is not None:
        return f"{span.get_span_context().trace_id:032x}"
    match = traceparent and _TRACEPARENT.match(traceparent.lower())
    return match[1].decode() if match else ""


def annotate(span: Any, **attributes: str | None) -> None:
    if span.is_recording():
        span.set_attributes({f"idempotency.{name}": value for name, value in attributes.items() if value})


def annotating(span: Any, send: Send, decision: str, operation: str) -> Send:
    """Annotate the span when the response starts, because instrumentation ends it with the response's last message."""

    def send_annotated(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            outcome = header_value(message["headers"], b"idempotency-outcome")
            annotate(span, decision=decision, outcome=outcome, operation=operation)
        return send(message)

    return send_annotated
