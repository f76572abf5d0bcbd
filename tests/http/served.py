"""The app that test_workers.py runs in real processes. Each effect is a line in the ledger file."""

import asyncio
import os
from pathlib import Path

from fastapi import Depends, FastAPI, Request

from idempotency import IdempotencyMiddleware, Policy, open_store
from idempotency.fastapi import Idempotent

ledger = Path(os.environ["LEDGER"])
one_poller = asyncio.Lock()
app = FastAPI(dependencies=[Depends(Idempotent())] if os.environ["ENTRY"] == "dependency" else [])
app.add_middleware(
    IdempotencyMiddleware,
    store=open_store(os.environ["STORE"], timeout=20),
    policy=Policy(lease=float(os.environ["LEASE"])),
)


@app.post("/pay", status_code=201)
async def pay(request: Request, held: bool = False):
    size = sum([len(chunk) async for chunk in request.stream()])
    with ledger.open("a") as file:
        file.write(request.headers["idempotency-key"] + "\n")
    if held:
        async with one_poller:
            while not ledger.with_name("go").exists():
                await asyncio.sleep(0.02)
    return {"size": size, "worker": os.getpid()}
