"""Sends requests to an app under Sentry, and prints what Sentry would have been sent."""

import asyncio
import json

import sentry_sdk
from fastapi import Depends, FastAPI, HTTPException, Response
from sentry_sdk.integrations.fastapi import FastApiIntegration
from sentry_sdk.integrations.starlette import StarletteIntegration
from sentry_sdk.transport import Transport

from idempotency import IdempotencyMiddleware, Policy
from idempotency.fastapi import Idempotent
from tests.support.asgi import client_for

seen = {"statuses": [], "seen_inside": [], "errors": []}


class InMemory(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            seen["errors"].append(event["exception"]["values"][-1]["type"] if "exception" in event else event["level"])


def watching(app):
    async def watch(scope, receive, send):
        async def note(message):
            if "status" in message:
                seen["seen_inside"].append(message["status"])
            await send(message)

        await app(scope, receive, note)

    return watch


async def main():
    failures = {"failed_request_status_codes": set(range(400, 600))}
    sentry_sdk.init(
        dsn="http://public@127.0.0.1/1",
        transport=InMemory,
        integrations=[StarletteIntegration(**failures), FastApiIntegration(**failures)],
        auto_enabling_integrations=False,
    )
    app = FastAPI(dependencies=[Depends(Idempotent(Policy(required=True)))])
    app.add_middleware(watching)
    app.add_middleware(IdempotencyMiddleware, store="memory://")

    @app.post("/{action}")
    async def act(action: str):
        if action == "raise":
            raise HTTPException(502, headers={"Idempotency-Set-Outcome": "declined"})
        return 1 / 0 if action == "crash" else Response(None, 500)

    requests = [("crash", "a"), ("crash", "a"), ("other", "a"), *[("fail", "b")] * 2, *[("raise", "c")] * 2, ("x", "")]
    async with client_for(app) as client:
        for action, key in requests:
            seen["statuses"].append((await client.post(f"/{action}", headers={"Idempotency-Key": key})).status_code)
    print(json.dumps(seen))


asyncio.run(main())
