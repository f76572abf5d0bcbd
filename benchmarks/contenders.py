"""What is compared, each with its default settings, and the payloads that all of them get."""

import importlib
import json
import random
import statistics

from benchmarks.commits import package_of

PEERS = ("idemkit", "asgi-idempotency-header")
MODES = ("first", "replay", "keyless")
SIZES = {"200 B": 200, "20 KB": 20_000, "1 MB": 1_000_000}
REPLAY_HEADERS = {b"idempotent-replayed", b"idempotency-replayed"}


def layer(name, url):
    """The middleware class and its options, or None for the bare app."""
    if name == "bare":
        return None
    if name == "idemkit":
        import idemkit

        backend = idemkit.PostgresBackend if url.startswith("postgres") else idemkit.RedisBackend
        return idemkit.IdempotencyMiddleware, {"backend": backend.from_url(url)}
    if name == "asgi-idempotency-header":
        from idempotency_header_middleware import IdempotencyHeaderMiddleware
        from idempotency_header_middleware.backends.redis import RedisBackend
        from redis.asyncio import Redis

        return IdempotencyHeaderMiddleware, {"backend": RedisBackend(Redis.from_url(url))}
    return importlib.import_module(package_of(name)).IdempotencyMiddleware, {"store": url}


def payload(size):
    """A payment as JSON, with as many invoice lines as it takes to be exactly this long."""
    rng = random.Random(size)
    payment = {"amount": 1999, "currency": "eur", "customer": "cus_4821", "capture": True, "lines": [], "memo": ""}
    room = size - len(json.dumps(payment, separators=(",", ":")))
    while room > 80:
        line = {"sku": f"{rng.getrandbits(48):012x}", "quantity": rng.randint(1, 9), "price": rng.randint(100, 99999)}
        room -= len(json.dumps(line, separators=(",", ":"))) + bool(payment["lines"])
        payment["lines"].append(line)
    payment["memo"] = rng.randbytes(room).hex()[:room]
    return json.dumps(payment, separators=(",", ":")).encode()


def summary(samples):
    """The median, and half the interquartile range as a share of it."""
    median = statistics.median(samples)
    low, _, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else (median,) * 3
    return {"median": median, "spread": (high - low) / 2 / abs(median) if median else 0}


def table(title, rows):
    """Print {row: {column: summary}} as Markdown."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(_cell(row.get(column)) for column in columns)} |", flush=True)


def _cell(figure):
    if figure is None:
        return ""
    median = figure["median"]
    return f"{median:,.{0 if median >= 20 else 1}f} ±{figure['spread']:.0%}"
