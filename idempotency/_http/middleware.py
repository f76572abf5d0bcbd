from collections.abc import Iterable, Mapping
from typing import Any, Literal

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from idempotency._cases import redelivery
from idempotency._core import transitions
from idempotency._core.errors import StoreError, UnreadableError
from idempotency._core.policy import Policy
from idempotency._engine.engine import SHUTDOWN_GRACE
from idempotency._engine.operation import Operation
from idempotency._engine.records import read
from idempotency._engine.reporter import Hook
from idempotency._http.exchange import Exchange
from idempotency._http.openapi import describe
from idempotency._http.request.headers import TICKET
from idempotency._http.response.problems import problem_response
from idempotency._http.response.unclaimed import hiding_set_outcome
from idempotency._http.routing.app_routes import layers, router_of
from idempotency._http.routing.rules import Rules
from idempotency._http.settings import Caller, Settings
from idempotency.stores._store import Store

# Where a request's scope holds the Settings that it has passed, its Exchange while we protect it, and its
# Operation afterwards.
SETTINGS = "idempotency.settings"
EXCHANGE = "idempotency.exchange"
_OPERATION = "idempotency.operation"


class IdempotencyMiddleware:
    """Runs a request with an `Idempotency-Key` at most once, and replays its response to retries."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        store: str | Store,
        caller: Caller | None = None,
        policy: Policy = Policy(),
        routes: Mapping[str, Policy | None] | None = None,
        methods: Iterable[str] = ("POST", "PATCH"),
        header: str = "Idempotency-Key",
        in_flight_status: Literal[409, 425] = 409,
        mismatch_status: Literal[409, 422] = 409,
        on_store_error: Literal["refuse", "run"] = "refuse",
        on_event: Hook | Iterable[Hook] | None = None,
    ) -> None:
        self.app = app
        self._rules = Rules(policy, {} if routes is None else routes, methods)
        self._settings = Settings(
            store=store,
            rules=self._rules,
            caller=caller,
            header=header,
            in_flight_status=in_flight_status,
            mismatch_status=mismatch_status,
            on_store_error=on_store_error,
            on_event=on_event,
        )
        self._other_headers: set[bytes] = set()
        self._has_seen_app = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, self._closing(send) if scope["type"] == "lifespan" else send)
        if not self._has_seen_app:
            self._see_app(scope)
        if EXCHANGE in scope:
            self._settings.reporter.once(
                "IdempotencyMiddleware is installed twice. The outer one claims requests, with its own options."
            )
            return await self.app(scope, receive, send)

        scope[SETTINGS] = self._settings
        rules = self._rules
        if scope["method"] not in rules.methods:
            if scope["method"] == "OPTIONS" and (ticket := _ticket(scope)) is not None:
                return await (await self._probe(ticket))(scope, receive, send)
            return await self.app(scope, receive, send)

        keyed, others = False, self._other_headers
        for name, _ in scope["headers"]:
            if name not in others and self._is_ours(name):
                keyed = True
                break
        if keyed or rules.keyless_matters:
            plan = rules.plan(scope)
            if plan is None:
                if keyed and _ticket(scope) is not None:
                    return await self._problem("redelivery_refused")(scope, receive, send)
            elif keyed or plan.policy.key or plan.policy.required:
                exchange = scope[EXCHANGE] = Exchange.begin(self._settings, plan, scope, receive, send)
                try:
                    return await exchange.run(self.app)
                finally:
                    # An outer layer may call us again with this scope, and that call needs a claim of its own.
                    del scope[EXCHANGE]
                    scope[_OPERATION] = exchange.operation
        await self.app(scope, receive, hiding_set_outcome(send))

    def _is_ours(self, name: bytes) -> bool:
        """Other names are remembered as they are spelled, which spares most requests this call."""
        if name.lower() in (self._settings.key_header, TICKET):
            return True
        if len(self._other_headers) < 1000 and len(name) < 100:
            self._other_headers.add(name)
        return False

    def _see_app(self, scope: Scope) -> None:
        """Routes are complete only by the first request: an app may add some after us, or while it starts."""
        inner = list(layers(self.app))
        router = router_of(self.app)
        owner = scope.get("app")
        if not any(each.cls is type(self) for each in getattr(owner, "user_middleware", ())):
            owner = inner[-1]
        self._rules.see(router or router_of(owner))
        self._has_seen_app = True

        reporter = self._settings.reporter
        classes = [*map(type, inner), *(each.cls for each in getattr(inner[-1], "user_middleware", ()))]
        if any(isinstance(each, type) and issubclass(each, CORSMiddleware) for each in classes):
            reporter.once(
                "CORSMiddleware is inside IdempotencyMiddleware, so browsers can't read our refusals. "
                "Add IdempotencyMiddleware first, and CORSMiddleware after it."
            )
        if unmatched := self._rules.unmatched():
            reporter.once("These `routes` patterns match no route of the app: %s", ", ".join(map(repr, unmatched)))
        describe(owner, self._settings)

    def _closing(self, send: Send) -> Send:
        async def close_first(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown."):
                await self._settings.engine.aclose(SHUTDOWN_GRACE)
                await self._settings.engine.store.aclose()
            await send(message)

        return close_first

    async def _probe(self, value: bytes) -> Response:
        """Tell an operator whether a redelivery would land here."""
        if ticket := redelivery.read_ticket(value):
            try:
                seen = await read(self._settings.engine.store, ticket[0])
            except StoreError:
                return self._problem("store_unavailable")
            except UnreadableError:
                seen = None
            record = seen and seen.record
            if record and transitions.holds_ticket(record, ticket[1]) and record.method in self._rules.methods:
                return Response(status_code=204, headers={redelivery.HEADER: redelivery.READY})
        return self._problem("redelivery_refused")

    def _problem(self, code: str) -> Response:
        return problem_response(code, self._settings.problems[code])


def operation(request: HTTPConnection | Scope | Any) -> Operation | None:
    """The operation that a request runs, or None if it is not protected. Takes any object with an ASGI `scope`."""
    scope = getattr(request, "scope", request)
    found: Operation | None = scope[EXCHANGE].operation if EXCHANGE in scope else scope.get(_OPERATION)
    return found


def _ticket(scope: Scope) -> bytes | None:
    return next((value for name, value in scope["headers"] if name.lower() == TICKET), None)
