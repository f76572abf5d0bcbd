from tests.support.asgi import client_for
from tests.support.docs import run_examples


async def test_readme_example_replays(redis_url):
    async with client_for(run_examples("README.md", store=redis_url).app) as client:
        first, retry = [await client.post("/payments") for _ in range(2)]
    assert retry.headers["idempotent-replayed"] == "true" and retry.json() == first.json()


async def test_configuration_example(redis_url):
    app = run_examples("docs/configuration.md", store=redis_url).app
    async with client_for(app, headers={"X-Tenant": "acme"}) as client:
        assert (await client.post("/payments")).json()["code"] == "key_missing"
