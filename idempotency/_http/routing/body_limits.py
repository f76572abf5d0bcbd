"""The values of Starlette's `max_body_size` that a request meets on its way to a route."""

from collections.abc import Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Router

# By name, because older Starlette releases have no such class.
_LIMITER = "RequestBodyLimitMiddleware"


def limits_in(app: Any) -> tuple[int, ...]:
    """The limits that an app sets, down to its router. The outermost is first."""
    return tuple(limit for limit in _limits(app) if isinstance(limit, int))


def limits_of_route(route: Any) -> tuple[int, ...]:
    """The limits that a route sets, or a mount down to the router of its app."""
    # FastAPI's context of a route has the limit of the router that included it.
    included = getattr(route, "max_body_size", None)
    own = limits_in(getattr(getattr(route, "starlette_route", None) or route, "app", None))
    return (included, *own) if isinstance(included, int) else own


def _limits(app: Any) -> Iterator[object]:
    for _ in range(100):
        if app is None:
            return
        if isinstance(app, Starlette):
            yield getattr(app, "max_body_size", None)
            for cls, arguments, options in app.user_middleware:
                if _is_limiter(cls):
                    yield arguments[0] if arguments else options.get("max_body_size")
            app = app.router
        elif isinstance(app, Router):
            app = app.middleware_stack
        else:
            if _is_limiter(type(app)):
                yield app.max_body_size
            app = getattr(app, "app", None)


def _is_limiter(cls: object) -> bool:
    return any(base.__name__ == _LIMITER for base in getattr(cls, "__mro__", ()))
