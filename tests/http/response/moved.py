"""An API whose old address redirects to the new one."""

import os
import uuid

from starlette.responses import PlainTextResponse, RedirectResponse

from idempotency import IdempotencyMiddleware, open_store


async def api(scope, receive, send):
    if scope["type"] == "http":
        response = PlainTextResponse(uuid.uuid4().hex) if scope["path"] == "/pay" else RedirectResponse("/pay")
        await response(scope, receive, send)


def protected():
    return IdempotencyMiddleware(api, store=open_store(os.environ["STORE"], timeout=20))
