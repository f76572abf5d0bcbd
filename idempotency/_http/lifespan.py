"""Hearing of the server's shutdown, also around an app that takes no lifespan events."""

from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from idempotency._engine.reporter import logger


async def run_lifespan(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, *, on_shutdown: Callable[[], Awaitable[None]]
) -> None:
    """Run the app's lifespan, and await `on_shutdown` after the app's own shutdown and before the server's."""
    app_listens = False

    async def app_receive() -> Message:
        nonlocal app_listens
        app_listens = True
        return await receive()

    async def app_send(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            await on_shutdown()
        await send(message)

    try:
        await app(scope, app_receive, app_send)
    except Exception:
        if app_listens:
            raise
        # In ASGI, this is how an app such as Django says that it takes no lifespan events.
        logger.debug("The app refused the lifespan scope, so the middleware answers in its place.", exc_info=True)
    if not app_listens:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await app_send({"type": "lifespan.shutdown.complete"})
