"""A handler that can raise one exception before its effect, or in a task after its response."""

from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse
from starlette.routing import Route

from idempotency import IdempotencyMiddleware, Policy
from tests.support.asgi import client_for


async def charge():
    raise ConnectionRefusedError


async def send_mail():
    raise ConnectionRefusedError


class Checkout:
    def __init__(self, store, **policy):
        self.orders = []
        api = Starlette(routes=[Route("/checkout", self._handle, methods=["POST"])])
        self.app = IdempotencyMiddleware(api, store=store, policy=Policy(**policy))

    async def _handle(self, request):
        if self.down == "provider":
            await charge()
        self.orders.append(request.headers["idempotency-key"])
        return JSONResponse({}, self.status, background=BackgroundTask(send_mail) if self.down == "mail" else None)

    async def post(self, key, down=None, status=201):
        self.down, self.status = down, status
        async with client_for(self.app, headers={"Idempotency-Key": key}) as client:
            return await client.post("/checkout")
