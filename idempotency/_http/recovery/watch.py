"""Recovery as a part of the middleware: when it starts and stops."""

from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from idempotency._cases.recovery import Recovery
from idempotency._http.recovery.errand import ERRAND, Errand, errand_of
from idempotency._http.recovery.sender import Sender
from idempotency._http.request.headers import TICKET
from idempotency._http.routing.rules import Plan
from idempotency._http.settings import Settings


class Watch:
    def __init__(self, middleware: ASGIApp, settings: Settings, every: float) -> None:
        self._middleware = middleware
        self._settings = settings
        self._every = every
        self._recovery: Recovery | None = None
        self._shut_down = False

    def ensure_running(self, scope: Scope) -> None:
        """Without a lifespan, the first request on an event loop starts it."""
        if self._recovery is None:
            self._warn_of_futile_settings()
            sender = Sender(self._middleware, self._settings.rules, scope)
            self._recovery = Recovery(self._settings.engine, sender, self._every)
        if not self._recovery.is_running and not self._shut_down:
            self._recovery.start()

    def around_lifespan(
        self, scope: Scope, receive: Receive, send: Send, see_app: Callable[[Scope], None]
    ) -> tuple[Receive, Send]:
        """Recovery needs the app's connections, so it starts after the app has, and stops before the app does."""
        # An app further in will name itself in the scope, and a run that started there would not pass the middleware.
        scope = dict(scope)

        async def stop_first() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown" and self._recovery is not None:
                self._shut_down = True
                await self._recovery.stop()
            return message

        async def start_after(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                see_app(scope)
                self._recovery, self._shut_down = None, False
                self.ensure_running(scope)
            await send(message)

        return stop_first, start_after

    def is_ours(self, scope: Scope) -> bool:
        """Whether the scope carries an errand of this middleware's, be it the real request or a copy."""
        errand = scope.get(ERRAND)
        return isinstance(errand, Errand) and errand.run.keeper.reporter is self._settings.reporter

    def admit(self, scope: Scope, plan: Plan | None) -> Errand | None:
        """The errand, if this is its first arrival and it leads to its own route. Otherwise nothing may run."""
        errand: Errand = scope[ERRAND]
        if errand.arrived:
            return None
        errand.arrived = True
        if (
            errand_of(scope) is None
            or plan is None
            or plan.route != errand.case.route
            or plan.policy.on_unknown != "resume"
        ):
            errand.refusal = "it was led to another route"
            return None
        scope["headers"] = [header for header in scope["headers"] if header[0] != TICKET]
        return errand

    def _warn_of_futile_settings(self) -> None:
        policies = self._settings.rules.policies()
        reporter = self._settings.reporter
        resuming = {name: policy for name, policy in policies.items() if policy.on_unknown == "resume"}
        if unkept := [name for name, policy in resuming.items() if not policy.keep_request]:
            reporter.once(
                'Recovery can never finish operations of %s, because on_unknown="resume" has no request to send '
                "again. Set keep_request=True in the policy.",
                ", ".join(unkept),
            )
        elif not resuming and not any(callable(policy.on_unknown) for policy in policies.values()):
            reporter.once(
                "recover_every is set, but can never recover anything. Give a route a reconcile function, or "
                'Policy(on_unknown="resume", keep_request=True).'
            )
