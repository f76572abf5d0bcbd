"""The app that test_waiting.py runs in real processes. It tells what happens through files in DIRECTORY."""

import asyncio
import os
from pathlib import Path

from fastapi import Depends, FastAPI, Request

from idempotency import IdempotencyMiddleware, Policy, open_store
from idempotency.fastapi import Idempotent

directory = Path(os.environ["DIRECTORY"])


def note(key, line):
    with (directory / key).open("a") as file:
        file.write(line + "\n")


app = FastAPI()
app.add_middleware(
    IdempotencyMiddleware,
    store=open_store(os.environ["STORE"], timeout=20),
    policy=Policy(wait=170, lease=170),
    on_event=lambda event: event.code and note(event.key, event.code),
)


@app.post("/middleware")
@app.post("/dependency", dependencies=[Depends(Idempotent(caller=lambda: "acme"))])
async def pay(request: Request):
    key = request.headers["idempotency-key"]
    note(key, "ran")
    while not (directory / f"{key}.go").exists():
        await asyncio.sleep(0.02)
    return os.getpid()
