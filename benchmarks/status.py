"""How long an exact count of many open cases takes, alone or beside other commits."""

import importlib
import time
from collections import defaultdict

from benchmarks.cases import UNKNOWN, fill
from benchmarks.commits import package_of
from benchmarks.contenders import summary, table
from idempotency import open_store


async def measure(url, rounds, commits, small):
    count, store, times = 5_000 if small else 100_000, open_store(url, timeout=120), defaultdict(list)
    await fill(store, range(count), UNKNOWN)
    await store.aclose()
    for name in ("ours", *commits) * rounds:
        package = importlib.import_module(package_of(name))
        async with package.Cases(package.open_store(url, timeout=120)) as cases:
            began = time.perf_counter()
            assert (await cases.status()).counts["unknown"] == count
            times[name].append(1000 * (time.perf_counter() - began))
    table("status(), ms", {f"{count:,} open cases": {name: summary(each) for name, each in times.items()}})
