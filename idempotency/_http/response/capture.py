"""The `send` and `receive` of a handler that runs under a lease.

The result is stored before the message that completes the response goes out, so whoever has seen a whole response
gets a replay.

Two kinds of response can be followed at once by an exception that changes their meaning. A stream of no declared
length is closed cleanly by an inner BaseHTTPMiddleware, even when it broke off. An error that frees the key may
be an exception handler's rendering of a crash. Their last message waits until the app returns, or for a moment if
it has background tasks to run.
"""

import asyncio
import contextlib
from time import perf_counter

from msgspec import Struct, field
from starlette.types import Message, Receive, Scope, Send

from idempotency._core.errors import StoreError
from idempotency._core.policy import Policy, terms_of
from idempotency._core.record import OUTCOMES, Headers, Outcome, StoredResponse
from idempotency._core.transitions import Ending
from idempotency._engine import responses
from idempotency._engine.blame import blame
from idempotency._engine.run import Run
from idempotency._http.response import outcomes

# An exception takes some turns of the event loop to reach us, and on a busy loop they outlast any fixed time.
_MOMENT = 0.05
_TURNS = 30
_LABELS = {outcome: (b"idempotency-outcome", outcome.encode()) for outcome in OUTCOMES}
_NOTABLE = responses.NOT_STORED | {b"content-length"}


class Capture(Struct, eq=False):
    _scope: Scope
    _send: Send
    _run: Run
    _policy: Policy

    status: int | None = None
    outcome: Outcome = "unknown"
    cause: str = ""
    store_seconds: float = 0.0
    _own_outcome: Outcome = "unknown"
    _explicit: bool = False
    _length: int | None = None
    _size: int = 0
    _start: Message | None = None
    _headers: Headers = field(default_factory=list)
    _chunks: list[bytes] = field(default_factory=list)
    _response: StoredResponse | None = None
    _complete: bool = False
    _ended: bool = False
    _held: list[Message] | None = None
    _releasing: asyncio.Task[None] | None = None
    _timer: asyncio.Handle | None = None
    _gone_at: float | None = None
    _finished: asyncio.Event | None = None

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if self._complete:
            if self._held is not None:
                self._held.append(message)
            else:
                await self._forward(message)
        elif kind == "http.response.body" and self.status is not None:
            chunk = message.get("body", b"")
            self._size += len(chunk)
            if self._size <= self._policy.max_response_bytes:
                self._chunks.append(chunk if type(chunk) is bytes else bytes(chunk))
            else:
                self._chunks.clear()
                self._stop_withholding()
            whole = not message.get("more_body") if self._length is None else self._size >= self._length
            await (self._completed_by(message) if whole else self._forward(message))
        elif kind == "http.response.start":
            self._read_start(message)
            if self._length is None:  # A stream's client may be waiting for the headers alone.
                await self._forward(None)
        else:
            await self._forward(message)

    async def disconnect(self, receive: Receive) -> Message:
        """Withhold the client's departure, so that a stream finishes and its retry can be answered.

        An endless stream must still stop: we give up when it is too large to store, or after one lease.
        """
        message = await receive()
        if message["type"] == "http.disconnect" and (patience := self._patience()) > 0:
            self._finished = self._finished or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._finished.wait()
        return message

    async def returned(self) -> None:
        if self._held is not None or self._releasing is not None:
            await self._release()
        elif not self._complete:
            if self._length == 0:
                await self._completed_by(None)
                return
            await self._end(Ending("unknown", "response cut off" if self.status else "no response"))

    async def raised(self, error: BaseException) -> None:
        cancelled = not isinstance(error, Exception)
        cause, where = blame(error)

        if self._timer is not None:
            self._timer.cancel()
        if self._releasing is not None and not cancelled:
            await self._release()
        response = self._response
        if self._length is None:  # It may have been cut off, so neither this client nor a retry may take it as whole.
            response = response and StoredResponse(response.status, response.headers, None)
            if self._held is not None and self._own_outcome == "done" and not self._explicit:
                self._held.clear()

        if self._complete and self._explicit and self._own_outcome == "done":
            ending = Ending("done", self._status_cause(), response)
        elif self._complete and self._own_outcome == "done":
            ending = Ending("unknown", cause, response, where=where)
            self._run.keeper.reporter.warn(
                "Operation %s raised %s after its response, so it is unknown: its commit may have failed. If what "
                "follows the response can't undo it, set Idempotency-Set-Outcome: done on the response.",
                self._run.name,
                cause,
            )
        else:
            ending = Ending("unknown", cause, where=where)

        if cancelled:  # Every await would be cancelled again.
            if self._releasing is not None:
                self._releasing.cancel()
            self._decide(ending)
            self._run.save_later()
            return
        held, self._held = self._held, None
        await self._end(ending)
        for message in held or ():
            await self._forward(message)

    def _read_start(self, message: Message) -> None:
        status = self.status = message["status"]
        sent: Headers = []
        stored = self._headers
        said = []
        has_connection = False
        for header in message.get("headers", ()):
            name, value = header
            lower = name.lower()
            if lower not in _NOTABLE:
                stored.append(header)
            elif lower == b"content-length":
                stored.append(header)
                if value.strip().isdigit():
                    self._length = int(value)
            elif lower in responses.OURS:
                if lower == b"idempotency-set-outcome":
                    said.append(value)
                continue
            elif lower == b"connection":
                has_connection = True
            sent.append(header)
        if has_connection:
            self._headers = responses.replayable(sent)
        if status in (204, 304) or self._scope["method"] == "HEAD":
            self._length = 0

        self._explicit = bool(said)
        if said:
            self._own_outcome = outcomes.set_by_handler(said)
        else:
            self._own_outcome = outcomes.by_status(status, sent, self._policy, self._scope)
        self.outcome = self._own_outcome
        if self._run.running.doubt:
            self.outcome = self._run.reported(self._ending())
        self._start = {**message, "headers": sent}

    async def _completed_by(self, message: Message | None) -> None:
        assert self.status is not None
        self._complete = True
        if self._own_outcome in ("done", "declined"):
            body = b"".join(self._chunks) if self._size <= self._policy.max_response_bytes else None
            self._response = StoredResponse(self.status, self._headers, body)
            if self._size >= responses.LARGE:
                self._response = await responses.compressed(self._response)
        self._chunks.clear()

        if message is not None and (self._length is None or self._own_outcome in ("rejected", "failed")):
            self._held = [message]
            self._timer = asyncio.get_running_loop().call_later(_MOMENT, self._release_in_background)
            return
        await self._end(self._ending())
        await self._forward(message)
        self._stop_withholding()

    def _release_in_background(self, turns: int = _TURNS) -> None:
        if turns:
            self._timer = asyncio.get_running_loop().call_soon(self._release_in_background, turns - 1)
        else:
            self._releasing = asyncio.create_task(self._deliver_held())

    async def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        releasing, self._releasing = self._releasing, None
        await (releasing or self._deliver_held())

    async def _deliver_held(self) -> None:
        await self._end(self._ending())
        while self._held:
            await self._forward(self._held.pop(0))
        self._held = None
        self._stop_withholding()

    def _ending(self) -> Ending:
        bare_conflict = self.status == 409 and not self._explicit and 409 not in self._policy.outcomes
        return Ending(self._own_outcome, self._status_cause(), self._response, bare_conflict)

    def _status_cause(self) -> str:
        return f"status {self.status}"

    def _decide(self, ending: Ending) -> None:
        self._ended = True
        self.outcome, self.cause = self._run.reported(ending), ending.cause
        self._run.end(ending)

    async def _end(self, ending: Ending) -> None:
        self._decide(ending)
        if self._run.unprotected:  # The store has just failed us. Don't make the client wait for it again.
            self._run.save_later()
            return
        began = perf_counter()
        try:  # noqa: SIM105
            await self._run.save()
        except StoreError:
            pass  # The client still gets its response, and the run keeps trying.
        self.store_seconds += perf_counter() - began

    async def _forward(self, message: Message | None) -> None:
        try:
            if self._start is not None:
                start, self._start = self._start, None
                start["headers"].append(_LABELS[self.outcome])
                if self._run.unprotected:
                    start["headers"].append((b"idempotency-unprotected", b"true"))
                await self._send(start)
            if message is not None:
                await self._send(message)
        except OSError:  # How a server of ASGI 2.4 says that the client has left.
            if not self._complete and self._patience() <= 0:
                raise

    def _patience(self) -> float:
        """For how many more seconds the handler should carry on without its client."""
        if (self._ended and self._held is None) or self._size > self._policy.max_response_bytes:
            return 0
        now = asyncio.get_running_loop().time()
        self._gone_at = self._gone_at or now
        return self._gone_at + terms_of(self._policy).lease / 1000 - now

    def _stop_withholding(self) -> None:
        if self._finished is not None:
            self._finished.set()
