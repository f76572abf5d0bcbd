"""What the tour shows, in order."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from demo_app import settings, worker
from demo_app.outbox import Outbox
from demo_app.tour.guide import Guide
from idempotency import Cases, open_store


def retry(guide: Guide) -> None:
    key = guide.unique("order")
    guide.step("A payment is sent twice, and charged once")
    first = guide.send(guide.payment(key), 201, "done")
    guide.expect("The replay", guide.send(guide.payment(key), 201, "replay"), first)
    guide.ledger(key, 1)

    guide.step("The same key with another amount is refused")
    guide.send(guide.payment(key, amount=9900), 409, "payload_mismatch")
    guide.ledger(key, 1)

    guide.step("A key belongs to a tenant")
    guide.say("The tenant's new API key gets the replay. Another tenant gets a payment of its own.")
    guide.expect("The replay", guide.send(guide.payment(key, api_key="acme-2"), 201, "replay"), first)
    guide.send(guide.payment(key, api_key="globex-1"), 201, "done")
    guide.expect("The tenants", sorted(charge["tenant"] for charge in guide.rows("charges", key)), ["acme", "globex"])
    guide.say("Ledger: 1 charge for each tenant", fg="green")


def in_flight(guide: Guide) -> None:
    key = guide.unique("slow")
    guide.step("A duplicate arrives while the first request is still running")
    with ThreadPoolExecutor() as threads:
        original = threads.submit(guide.api.send, guide.payment(key, simulate="slow"))
        guide.wait_until("the slow payment", lambda: original.done() or guide.rows("charges", key))
        guide.send(guide.payment(key), 409, "in_flight")
        guide.answer(original.result(), 201, "done")
    guide.ledger(key, 1)


def crash(guide: Guide) -> None:
    key = guide.unique("crash")
    guide.step("A worker is killed after it has charged the card")
    try:
        status = guide.api.send(guide.payment(key, simulate="crash")).status_code
    except (httpx.RemoteProtocolError, httpx.ReadError):
        status = None
    guide.expect("The answer of a killed worker", status, None)
    guide.say(f"< no answer\nIts lease lapses in {settings.LEASE:g} s. Then the operation is a case, and is held.")
    guide.wait_until("the lease to lapse", lambda: asyncio.run(_state(key)) == "unknown")
    guide.expect("The case is listed", key in guide.command("cases", "--route", "/payments"), True)
    guide.send(guide.payment(key), 500, "outcome_unknown")

    guide.step("The operator asks the provider, and the client gets its answer")
    guide.command("reconcile", "demo_app.payments:ask_provider", "--route", "/payments")
    payment = guide.send(guide.payment(key), 201, "replay")
    guide.expect("The payment's id", payment["id"], guide.ledger(key, 1)[0]["id"])


def poison(guide: Guide) -> None:
    key = guide.unique("poison")
    guide.step("A request that keeps failing is parked, and redelivered later")
    guide.say("> PUT /provider/outages/CHF", fg="cyan")
    guide.api.put("/provider/outages/CHF").raise_for_status()
    try:
        request = guide.payment(key, currency="CHF")
        guide.say("The client sends it four times.")
        for _ in range(3):
            guide.send(request, 503, "failed")
        guide.send(request, 409, "parked")
        guide.ledger(key, 0)
    finally:
        guide.api.delete("/provider/outages/CHF").raise_for_status()
    guide.say("> DELETE /provider/outages/CHF", fg="cyan")
    guide.command("redeliver", key, "--caller", "acme", "--to", guide.url, "--header", "X-Api-Key: acme-1")
    payment = guide.send(guide.payment(key, currency="CHF"), 201, "replay")
    guide.expect("The payment's id", payment["id"], guide.ledger(key, 1)[0]["id"])


def queue(guide: Guide) -> None:
    guide.step("A queue worker publishes articles, and no bad one holds up the rest")
    text = guide.unique("text")
    articles = [  # Title, body, fault, and what must come of it: its state, and its calls to the provider.
        ("Provider is down", text, "fail", "review", 0),
        ("Has markup", "<b>Sale</b>", "none", "set_aside", 0),
        ("Provider is silent", text, "timeout", "review", 1),
        ("Opening hours", text, "none", "done", 1),
        ("Opening hours", text, "none", "done", 1),
    ]
    with tempfile.TemporaryDirectory(dir=settings.DIRECTORY) as directory:
        outbox = Outbox(Path(directory, "outbox.db"))
        for title, body, fault, _, _ in articles:
            outbox.add(title, body, fault)
        for item in worker.drain(outbox, guide.url):
            guide.say(f"{item.state:<10} {worker.describe(item)}")
        items = outbox.items()
    results = [(item.state, len(guide.rows("submissions", item.key))) for item in items]
    guide.expect("States and calls", results, [article[3:] for article in articles])
    guide.say("Ledger: no article reached the provider twice under one key", fg="green")


def metrics(guide: Guide) -> None:
    guide.step("Metrics count the replays, and the cases that those articles left open")
    guide.say("> GET /metrics", fg="cyan")
    lines = guide.api.get("/metrics").raise_for_status().text.splitlines()

    def total(name: str, label: str) -> float:
        matching = [line for line in lines if line.startswith(name + "{") and label in line]
        guide.say("\n".join(matching))
        return sum(float(line.rpartition(" ")[2]) for line in matching)

    guide.expect("Replays, over all workers", total("idempotency_requests_total", '"replayed"') >= 4, True)
    for state in ("unknown", "parked"):
        guide.expect(f"An open case that is {state}", total("idempotency_open_cases", f'"{state}"') >= 1, True)


async def _state(key: str) -> str:
    async with Cases(open_store(settings.STORE, prefix=settings.PREFIX)) as cases:
        return (await cases.get(key, caller="acme")).state


STEPS = (retry, in_flight, crash, poison, queue, metrics)
