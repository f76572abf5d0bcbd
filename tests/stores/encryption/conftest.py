import asyncio
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from idempotency import Cases, IdempotencyMiddleware, Policy, open_store, operation
from tests.support.asgi import client_for


@pytest.fixture(params=["sqlite", "redis", "postgres_store"])
async def deploy(request, tmp_path):
    """Deploys one service with the given encryption keys. All deployments share the records and `deploy.runs`."""
    url = (
        f"sqlite:///{tmp_path}/store.db"
        if request.param == "sqlite"
        else request.getfixturevalue(f"{request.param}_url")
    )
    stores = []

    def deploy(*keys, **options):
        stores.append(store := open_store(url, encryption_keys=keys, timeout=10))
        app = FastAPI()
        options |= {"caller": lambda request: request.headers["tenant"], "policy": Policy(keep_request=True)}
        app.add_middleware(IdempotencyMiddleware, store=store, **options)

        @app.post("/payments")
        async def pay(request: Request, status: int):
            await operation(request).note(card="private note")
            deploy.runs.append(operation(request).id)
            await deploy.gate.wait()
            return JSONResponse("private response", status, {"Location": "/private-header"})

        async def post(key="key-1", tenant="tenant-1", status=201):
            headers = {"Idempotency-Key": key, "Tenant": tenant}
            return await client_for(app).post(f"/payments?status={status}", json="private request", headers=headers)

        async def stored(run=-1):
            return await store._backend.get(deploy.runs[run])

        return SimpleNamespace(store=store, cases=Cases(store), post=post, stored=stored)

    deploy.runs, deploy.gate = [], asyncio.Event()
    deploy.gate.set()
    yield deploy
    for store in stores:
        await store.aclose()
