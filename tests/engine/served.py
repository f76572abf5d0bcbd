"""The app that test_shutdown.py runs in uvicorn. Its handler ends once the file GO exists."""

import asyncio
import os
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from idempotency import IdempotencyMiddleware, operation
from idempotency._http import middleware

middleware.SHUTDOWN_GRACE = float(os.environ.get("GRACE", middleware.SHUTDOWN_GRACE))


async def pay(request):
    while not Path(os.environ["GO"]).exists():
        await asyncio.sleep(0.01)
    return PlainTextResponse(operation(request).id, 201)


app = IdempotencyMiddleware(Starlette(routes=[Route("/pay", pay, methods=["POST"])]), store=os.environ["STORE"])


async def refuses_lifespan(scope, receive, send):
    """Like Django's handler."""
    if scope["type"] != "http":
        raise ValueError("This app serves only HTTP.")
    await app.app(scope, receive, send)


without_lifespan = IdempotencyMiddleware(refuses_lifespan, store=os.environ["STORE"])
