"""A visit to a step with `transaction=`, in which the receipt says what earlier calls did."""

from typing import Literal, NoReturn

from idempotency._core import steps
from idempotency._core.transitions import Ending
from idempotency._engine.steps.visit import Stage, Visit


class ReceiptVisit(Visit):
    _holds_receipt = False

    async def start(self) -> None:
        """The start is stored only once this visit holds the receipt's lock. `transaction` explains why."""
        if self._holds_receipt:
            await super().start()

    async def found_undone(self) -> None:
        self._holds_receipt = True
        await super().found_undone()

    async def found_done(self) -> None:
        """An earlier call has committed, even if the record doesn't list it."""
        self._put_in_doubt("receipt unread")
        self.outcome = "reused"

    async def found_locked(self) -> NoReturn:
        """Another transaction is in the way, and may be an earlier call that will yet commit."""
        self._put_in_doubt("receipt locked")
        self._halt(Ending("unknown", "receipt locked"), "another transaction has locked its receipt", "in_flight")

    async def found_another_request(self, code: Literal["credential_mismatch", "payload_mismatch"]) -> NoReturn:
        """The attempt ends as a rejection, so that it leaves the key to the request that the receipt belongs to."""
        self._put(None)
        self._halt(Ending("rejected", code.replace("_", " ")), "its receipt belongs to another request", code)

    def leave(self, error: BaseException | None) -> None:
        call = self._call
        if self.stage is Stage.STARTING and isinstance(error, call.declines) and not isinstance(error, call.harmless):
            self.stage = Stage.CALLED
        elif error is not None and self.outcome == "reused" and self._step().state != "done":
            self.outcome = "unknown"
        super().leave(error)

    def _is_harmless(self, error: BaseException) -> bool:
        """Never once the commit is sent, since one whose answer is lost can raise any class.

        Before that the rollback makes every exception harmless, but a lone step may still refuse its request with one.
        """
        is_alone = all(step.name == self._call.name for step in self._run.running.steps)
        return self.stage is Stage.STARTING and (not is_alone or super()._is_harmless(error))

    def _put_in_doubt(self, cause: str) -> None:
        now = self._run.record.now()
        self._put(steps.doubted(steps.started(self.earlier, self._call.name, "transaction", 0, now), cause, now))
