"""The app that test_metrics.py runs in several processes."""

import os

from fastapi import FastAPI

from idempotency import IdempotencyMiddleware, open_store
from idempotency.prometheus import Metrics

store = open_store(os.environ["STORE"], timeout=20)
metrics = Metrics(store)
app = FastAPI()
app.add_middleware(IdempotencyMiddleware, store=store, on_event=metrics)
app.add_route("/metrics", metrics.endpoint)


@app.post("/pay")
async def pay():
    return {}
