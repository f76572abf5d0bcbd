"""OpenTelemetry, where the app uses it."""

import re
import sys
from typing import Any

_TRACEPARENT = re.compile(rb"\s*[0-9a-f]{2}-([0-9a-f]{32})-")


def current_span() -> Any:
    """The request's span, or None. An app that has not imported OpenTelemetry has none, and pays nothing."""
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
