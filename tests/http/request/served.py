"""The app that test_upgrade.py serves on the released package and on today's. Each effect is a line in the ledger."""

import os
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import idempotency
from idempotency import IdempotencyMiddleware, open_store


def create(store, ledger):
    async def pay(request):
        with Path(ledger).open("a") as file:
            file.write(request.headers["test"] + "\n")
        return JSONResponse({"package": idempotency.__file__}, int(request.headers.get("answer", 201)))

    app = Starlette(routes=[Route("/pay", pay, methods=["POST"])])
    return IdempotencyMiddleware(app, store=store)


def from_environment():
    return create(open_store(os.environ["STORE"], timeout=20), os.environ["LEDGER"])
