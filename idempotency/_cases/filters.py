"""Which cases a filter or a search matches."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from idempotency._cases.case import OPEN, Case
from idempotency._core.policy import seconds

STATES = (*OPEN, "running", "released")


class Filter:
    """The filters that `Cases.list` documents, checked and brought into one spelling.

    `recovering` chooses the cases that recovery will work on, or if it is False those that it leaves to people.
    """

    def __init__(
        self,
        *,
        state: str | None = None,
        route: str | None = None,
        cause: str | None = None,
        where: str | None = None,
        caller: str | None = None,
        assignee: str | None = None,
        search: str | None = None,
        older_than: float | timedelta | None = None,
        recovering: bool | None = None,
    ) -> None:
        self.state = None if state is None else state.strip().lower()
        if self.state not in (None, *STATES):
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}")
        if search is not None and not search.strip():
            raise ValueError("search must not be empty")
        self.route = None if route is None else endpoint(route)
        self.caller = caller
        self.search = search
        self._recovering = recovering
        self._sought = None if search is None else unquoted(search).casefold()
        self._cause, self._where, self._assignee = (
            None if text is None else _folded(text) for text in (cause, where, assignee)
        )
        self._least_age = 0 if older_than is None else seconds("older_than", older_than, least=0)

    def matches(self, case: Case) -> bool:
        """Whether a case from the index of open and running operations belongs in the list."""
        in_state = case.state in OPEN if self.state is None else case.state == self.state
        return in_state and self.admits(case, case.age) and self.finds(case)

    def admits(self, case: Case, age: float | None) -> bool:
        """Whether the case passes every filter other than `state` and `search`."""
        return (
            (age or 0) >= self._least_age
            and self.caller in (None, case.caller)
            and self._recovering in (None, case.recovery_at is not None)
            and (self._cause is None or self._cause == _folded(case.cause))
            and (self._where is None or self._where == _folded(case.where))
            and (self._assignee is None or self._assignee == _folded(case.assignee or ""))
            and (self.route is None or self.route in _names_of_route(case))
        )

    def finds(self, case: Case) -> bool:
        """Whether the search text is the case's id, or is part of its key, its caller or a value in its notes."""
        if self._sought is None or self._sought == case.id:
            return True
        return any(self._sought in text.casefold() for text in (case.key, case.caller or "", *_values(case.notes)))


def endpoint(route: str) -> str:
    """A route as it is stored: "post  /pay" becomes "POST /pay"."""
    route = route.strip()
    method, _, path = route.partition(" ")
    return route if route.startswith("/") or not path else f"{method.upper()} {path.strip()}"


def unquoted(text: str) -> str:
    """A key as it is stored, from one that was pasted with the header's quotes or with spaces around it."""
    return text.strip().removeprefix('"').removesuffix('"') or text


def _folded(text: str) -> list[str]:
    return text.casefold().split()


def _names_of_route(case: Case) -> tuple[str, ...]:
    template = case.route.removeprefix(f"{case.method} ")
    paths = template, re.sub(r":\w+}", "}", template), case.path
    return *paths, *(f"{case.method} {path}" for path in paths)


def _values(notes: Any) -> Iterator[str]:
    """Every string and number in the notes, at any depth."""
    waiting = [notes]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting.extend(value.values())
        elif isinstance(value, list):
            waiting.extend(value)
        elif value is not None and not isinstance(value, bool):
            yield str(value)
