"""The FastAPI app that wrk loads. CONTENDER and STORE say what protects it."""

import logging
import os

from fastapi import Depends, FastAPI, Response
from pydantic import BaseModel

from benchmarks.contenders import SIZES, layer, payload
from idempotency.fastapi import Idempotent

logging.disable(logging.WARNING)
contender = os.environ["CONTENDER"]
app = FastAPI()
if found := layer(contender, os.environ["STORE"]):
    app.add_middleware(found[0], **found[1])
receipts = {size: payload(size) for size in SIZES.values()}
runs = 0


class Payment(BaseModel):
    amount: int
    currency: str


@app.post("/payments/{size}", dependencies=[Depends(Idempotent())] if contender == "ours, dependency" else [])
async def pay(size: int, payment: Payment):
    global runs
    runs += 1
    return Response(receipts[size], 201, media_type="application/json")


@app.get("/runs")
async def count_runs():
    return runs
