"""The routes of the Starlette or FastAPI app inside us, matched before the app is called.

They give a request its route template, and say whether a dependency will claim it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Host, Match, Mount, Router, WebSocketRoute
from starlette.types import Scope

from idempotency._core.policy import Policy
from idempotency._http.routing.paths import PathIndex, route_path


class Claimant:
    """The part of `idempotency.fastapi.Idempotent` that the middleware knows."""

    _policy: Policy | None
    _has_caller: bool


def layers(app: Any) -> Iterator[Any]:
    """An app and those that it wraps, down to the first that has routes."""
    for _ in range(100):
        if app is None:
            return
        yield app
        if isinstance(app, Starlette | Router):
            return
        app = getattr(app, "app", None)


def router_of(app: Any) -> Router | None:
    *_, innermost = None, *layers(app)
    if isinstance(innermost, Starlette):
        return innermost.router
    return innermost if isinstance(innermost, Router) else None


class AppRoute:
    def __init__(self, route: Any, prefix: str) -> None:
        original = getattr(route, "original_route", route)
        # An included mount is served by a prefixed copy, which older FastAPI releases don't look through to.
        self._route = route = getattr(route, "starlette_route", None) or route
        self.path: str = getattr(route, "path", None) or ""
        self.template = prefix + self.path
        self.methods: set[str] | None = getattr(route, "methods", None)
        self._regex = getattr(route, "path_regex", None)
        self.is_mount = isinstance(original, Mount | Host)
        # A class with a `matches` of its own may look at more than the path and the method.
        self._plain = self._regex is not None and type(original).matches.__module__.startswith(("starlette", "fastapi"))
        self._dependant = getattr(route, "dependant", None)
        self._provider = getattr(route, "dependency_overrides_provider", None)
        self._claimants = tuple(_claimants(self._dependant, {}))
        self.declares_claimants = bool(self._claimants)
        self.inner: AppRoutes | None = None
        if self.is_mount:
            *_, self.app = layers(getattr(route, "_base_app", None) or route.app)
            router = router_of(self.app)
            self.inner = AppRoutes(router, self.template) if router else None

    @property
    def claimants(self) -> Sequence[Claimant]:
        """In the order in which FastAPI calls them."""
        overrides = getattr(self._provider, "dependency_overrides", None)
        return tuple(_claimants(self._dependant, overrides)) if overrides else self._claimants

    def find(self, scope: Scope, path: str) -> AppRoute | None:
        if self._plain and not self.is_mount:
            return self if (not self.methods or scope["method"] in self.methods) and self._regex.match(path) else None  # type: ignore[union-attr]
        match, child = self._route.matches(dict(scope))
        if match != Match.FULL:
            return None
        return (self.inner and self.inner.find({**scope, **child})) or self


class AppRoutes:
    def __init__(self, router: Router, prefix: str = "") -> None:
        self._router = router
        self._count = len(router.routes)
        # FastAPI keeps included routers nested, and has a function that lists their routes.
        flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
        self.direct = [AppRoute(route, prefix) for route in flatten(router.routes) if _serves_http(route)]
        self._index: PathIndex[AppRoute] = PathIndex()
        for route in self.direct:
            self._index.add(route.path + "/{rest:path}" if route.is_mount or not route.path else route.path, route)

    @property
    def outdated(self) -> bool:
        return len(self._router.routes) != self._count

    def find(self, scope: Scope) -> AppRoute | None:
        path = route_path(scope)
        for route in self._index.candidates(path):
            if found := route.find(scope, path):
                return found
        return None

    def __iter__(self) -> Iterator[AppRoute]:
        for route in self.direct:
            yield from route.inner or (route,)


def _serves_http(route: Any) -> bool:
    return not isinstance(getattr(route, "original_route", route), WebSocketRoute)


def _claimants(dependant: Any, overrides: dict[Any, Any]) -> Iterator[Claimant]:
    for dependency in getattr(dependant, "dependencies", ()):
        if overrides and dependency.call in overrides:
            get_dependant = sys.modules["fastapi.dependencies.utils"].get_dependant
            dependency = get_dependant(path=dependency.path, call=overrides[dependency.call])
        yield from _claimants(dependency, overrides)
        if isinstance(dependency.call, Claimant):
            yield dependency.call
