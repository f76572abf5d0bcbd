"""Which policy a request gets, and who claims it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from starlette.types import Scope

from idempotency._core.policy import Policy, milliseconds, overridden
from idempotency._http.routing.app_routes import AppRoute, AppRoutes, Claimant, framework_of, has_caller, policy_of
from idempotency._http.routing.checkpoint import install_checkpoints
from idempotency._http.routing.paths import below, plain
from idempotency._http.routing.patterns import Pattern, Patterns

SAFE_METHODS = frozenset(("GET", "HEAD", "OPTIONS", "QUERY", "TRACE"))
# Where a request's scope holds the dependencies that we expect to run for it.
CLAIMANTS = "idempotency.claimants"


class Plan(Struct, frozen=True):
    """What the middleware does with a request."""

    policy: Policy
    # A method and a template, or empty.
    route: str
    # The dependency that makes the claim, if one does.
    claimant: Claimant | None
    # True if the policy comes from a pattern that may be meant for another handler.
    guessed: bool = False
    # The id of a key from `Policy.key` includes the path. These are the paths under which this request's operation may
    # be recorded, and a new one is recorded under the first. Empty means only the path that was sent.
    paths: tuple[str, ...] = ()
    # The values of Starlette's `max_body_size` on the way to the route, outermost first. The last one holds.
    body_limits: tuple[int, ...] = ()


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
        self._patterns = Patterns(routes, policy, self._methods)
        self.see(None)

    def see(self, app: Any) -> None:
        """Take in the app's routes, and how it reads a path."""
        self._app = app
        self.framework = framework_of(app)
        self.app_routes = self.framework if isinstance(self.framework, AppRoutes) else None
        self._plans: dict[tuple[object, ...], Plan | None] = {}
        patterns = self._patterns.all
        claimed = [route for route in self.app_routes or () if route.declares_claimants or route.claimants]
        policies = [self._policy, *(pattern.policy for pattern in patterns)]
        # Whether a request without the header could still be our business.
        self.keyless_matters = bool(claimed) or any(each and (each.required or each.key) for each in policies)
        self.methods = self._methods.union(
            *(pattern.methods for pattern in patterns),
            *((route.methods or set()) - SAFE_METHODS for route in claimed),
        )
        # Where all routes have one plan, it does not matter which of them a rewritten path leads to.
        self.watched = self.app_routes if claimed or patterns else None
        if self.watched is not None:
            install_checkpoints(self.watched)

    def see_again(self) -> None:
        self.see(self._app)

    def plan(self, scope: Scope) -> Plan | None:
        """None for a request that we leave alone."""
        route = None
        if self.app_routes is not None:
            if self.app_routes.outdated:
                self.see_again()
            route = self.app_routes.find(scope)
        claimants = scope[CLAIMANTS] = route.claimants if route else ()
        return self.plan_for(scope, route, claimants)

    def plan_for(self, scope: Scope, route: AppRoute | None, claimants: Sequence[Claimant]) -> Plan | None:
        pattern, guess = self._patterns.find(self.framework, scope) if self._patterns.all else (None, None)
        slot = scope["method"], pattern, guess, route, claimants
        plan = self._plans.get(slot) or self._plan(*slot)
        if plan is not None and plan.policy.key is not None:
            paths = self._paths(scope, guess, route, claimants)
            return plan if paths == (scope["path"],) else replace(plan, paths=paths)
        return plan

    def lists(self, scope: Scope) -> bool:
        """Whether a pattern in `routes` covers this request."""
        return any(self._patterns.find(self.framework, scope))

    def reaches_a_handler(self, scope: Scope) -> bool:
        return self.framework.handler(scope) is not None

    def policies(self) -> dict[str, Policy]:
        """Every policy that a request can get, by a name for where it applies."""
        found = {"the app's policy": self._policy} if self.app_routes is None else {}
        others = set(self._patterns.all)
        for route in self.app_routes or ():
            for method in sorted(route.methods or self.methods):
                pattern = self._patterns.exact(method, route.template)
                others -= {pattern}
                if plan := self._plan(method, pattern, None, route, route.claimants):
                    found[repr(plan.route)] = plan.policy
        return found | {repr(each.text): each.policy for each in self._patterns.all if each in others and each.policy}

    def unmatched(self) -> list[str]:
        """The patterns that no route of the app can match. Empty if we can't see all its routes."""
        routes = list(self.app_routes or ())
        return [each.text for each in self._patterns.all if routes and not any(map(each.overlaps, routes))]

    def _plan(
        self,
        method: str,
        pattern: Pattern | None,
        guess: Pattern | None,
        route: AppRoute | None,
        claimants: Sequence[Claimant],
    ) -> Plan | None:
        if method not in self._methods and not (pattern or guess) and (not claimants or method in SAFE_METHODS):
            return None
        slot = (method, pattern, guess, route, claimants)
        if slot not in self._plans:
            self._plans[slot] = self._make_plan(*slot)
        return self._plans[slot]

    def _make_plan(
        self,
        method: str,
        pattern: Pattern | None,
        guess: Pattern | None,
        route: AppRoute | None,
        claimants: Sequence[Claimant],
    ) -> Plan | None:
        policy = self._policy if pattern is None else pattern.policy
        if guess is not None and guess.policy is not None:
            policy, pattern = _cautious(guess.policy, policy or self._policy), guess
        if policy is None:
            return None
        for claimant in claimants:
            policy = overridden(policy, policy_of(claimant))
        # Nothing after the claim runs on a replay, so it waits for the last dependency that authenticates.
        with_caller = list(filter(has_caller, claimants))
        chosen = with_caller[-1] if with_caller else next(iter(claimants), None)
        template = route.template if route and not (route.is_mount and pattern) else pattern and pattern.path
        name = f"{method} {template}" if template else ""
        reached = route or self.app_routes
        return Plan(policy, name, chosen, guess is not None, body_limits=reached.body_limits if reached else ())

    def _paths(
        self, scope: Scope, guess: Pattern | None, route: AppRoute | None, claimants: Sequence[Claimant]
    ) -> tuple[str, ...]:
        """The value of `Plan.paths`. Every spelling of a path must arrive at the same ones, so that they meet."""
        framework, method, sent = self.framework, scope["method"], scope["path"]
        path = framework.path(scope)
        if guess is not None:
            ends = [guess.spelling_of(path, framework.ignores_case) or path]
        else:
            bare = plain(path.removesuffix("\n"))  # Older Starlette releases overlook a line break at the end.
            ends = [end for end in (bare, f"{bare}/") if end == path or framework.reach_one_handler(scope, path, end)]
        # A server's root path may be left out of a path. A mount's may not: without it, the path is another app's.
        root = framework.root(scope)
        starts = (root,) if "app_root_path" in scope or not root else (root, "")
        spellings = [start + end for start in starts for end in ends or [path]]

        def has_own_id(spelling: str) -> bool:
            """Version 0.1.0 recorded a delivery under the path as it was sent, if a pattern matched that exactly."""
            pattern = self._patterns.exact(method, below(scope.get("root_path", ""), spelling))
            plan = self._plan(method, pattern, None, route, claimants)
            return plan is not None and plan.policy.key is not None

        shared = list(filter(has_own_id, spellings)) or spellings[:1]
        if sent in shared:
            return sent, *(each for each in shared if each != sent)
        return (*shared, sent) if has_own_id(sent) else tuple(shared)


def _cautious(likely: Policy, other: Policy) -> Policy:
    """The likely policy of a request, without anything that would let it run again if the other were the right one."""
    outcomes = {
        status: outcome
        for status, outcome in (*other.outcomes.items(), *likely.outcomes.items())
        if outcome not in ("rejected", "failed") or likely.outcomes.get(status) == other.outcomes.get(status)
    }
    case_ttls = [policy.case_ttl for policy in (likely, other) if policy.case_ttl is not None]
    limits = Policy(
        required=likely.required or other.required,
        ttl=max(likely.ttl, other.ttl, key=milliseconds),
        case_ttl=max(case_ttls, key=milliseconds) if len(case_ttls) == 2 else None,
        on_unknown=likely.on_unknown if likely.on_unknown == other.on_unknown else "hold",
        outcomes=outcomes,
    )
    return overridden(likely, limits)
