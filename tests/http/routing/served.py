"""A webhook under a root path, for a server on this package or on the released one."""

import os

from fastapi import FastAPI, Request

from idempotency import IdempotencyMiddleware, Policy, open_store, operation

app = FastAPI(root_path="/api")
app.add_middleware(
    IdempotencyMiddleware,
    store=open_store(os.environ["STORE"], timeout=20),
    routes={"POST /hook": Policy(key=lambda request: request.headers.get("delivery"))},
)


@app.post("/hook")
async def hook(request: Request):
    with open(os.environ["RUNS"], "a") as runs:
        runs.write(operation(request).key + "\n")
