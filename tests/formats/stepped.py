"""The app and the requests behind the fixture of record format 3. Run as a module, it writes that fixture.

The fixture holds each record's bytes, which are the same in every store. It is never written again once it is released.
"""

import asyncio
import base64
import json
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from fastapi import FastAPI

from idempotency import Cases, Done, IdempotencyMiddleware, Policy, open_store, operation
from idempotency.stores._store import backend_in
from tests.formats.scene import CENTURY, SECRET
from tests.support.asgi import client_for, eventually

FIXTURE = Path(__file__).with_name("format3.json")
# Each key, and the `on_unknown` of its charge.
CHARGES = {"held": "hold", "confirmed": "hold", "rerun": "rerun", "checked": lambda op: Done(result="found")}
KEYS = [*CHARGES, "webhook", "crashed"]


@dataclass
class Order:
    total: Decimal


def make_app(store, *, broken):
    app = FastAPI()
    app.calls = []
    app.add_middleware(
        IdempotencyMiddleware,
        store=store,
        caller=lambda request: "acmé",
        policy=Policy(on_unknown="resume", ttl=CENTURY, keep_request=True),
        routes={"/webhook": Policy(key=lambda request: "webhook")},
    )

    def place_order() -> Order:
        app.calls.append("order")
        return Order(Decimal("19.90"))

    async def charge(key):
        app.calls.append(f"charge {key}")
        if broken and key == "crashed":
            await asyncio.Event().wait()
        if broken:
            raise TimeoutError
        return "charged"

    @app.post("/webhook")
    async def webhook():
        return await charge("webhook")

    @app.post("/{key}")
    async def checkout(key: str):
        op = operation()
        order = await op.step("order", place_order)
        on_unknown = CHARGES.get(key, "rerun")
        return [str(order.total), await op.step("charge", charge, key, on_unknown=on_unknown, rerun_within=CENTURY)]

    return app


async def send(app, key):
    async with client_for(app, headers={"Idempotency-Key": key}) as client:
        return await client.post(f"/{key}", json={"amount": 1})


def store_at(url, kind):
    return open_store(url, timeout=10, prefix=kind, encryption_keys=[SECRET] if kind == "encrypted" else [])


async def _play(kind):
    store = store_at("memory://", kind)
    app, backend = make_app(store, broken=True), backend_in(store)
    for key in KEYS[:-1]:
        await send(app, key)
    await Cases(store).confirm(
        "confirmed", caller="acmé", step="charge", result="by hand", evidence="in the ledger", by="on-call"
    )
    crash = asyncio.create_task(send(app, "crashed"))
    await eventually(lambda: "charge crashed" in app.calls)
    names = await anext(backend.scan())
    records = {name: base64.b64encode((await backend.get(name)).data).decode() for name in sorted(names)}
    crash.cancel()
    return records


if __name__ == "__main__":
    with FIXTURE.open("x") as file:
        print(json.dumps({kind: asyncio.run(_play(kind)) for kind in ("plain", "encrypted")}, indent=1), file=file)
