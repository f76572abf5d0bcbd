import httpx

from idempotency import IdempotencyMiddleware
from tests.http.response.moved import api
from tests.http.tools import code, replayed
from tests.support.asgi import client_for
from tests.support.released import serve_released  # noqa: F401


async def test_first_release_replays_a_record_with_redirects_and_runs_no_hop_again(
    serve_released,  # noqa: F811
    redis_store,
    redis_url,
):
    async with client_for(IdempotencyMiddleware(api, store=redis_store), follow_redirects=True) as client:
        first = await client.post("/v1/pay")
    with (
        serve_released("tests.http.response.moved:protected", "--factory", env={"STORE": redis_url}) as old,
        httpx.Client(base_url=old.url, headers={"Idempotency-Key": "k"}, timeout=60, trust_env=False) as client,
    ):
        last_hop, first_hop = client.post("/pay"), client.post("/v1/pay")

    assert replayed(last_hop)
    assert last_hop.text == first.text
    assert code(first_hop) == "payload_mismatch"
