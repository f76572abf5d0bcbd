"""A worker of the first release beside one of today's, on one Redis."""

import gzip
import uuid

import httpx
import pytest

from idempotency import Cases, open_store
from tests.http.request.served import create
from tests.http.tools import code, open_cases, replayed
from tests.support.asgi import client_for
from tests.support.released import serve_released  # noqa: F401

JSON = {"Content-Type": "application/json"}
FOLDED = {"Idempotency-Key": "K, K"}
ALICE, BOB = ({"X-Api-Key": "web", "Cookie": f"session={name}"} for name in ("alice", "bob"))


@pytest.fixture(scope="module")
def released(serve_released, shared_redis, tmp_path_factory):  # noqa: F811
    ledger = tmp_path_factory.mktemp("upgrade") / "ledger"
    env = {"STORE": shared_redis.url, "LEDGER": str(ledger)}
    with serve_released("tests.http.request.served:from_environment", "--factory", env=env) as server:
        yield server.url, ledger


class Workers:
    def __init__(self, old, new, ledger, store):
        self._clients, self._ledger, self.store = {"old": old, "new": new}, ledger, store
        self._test = uuid.uuid4().hex

    async def post(self, worker, headers=(), content=b""):
        headers = {"Idempotency-Key": "K", "Test": self._test, **dict(headers)}
        return await self._clients[worker].post("/pay", headers=headers, content=content)

    @property
    def runs(self):
        return self._ledger.read_text().count(self._test)


@pytest.fixture
async def workers(released, redis_url):
    url, ledger = released
    store = open_store(redis_url, timeout=20)
    async with (
        httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30) as old,
        client_for(create(store, ledger)) as new,
    ):
        yield Workers(old, new, ledger, store)
    await store.aclose()


REQUESTS = {
    "plain": ({"Authorization": "Bearer t", **JSON}, b'{"amount": 19.99}'),
    "session and API key": (ALICE, b""),
    "analytics cookie": ({"Cookie": "_ga=1"}, b""),
    "empty cookie": ({"Cookie": ""}, b""),
    "browser": ({"Sec-Fetch-User": "?1", "Cookie": "sid=1; _ga=1"}, b""),
    "organisation and captcha": ({"X-Organization-Id": "1", "X-Recaptcha-Token": "r"}, b""),
    "numbers": (JSON, b"[10.0, 1E-07, -0.0, 1%b]" % (b"0" * 30)),
    "large JSON": (JSON, b'{"z": [%b1], "a": [%b2]}' % (b'{"b": 1.50, "a": "\\u00e9"}, ' * 5000, b"1e3," * 20_000)),
    "byte order mark": (JSON, b"\xef\xbb\xbf[1]"),
    "gzip": ({**JSON, "Content-Encoding": "gzip"}, gzip.compress(b"[1]")),
    "folded key": (FOLDED, b""),
}


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
@pytest.mark.parametrize("name", REQUESTS)
async def test_identical_retry_replays_across_versions(workers, name, first, second):
    original = await workers.post(first, *REQUESTS[name])
    retries = [await workers.post(worker, *REQUESTS[name]) for worker in (second, first)]

    assert ("released" in original.json()["package"]) == (first == "old")
    assert all(map(replayed, retries))
    assert [retry.content for retry in retries] == [original.content] * 2
    assert workers.runs == 1


async def test_released_record_is_kept_from_other_credentials(workers):
    await workers.post("old", {"Cookie": "session=alice"})
    assert code(await workers.post("new", {"Cookie": "session=bob"})) == "credential_mismatch"
    assert code(await workers.post("new")) == "credential_mismatch"


async def test_released_record_matches_a_retry_with_more_noise(workers):
    await workers.post("old", {"Cookie": "session=alice", **JSON}, b"[10]")
    assert replayed(await workers.post("new", {"Cookie": "session=alice; _ga=1", **JSON}, b"[10.0]"))


async def test_attempt_on_a_released_record_binds_it_to_its_session(workers):
    await workers.post("old", {**ALICE, "Answer": "500"})
    await Cases(workers.store).release("K", reason="nothing happened")
    await workers.post("new", ALICE)

    assert code(await workers.post("new", BOB)) == "credential_mismatch"
    assert replayed(await workers.post("new", ALICE))


async def test_record_that_a_released_worker_rewrote_still_replays(workers):
    await workers.post("new", {**ALICE, **JSON, "Answer": "500"}, b"1.0")
    assert code(await workers.post("old", {**ALICE, **JSON}, b"1.0")) == "outcome_unknown"
    await Cases(workers.store).confirm("K", evidence="it was paid")

    assert (await workers.post("new", {**ALICE, **JSON}, b"1.0")).headers["idempotency-outcome"] == "done"
    assert workers.runs == 1


@pytest.mark.parametrize("worker", ["old", "new"])
async def test_folded_key_and_plain_key_run_once(workers, worker):
    await workers.post("new", FOLDED)
    assert replayed(await workers.post(worker))
    assert workers.runs == 1


async def test_folded_retry_protects_later_ones_at_a_released_worker(workers):
    await workers.post("old")
    assert replayed(await workers.post("new", FOLDED))
    assert replayed(await workers.post("old", FOLDED))
    assert workers.runs == 1


async def test_folded_key_in_doubt_is_one_case_and_never_runs_again(workers):
    await workers.post("new", {**FOLDED, "Answer": "500"})

    assert code(await workers.post("old", FOLDED)) == "in_flight"
    assert code(await workers.post("new", FOLDED)) == "outcome_unknown"
    assert [case.key for case in await open_cases(workers.store)] == ["K"]
    assert workers.runs == 1


async def test_folded_key_that_a_released_worker_left_in_doubt_stays_in_doubt(workers):
    await workers.post("old", {**FOLDED, "Answer": "500"})
    assert code(await workers.post("new", FOLDED)) == "outcome_unknown"
    assert workers.runs == 1


async def test_folded_key_that_was_rejected_can_run(workers):
    await workers.post("new", {**FOLDED, "Answer": "422"}, b"wrong")
    assert (await workers.post("new", FOLDED, b"corrected")).status_code == 201
    assert replayed(await workers.post("old", FOLDED, b"corrected"))


async def test_folded_key_shows_nothing_to_another_session(workers):
    await workers.post("new", {**FOLDED, **ALICE})
    assert code(await workers.post("new", {**FOLDED, **BOB})) == "credential_mismatch"
    assert code(await workers.post("old", {**FOLDED, "X-Api-Key": "other"})) == "credential_mismatch"
