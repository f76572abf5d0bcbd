"""The routes of the Starlette or FastAPI app inside us, matched before the app is called.

They give a request its route template, and say whether a dependency will claim it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Host, Match, Mount, Router, WebSocketRoute
from starlette.types import Scope

from idempotency._core.policy import Policy
from idempotency._http.routing.body_limits import limits_in, limits_of_route
from idempotency._http.routing.frameworks import UNKNOWN, Framework, recognise
from idempotency._http.routing.paths import PathIndex, below, plain


class Claimant:
    """The part of `idempotency.fastapi.Idempotent` that the middleware knows."""

    def __init__(self, policy: Policy, with_caller: bool) -> None:
        self._policy = policy
        self._has_caller = with_caller


def policy_of(claimant: Claimant) -> Policy:
    return claimant._policy


def has_caller(claimant: Claimant) -> bool:
    return claimant._has_caller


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


def framework_of(app: Any, prefix: str = "", body_limits: tuple[int, ...] | None = None) -> Framework:
    """How this app, or the one that it wraps, reads a path.

    For a mounted app, `prefix` is the mount's template, and `body_limits` are those on the way to the app's router.
    """
    found = list(layers(app))
    if router := router_of(app):
        body_limits = limits_in(app) if body_limits is None else body_limits
        return AppRoutes(router, prefix, getattr(found[-1], "root_path", ""), body_limits)
    return recognise(found) or Framework()


class AppRoute:
    def __init__(self, route: Any, prefix: str, body_limits: tuple[int, ...]) -> None:
        self.body_limits = body_limits + limits_of_route(route)
        self.declared = original = getattr(route, "original_route", route)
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
        self.endpoint = getattr(route, "endpoint", route)
        self.mounted: Framework | None = None
        if self.is_mount:
            *_, self.app = layers(mounted := getattr(route, "_base_app", None) or route.app)
            self.mounted = framework_of(mounted, self.template, self.body_limits)
        self._gate = _included_alone(original, route) if isinstance(original, Host) else None
        self.inner = self.mounted if isinstance(self.mounted, AppRoutes) else None
        self.goes_by_path = self._plain and (self.inner is None or self.inner.goes_by_path)

    @property
    def claimants(self) -> Sequence[Claimant]:
        """In the order in which FastAPI calls them."""
        overrides = getattr(self._provider, "dependency_overrides", None)
        return tuple(_claimants(self._dependant, overrides)) if overrides else self._claimants

    def enter(self, scope: Scope, path: str) -> Scope | None:
        """The scope with which this route would be called, or None if it does not match."""
        if self._plain and not self.is_mount:
            return scope if (not self.methods or scope["method"] in self.methods) and self._regex.match(path) else None  # type: ignore[union-attr]
        if self._gate is not None and self._gate.matches(dict(scope))[0] != Match.FULL:
            return None
        match, child = self._route.matches(dict(scope))
        return {**scope, **child} if match == Match.FULL else None


class AppRoutes(Framework):
    """`own_root` is the `root_path` of a FastAPI app, which takes the place of the server's."""

    def __init__(self, router: Router, prefix: str = "", own_root: str = "", body_limits: tuple[int, ...] = ()) -> None:
        self.router = router
        self.body_limits = body_limits
        self._own_root = own_root
        self._count = len(router.routes)
        # Since 0.137, FastAPI keeps included routers nested, and has a function that lists their routes.
        flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
        self.direct = [AppRoute(route, prefix, body_limits) for route in flatten(router.routes) if _serves_http(route)]
        self._index: PathIndex[AppRoute] = PathIndex()
        for route in self.direct:
            self._index.add(route.path + "/{rest:path}" if route.is_mount or not route.path else route.path, route)
        self._found: dict[tuple[str, str, str | None], AppRoute] = {}
        self._has_mounts = any(route.is_mount for route in self.direct)
        # False if a route also looks at something else, such as the Host header.
        self.goes_by_path: bool = all(route.goes_by_path for route in self.direct)

    @property
    def outdated(self) -> bool:
        return len(self.router.routes) != self._count

    def root(self, scope: Scope) -> str:
        return self._own_root or scope.get("root_path") or ""

    def path(self, scope: Scope) -> str:
        """Below a mount, the path is read as the mounted app reads it."""
        path = below(self.root(scope), scope["path"])
        if self._has_mounts:
            route, child = self._match(scope)
            mount_root: str = child.get("root_path", "")
            if route is not None and route.mounted is not None and scope["path"].startswith(mount_root):
                return mount_root[len(self.root(scope)) :] + route.mounted.path(child)
        return path

    def handler(self, scope: Scope) -> object:
        route, child = self._match(scope)
        if route is None:
            return None
        if route.mounted is not None:
            inner = route.mounted.handler(child)
            return inner if inner is None or inner is UNKNOWN else (child.get("root_path"), inner)
        # One function is often declared twice, with and without a last slash. In a `path` parameter, slashes are data.
        path = below(self.root(scope), scope["path"])
        return route.endpoint, path if ":path}" in route.path else plain(route.path)

    def find(self, scope: Scope) -> AppRoute | None:
        """The route that the request reaches, or else the mount under which we can't find one."""
        request = scope["method"], scope["path"], scope.get("root_path")
        if (found := self._found.get(request)) is None:
            route, child = self._match(scope)
            found = (route and route.inner and route.inner.find(child)) or route
            # A path with parameters seldom comes again, and clients could fill the memory with such paths.
            if found is not None and self.goes_by_path and "{" not in found.template and found.methods:
                if len(self._found) >= 10_000:  # A root path may come from a header.
                    self._found.clear()
                self._found[request] = found
        return found

    def mounts(self) -> Iterator[AppRoute]:
        """The mounts whose routes we can see, at any depth."""
        for route in self.direct:
            if route.inner is not None:
                yield route
                yield from route.inner.mounts()

    def _match(self, scope: Scope) -> tuple[AppRoute | None, Scope]:
        if self._own_root:
            scope = {**scope, "root_path": self._own_root}
        path = below(scope.get("root_path", ""), scope["path"])
        for route in self._index.candidates(path):
            if (child := route.enter(scope, path)) is not None:
                return route, child
        return None, scope

    def __iter__(self) -> Iterator[AppRoute]:
        for route in self.direct:
            yield from route.inner or (route,)


def _included_alone(declared: Host, served: Any) -> BaseRoute | None:
    """For a host that was included under a prefix, a router with nothing else in it.

    FastAPI's releases differ in whether such a host also takes the paths outside its prefix. This router can be asked.
    """
    if served.app is declared.app:
        return None
    router = sys.modules["fastapi.routing"].APIRouter
    outer: Any = router()
    outer.include_router(router(routes=[declared]), prefix=served.app.routes[0].path)
    included: BaseRoute = outer.routes[0]
    return included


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
