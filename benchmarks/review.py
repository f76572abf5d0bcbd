"""How long the review page's views take as open cases pile up, on Redis."""

import httpx

from benchmarks import cases
from idempotency import Cases, open_store
from idempotency.review import review_app


async def measure(url, small):
    store, rows, many = open_store(url), {}, 2000 if small else 100_000
    transport = httpx.ASGITransport(review_app(store, authorize=lambda request: "bench"))
    async with httpx.AsyncClient(transport=transport, base_url="http://review.test") as client:
        for numbers in (range(cases.FEW), range(cases.FEW, many)):
            await cases.fill(store, numbers, cases.UNKNOWN)
            key = f"key-{numbers[-1]}"
            newest = await Cases(store).get(key, caller="acme")
            views = {
                "the list": ("/cases", "key-"),
                "a case": (f"/case?id={newest.id}", key),
                "search by operation id": (f"/cases?q={newest.id}", key),
                "search by key and caller": (f"/cases?q={key}&caller=acme", newest.id),
                "search for text that no case has": ("/cases?q=ch_123", "ch_123"),
                "the overview": ("/", "ReadTimeout"),
            }
            for name, (address, expected) in views.items():

                async def visit(address=address, expected=expected):
                    assert expected in (await client.get(address)).raise_for_status().text

                rows.setdefault(name, []).append(await cases.milliseconds(visit, 7))
    await store.aclose()
    print(f"\n| Review page, ms | {cases.FEW} open cases | {many:,} |\n|---|--:|--:|")
    for name, figures in rows.items():
        print(f"| {name} | {' | '.join(figures)} |", flush=True)
