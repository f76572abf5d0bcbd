from idempotency import Done
from tests.engine.steps.target import Target
from tests.support.asgi import client_for, eventually
from tests.support.docs import run_examples
from tests.support.lifespan import running


async def test_readme_example_replays(redis_url):
    async with client_for(run_examples("README.md", store=redis_url).app) as client:
        first, retry = [await client.post("/payments") for _ in range(2)]
    assert retry.headers["idempotent-replayed"] == "true" and retry.json() == first.json()


async def test_readme_checkout_is_finished_without_a_retry(redis_url):
    order, charge, mail = Target(), Target(TimeoutError()), Target()
    effects = {
        "create_order": lambda cart: order(),
        "charge_card": lambda cart, key: charge(),
        "send_receipt": lambda order: mail(),
        "was_mail_sent": lambda op: Done(),
    }
    shop = run_examples("README.md", store=redis_url, **effects).shop
    async with running(shop), client_for(shop) as client:
        assert (await client.post("/checkout", json={})).status_code == 500
        await eventually(lambda: mail.calls)
    assert order.calls == 1
    assert charge.calls == 2  # The first call timed out, and the step allows a rerun.
    assert mail.calls == 1


async def test_configuration_example(redis_url):
    app = run_examples("docs/configuration.md", store=redis_url).app
    async with client_for(app, headers={"X-Tenant": "acme"}) as client:
        assert (await client.post("/payments")).json()["code"] == "key_missing"
