"""The worker of a chaos run: a payment handler that is sometimes slow, busy or broken."""

import asyncio
import os
import random
import sys
from hashlib import sha1

from starlette.requests import Request
from starlette.responses import Response

from chaos.ledger import Ledger
from chaos.workers import serve
from idempotency import Done, IdempotencyMiddleware, NotDone, Policy, open_store, operation
from idempotency.stores._redis import scripts

ledger = Ledger(os.environ["CHAOS_LEDGER"])
LEASE = float(os.environ["CHAOS_LEASE"])


class Injected(Exception):
    pass


async def pay(request):
    key, held = request.headers["idempotency-key"], operation(request)
    await request.body()
    trouble = request.headers.get("trouble")
    if trouble == "busy":
        return Response(status_code=503, headers={"Retry-After": "0"})
    if trouble == "throttled":
        return Response(status_code=429)
    if trouble == "raises early":
        raise Injected

    pause = 0.75 * LEASE if trouble == "slow" else random.uniform(0, 0.01)
    await asyncio.sleep(pause)
    receipt = f"{key}-{os.getpid()}-{os.urandom(4).hex()}"
    if not ledger.add(key, held.attempt if held else 1, receipt):
        return Response(status_code=503, headers={"Retry-After": "0"})
    await asyncio.sleep(pause)
    if trouble == "raises late":
        raise Injected
    return Response(receipt, 201)


async def app(scope, receive, send):
    response = await pay(Request(scope, receive)) if scope["method"] == "POST" else Response()
    await response(scope, receive, send)


async def reconcile(operation):
    receipt = ledger.find_or_fence(operation.key, operation.attempt)
    return Done(Response(receipt, 201), evidence=receipt) if receipt else NotDone(evidence="fenced")


def remove_version_check():
    """Make this process the broken build: its `replace` script writes over whatever is there."""
    script = scripts.REPLACE
    mutant = script.source.replace(b"version ~= ARGV[5]", b"false")
    assert mutant != script.source, "replace.lua has changed, so this no longer removes its version check"
    script.source, script.sha = mutant, sha1(mutant).hexdigest().encode()


def build(variant):
    if variant == "no-middleware":
        return app
    if variant == "no-version-check":
        remove_version_check()
    store = open_store(os.environ["CHAOS_STORE"], timeout=LEASE / 2, min_replicas=int(os.environ["CHAOS_MIN_REPLICAS"]))
    return IdempotencyMiddleware(
        app,
        store=store,
        caller=lambda request: request.headers["authorization"],
        policy=Policy(lease=LEASE),
        routes={"POST /reconciled": Policy(on_unknown=reconcile), "POST /waiting": Policy(wait=LEASE / 4)},
    )


if __name__ == "__main__":
    sys.tracebacklimit = 0
    serve(build(os.environ["CHAOS_BUILD"]))
