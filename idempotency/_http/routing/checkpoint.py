"""A second look at a request, just before a Starlette or FastAPI router chooses its handler.

The middleware plans for a request before it calls the app. Another middleware further in can then rewrite the path,
and lead the request to a handler that the plan was not made for. A checkpoint stands behind all such middleware.
"""

from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from idempotency._http.routing.app_routes import AppRoutes

# Where a request's scope holds its `SecondLook`, if the middleware wants one.
SECOND_LOOK = "idempotency.second_look"
# It gets the router, and the request as that router will get it, and has to call the router or raise.
SecondLook = Callable[[ASGIApp, Scope, Receive, Send], Awaitable[None]]


class _Checkpoint:
    """It has no state, so one is enough for a router, however many instances of the middleware wrap that."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        look: SecondLook | None = scope.get(SECOND_LOOK)
        return self.app(scope, receive, send) if look is None else look(self.app, scope, receive, send)


def install_checkpoints(routes: AppRoutes) -> None:
    for router in (routes.router, *(mount.inner.router for mount in routes.mounts() if mount.inner)):
        if not isinstance(router.middleware_stack, _Checkpoint):
            router.middleware_stack = _Checkpoint(router.middleware_stack)  # type: ignore[assignment]
