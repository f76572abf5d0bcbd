"""Which policy a request gets, and who claims it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from starlette.routing import Router, compile_path
from starlette.types import Scope

from idempotency._core.policy import Policy
from idempotency._http.routing.app_routes import AppRoute, AppRoutes, Claimant
from idempotency._http.routing.paths import PathIndex, route_path

SAFE_METHODS = frozenset(("GET", "HEAD", "OPTIONS", "TRACE"))
# Where a request's scope holds the dependencies that we expect to run for it.
CLAIMANTS = "idempotency.claimants"
_PATTERN = re.compile(r"\s*(?:([A-Za-z-]+)\s+)?(/.*?)\s*")


class Plan(Struct, frozen=True):
    """`route` is a method and a template, or empty. `claimant` is the dependency that makes the claim, if one does."""

    policy: Policy
    route: str
    claimant: Claimant | None


class _Entry:
    def __init__(self, pattern: object, policy: object, base: Policy, methods: frozenset[str]) -> None:
        match = _PATTERN.fullmatch(pattern) if isinstance(pattern, str) else None
        if match is None:
            raise ValueError(f"routes: {pattern!r} must look like 'POST /payments/{{id}}' or '/payments'")
        if policy is not None and not isinstance(policy, Policy):
            raise TypeError(f"routes: {pattern!r} must map to a Policy or None, not {policy!r}")
        self.pattern = match[0].strip()
        self.path = match[2]
        self.methods = frozenset([match[1].upper()]) if match[1] else methods
        self.exempts_all = policy is None and not match[1]
        self.policy = None if policy is None else base._overridden_by(policy)
        try:
            self.regex = compile_path(self.path)[0]
        except (AssertionError, ValueError, KeyError) as error:
            raise ValueError(f"routes: {pattern!r} is not a valid path: {error}") from None


class Rules:
    def __init__(self, policy: Policy, routes: Mapping[str, Policy | None], methods: Iterable[str]) -> None:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a Policy, not {policy!r}")
        if not isinstance(routes, Mapping):
            raise TypeError(f"routes must map patterns to policies, not {routes!r}")
        names = None if isinstance(methods, str | bytes) or not isinstance(methods, Iterable) else list(methods)
        if names is None or not all(
            isinstance(name, str) and re.fullmatch(r"\s*[A-Za-z-]+\s*", name) for name in names
        ):
            raise ValueError(f"methods must be a list such as ['POST', 'PATCH'], not {methods!r}")
        self._policy = policy
        self._methods = frozenset(name.strip().upper() for name in names)
        self._entries = [_Entry(pattern, each, policy, self._methods) for pattern, each in routes.items()]
        self._index: PathIndex[_Entry] = PathIndex()
        for entry in self._entries:
            self._index.add(entry.path, entry)
        self._router: Router | None = None
        self.see(None)

    def see(self, router: Router | None) -> None:
        """Take in the app's routes."""
        self._router = router
        self.app_routes = AppRoutes(router) if router else None
        self._plans: dict[tuple[object, ...], Plan | None] = {}
        claimed = [route for route in self.app_routes or () if route.declares_claimants or route.claimants]
        policies = [self._policy, *(entry.policy for entry in self._entries)]
        # Whether a request without the header could still be our business.
        self.keyless_matters = bool(claimed) or any(each and (each.required or each.key) for each in policies)
        self.methods = self._methods.union(
            *(entry.methods for entry in self._entries),
            *((route.methods or set()) - SAFE_METHODS for route in claimed),
        )

    def see_again(self) -> None:
        self.see(self._router)

    def plan(self, scope: Scope) -> Plan | None:
        """None for a request that we leave alone."""
        route = None
        if self.app_routes is not None:
            if self.app_routes.outdated:
                self.see_again()
            route = self.app_routes.find(scope)
        claimants = scope[CLAIMANTS] = route.claimants if route else ()
        return self.plan_for(scope["method"], route_path(scope), route, claimants)

    def plan_for(self, method: str, path: str, route: AppRoute | None, claimants: Sequence[Claimant]) -> Plan | None:
        entry = None
        if self._entries:
            for candidate in self._index.candidates(path):
                if (method in candidate.methods or candidate.exempts_all) and candidate.regex.match(path):
                    entry = candidate
                    break
        if entry is None and method not in self._methods and (not claimants or method in SAFE_METHODS):
            return None
        slot = (method, entry, route, claimants)
        if slot not in self._plans:
            self._plans[slot] = self._make_plan(method, entry, route, claimants)
        return self._plans[slot]

    def unmatched(self) -> list[str]:
        """The patterns that no route of the app can match. Empty if we can't see all its routes."""
        routes = list(self.app_routes or ())
        return [
            entry.pattern for entry in self._entries if routes and not any(_overlap(entry, route) for route in routes)
        ]

    def _make_plan(
        self, method: str, entry: _Entry | None, route: AppRoute | None, claimants: Sequence[Claimant]
    ) -> Plan | None:
        policy = self._policy if entry is None else entry.policy
        if policy is None:
            return None
        for claimant in claimants:
            policy = policy._overridden_by(claimant._policy or Policy())
        # Nothing after the claim runs on a replay, so it waits for the last dependency that authenticates.
        with_caller = [claimant for claimant in claimants if claimant._has_caller]
        chosen = with_caller[-1] if with_caller else next(iter(claimants), None)
        template = route.template if route and not (route.is_mount and entry) else entry and entry.path
        return Plan(policy, f"{method} {template}" if template else "", chosen)


def _overlap(entry: _Entry, route: AppRoute) -> bool:
    if route.methods and not entry.exempts_all and not entry.methods & route.methods:
        return False
    ours, theirs = entry.path.split("/"), route.template.split("/")
    for one, other in zip(ours, theirs, strict=False):
        if ":path}" in one or ":path}" in other:
            return True
        if one != other and not ("{" in one and other) and not ("{" in other and one):
            return False
    return len(ours) == len(theirs) or (route.is_mount and len(ours) > len(theirs))
