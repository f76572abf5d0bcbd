from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from idempotency._core.record import DEFAULT_TERMS, OUTCOMES, Terms

if TYPE_CHECKING:
    from starlette.requests import Request

    from idempotency._engine.operation import Reconcile

MIB = 1024 * 1024
_LONGEST = timedelta(days=36500).total_seconds()


def seconds(name: str, value: object, *, least: float = 0.001) -> float:
    """The duration that an option was given, or an error that names the option."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not least <= value <= _LONGEST:
        raise ValueError(f"{name} must be between {least} seconds and 100 years, not {value!r}")
    return value


def whole_number(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def milliseconds(duration: float | timedelta) -> int:
    return math.ceil(1000 * (duration.total_seconds() if isinstance(duration, timedelta) else duration))


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules for a route. A route's policy overrides only the fields that it sets."""

    required: bool = False
    ttl: float | timedelta = 24 * 60 * 60
    lease: float | timedelta = 30
    overdue_after: float | timedelta = 5 * 60
    wait: float | timedelta = 0
    max_attempts: int = 5
    on_unknown: Literal["hold", "rerun"] | Reconcile = "hold"
    outcomes: Mapping[int, str] = field(default_factory=dict, hash=False)
    key: Callable[[Request], str | Awaitable[str | None] | None] | None = None
    fingerprint: Callable[[Request], bytes | Awaitable[bytes]] | None = None
    keep_request: bool = False
    case_ttl: float | timedelta | None = None
    max_request_bytes: int = 100 * MIB
    max_response_bytes: int = 4 * MIB

    def __new__(cls, **given: Any) -> Self:
        # A field set to its default value must still override, so values can't tell us what was set.
        self = super().__new__(cls)
        self.__dict__["_given"] = tuple(given)
        return self

    def __post_init__(self) -> None:
        for name in ("required", "keep_request"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for name in ("key", "fingerprint"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function of the request, not {getattr(self, name)!r}")
        for name in ("ttl", "lease", "overdue_after"):
            seconds(name, getattr(self, name))
        seconds("wait", self.wait, least=0)
        if self.case_ttl is not None:
            seconds("case_ttl", self.case_ttl)
        whole_number("max_attempts", self.max_attempts, least=1)
        whole_number("max_request_bytes", self.max_request_bytes, least=0)
        whole_number("max_response_bytes", self.max_response_bytes, least=0)
        if self.on_unknown not in ("hold", "rerun") and not callable(self.on_unknown):
            raise ValueError(f"on_unknown must be 'hold', 'rerun' or a reconcile function, not {self.on_unknown!r}")
        self.__dict__["outcomes"] = _checked_outcomes(self.outcomes)

    def _overridden_by(self, other: Policy) -> Policy:
        return Policy(**{name: getattr(policy, name) for policy in (self, other) for name in vars(policy)["_given"]})

    @cached_property
    def _wait_seconds(self) -> float:
        return milliseconds(self.wait) / 1000

    @cached_property
    def _terms(self) -> Terms:
        terms = Terms(
            lease=milliseconds(self.lease),
            overdue_after=milliseconds(self.overdue_after),
            ttl=milliseconds(self.ttl),
            case_ttl=None if self.case_ttl is None else milliseconds(self.case_ttl),
            max_attempts=self.max_attempts,
            rerun=self.on_unknown == "rerun",
        )
        return DEFAULT_TERMS if terms == DEFAULT_TERMS else terms


def _checked_outcomes(outcomes: object) -> dict[int, str]:
    if outcomes is None:
        return {}
    if not isinstance(outcomes, Mapping):
        raise TypeError(f"outcomes must map statuses to outcomes, such as {{502: 'failed'}}, not {outcomes!r}")
    for status, outcome in outcomes.items():
        if not isinstance(status, int) or not 200 <= status <= 599:
            raise ValueError(f"outcomes: {status!r} is not a status from 200 to 599")
        if outcome not in OUTCOMES:
            raise ValueError(f"outcomes: {outcome!r} is not one of {', '.join(OUTCOMES)}")
    return dict(outcomes)
