"""The app that test_crashes.py runs in real processes. Each effect is a line in the ledger file."""

import asyncio
import os
import signal
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from idempotency import IdempotencyMiddleware, Policy, open_store, operation

ledger = Path(os.environ["LEDGER"])


async def pay(request):
    op = operation(request)
    await op.note(**{f"attempt_{op.attempt}": op.derive("charge")})
    with ledger.open("a") as file:
        file.write(op.key + "\n")
    if request.url.path == "/poison":
        os.kill(os.getpid(), signal.SIGKILL)
    while not ledger.with_name("go").exists():
        await asyncio.sleep(0.02)
    return JSONResponse({"paid": True}, 201)


app = IdempotencyMiddleware(
    Starlette(routes=[Route(path, pay, methods=["POST"]) for path in ("/pay", "/poison")]),
    store=open_store(os.environ["STORE"], timeout=20),
    policy=Policy(lease=0.4),
    routes={"/poison": Policy(on_unknown="rerun", max_attempts=2)},
)
