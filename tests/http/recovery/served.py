"""A checkout for real servers. Each effect is a line in the file named by EFFECTS.

The cart says where its first attempt raises, and where a recovery run kills its worker if MORTAL is set.
"""

import os
import signal
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from idempotency import Done, IdempotencyMiddleware, NotDone, Policy, open_store, operation, recovering

EFFECTS = Path(os.environ["EFFECTS"])


async def checkout(request):
    op, cart = operation(), await request.json()

    def fail_at(point):
        if not recovering(request) and cart["raises"] == point:
            raise TimeoutError
        if recovering(request) and "MORTAL" in os.environ and cart["kills"] == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def effect(name):
        fail_at(f"before {name}")
        with EFFECTS.open("a") as effects:
            effects.write(f"{op.key} {name}\n")
        fail_at(f"after {name}")

    def check(name):
        return Done() if f"{op.key} {name}" in EFFECTS.read_text().splitlines() else NotDone()

    fail_at("the start")
    for name in ("order", "charge", "mail"):
        await op.step(name, effect, name, on_unknown=lambda op, name=name: check(name))
    return JSONResponse(op.key, 201)


app = IdempotencyMiddleware(
    Starlette(routes=[Route("/checkout", checkout, methods=["POST"])]),
    store=open_store(os.environ["STORE"], timeout=10),
    policy=Policy(on_unknown="resume", keep_request=True, lease=1),
    recover_every=0.05,
)


async def without_lifespan(scope, receive, send):
    if scope["type"] == "http":
        await app(scope, receive, send)
