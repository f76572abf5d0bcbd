from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from idempotency import Cases, IdempotencyMiddleware, open_store
from tests.support.asgi import client_for
from tests.support.docs import run_examples


class Provider:
    """It answers a repeated key with its first answer, and refuses to charge a cancelled intent."""

    def __init__(self):
        self.statuses, self.is_down = {}, True

    async def prepare(self, idempotency_key):
        self.statuses.setdefault(idempotency_key, "prepared")
        return SimpleNamespace(id=idempotency_key, status="prepared")

    async def get(self, id):
        return SimpleNamespace(id=id, status=self.statuses[id])

    async def charge(self, id):
        if self.is_down or self.statuses[id] == "cancelled":
            self.statuses[id] = "cancelled"
            raise TimeoutError
        self.statuses[id] = "succeeded"


@pytest.mark.parametrize("purge", [False, True])
async def test_the_reconcile_example_survives_a_release(purge):
    store, provider = open_store("memory://"), Provider()
    page = run_examples("docs/cases.md", "Reconcile functions", provider=provider)
    api = Starlette(routes=[Route("/pay", page.pay, methods=["POST"])])
    async with client_for(IdempotencyMiddleware(api, store=store, policy=page.policy)) as client:
        for _ in range(2):
            await client.post("/pay")
        await Cases(store).release("k", reason="both intents are cancelled")
        if purge:
            await Cases(store).purge()
        provider.is_down = False
        assert (await client.post("/pay")).status_code == 201
    assert list(provider.statuses.values()) == ["cancelled", "cancelled", "succeeded"]
