"""One visit of a handler to a step, as the run's event loop sees it: what is stored, and when."""

import asyncio
from enum import Enum, auto
from typing import Literal, NoReturn

from msgspec.structs import replace

from idempotency._core import schedule, steps
from idempotency._core.errors import ConflictError, HaltedError, StoreError
from idempotency._core.record import Step
from idempotency._core.transitions import Decision, Ending
from idempotency._engine.blame import blame
from idempotency._engine.run import Run
from idempotency._engine.steps.call import StepCall


class Stage(Enum):
    """How far a visit has come, which decides what an exception means."""

    OUTSIDE = auto()  # It has not been admitted.
    ENTERED = auto()  # The step is as the record says.
    STARTING = auto()  # Its start may be stored, and this visit has had no effect.
    CALLED = auto()  # The function may have had its effect.
    LEFT = auto()  # It ended before it was admitted.


class Visit:
    """`earlier` is the step as it was before this visit's call, or None if it had done nothing."""

    def __init__(self, run: Run, call: StepCall) -> None:
        self._run = run
        self._call = call
        self.stage = Stage.OUTSIDE
        self.earlier: Step | None = None
        self.outcome = "unknown"

    async def enter(self) -> Literal["call", "reuse", "check"]:
        """Admit the visit, and say what it does next. For "call", `start` has been called."""
        run, call = self._run, self._call
        if self.stage is Stage.LEFT:  # It was cancelled on another event loop, and that news came first.
            raise asyncio.CancelledError
        self._refuse_mistakes()
        run.progress.active.add(call.name)
        self.stage = Stage.ENTERED
        self.earlier = steps.find(run.running, call.name)
        move = steps.next_move(self.earlier, call.remedy, call.rerun_within, run.record.now())
        if move == "hold":
            assert self.earlier is not None
            self._put(steps.left_to_a_person(self.earlier))
            self._halt(Ending("unknown", self.earlier.cause), "it is in doubt, and only a person may settle it")
        if move == "call":
            await self.start()
        return move

    async def start(self) -> None:
        run, call = self._run, self._call
        if run.unprotected:
            raise StoreError(f"Step {call.name!r} was not run, because the store failed and its start can't be stored.")
        if len(run.running.steps) >= steps.MAX_STEPS and self.earlier is None:
            raise ValueError(f"An operation may have {steps.MAX_STEPS} steps. Do several items in one step.")
        if self.earlier is None:
            await self._stop_unless_something_has_begun()
        self.stage = Stage.STARTING
        self._put(steps.started(self.earlier, call.name, call.remedy, call.rerun_within, run.record.now()))
        await run.write_or_raise(f"step {call.name!r} was not run")
        if run.record.vanished:
            raise ConflictError(
                f"The store lost the record of operation {run.name}, so step {call.name!r} was not run."
            )

    async def found_undone(self) -> None:
        """The target system has shown that no earlier call took effect."""
        self.earlier = None
        if self.stage is Stage.ENTERED:
            self._put(None)
        await self._stop_unless_something_has_begun()

    async def finish(self, result: bytes) -> None:
        run, name = self._run, self._call.name
        if not steps.has_room(run.running, name, result):
            await self.lacks_result(f"an operation's results may take {steps.MAX_RESULT_BYTES // 1024} KiB in all")
        self._put(steps.finished(self._step(), result, run.record.now()))
        self.stage, self.outcome = Stage.ENTERED, "done"
        try:
            ours = await run.write(linger=True)
        except StoreError as error:  # The handler goes on, since the next write carries this result too.
            run.keeper.reporter.store_error(run.name, error)
            return run.save_later()
        if not ours:
            cause = f"the result of step {name!r} was refused"
            if self._call.remedy in ("hold", "check"):  # The other kinds can't take effect twice.
                run.keeper.reporter.case("conflict", run.name, run.running, cause, step=name)
            raise ConflictError(f"Operation {run.name} was taken over or settled, so {cause}.")

    async def lacks_result(self, reason: str) -> NoReturn:
        """The step has taken effect, but the handler can't be given a result."""
        name = self._call.name
        self._put(steps.without_usable_result(self._step(), "unusable result", self._run.record.now()))
        self.stage = Stage.ENTERED
        self._run.save_later()
        advice = (
            f"it took effect, but its result can't be used: {reason}. Have it return plain data of the type that it "
            f"declares, and supply this result with `idempotency confirm {self._run.name} --step {name} --result JSON`"
        )
        if self.outcome == "reused":
            self.outcome = "unknown"
            self._run.keeper.reporter.error("Operation %s is held at step %r: %s.", self._run.name, name, advice)
            self._halt(Ending("unknown", "unusable result"), advice)
        raise TypeError(f"Step {name!r} is held: {advice}.")

    async def still_unknown(self) -> NoReturn:
        self._halt(Ending("unknown", "check undecided"), "its check function could not tell whether it happened")

    def leave(self, error: BaseException | None) -> None:
        """Every visit ends here, also one that was cancelled. So this must not wait for anything."""
        run, call = self._run, self._call
        if self.stage is Stage.OUTSIDE:
            self.stage = Stage.LEFT
            if error is not None:
                run.progress.mistakes.append(error)
            return
        run.progress.refused.discard(call.name)
        run.progress.harmless.discard(call.name)
        if error is None:
            run.progress.accounted.add(call.name)
            run.progress.raised.pop(call.name, None)
        else:
            run.progress.raised[call.name] = error
            self._account_for(error)
        run.keeper.reporter.step(
            run.name, run.running, call.name, self.outcome, None if error is None else type(error).__name__
        )
        run.step_ended(call.name)

    def _account_for(self, error: BaseException) -> None:
        call, progress = self._call, self._run.progress
        if self.stage is Stage.ENTERED:
            if self.outcome == "unknown" and steps.find(self._run.running, call.name) is None:
                self.outcome = "failed"
                progress.refused.add(call.name)
            return
        if self.stage is Stage.STARTING and isinstance(error, StoreError | ConflictError | asyncio.CancelledError):
            progress.refused.add(call.name)
        elif self._is_harmless(error):
            progress.harmless.add(call.name)
        if self.stage is Stage.STARTING or self._is_harmless(error):
            self._put(self.earlier)
            self.outcome = "failed"
        elif isinstance(error, call.declines):
            self._put(None)
            self.outcome = "declined"
        else:
            # The store already shows a start without a result, so this can wait for the next write.
            return self._put(steps.doubted(self._step(), blame(error)[0], self._run.record.now()))
        self._run.save_later()

    def _is_harmless(self, error: BaseException) -> bool:
        return isinstance(error, self._call.harmless)

    def _refuse_mistakes(self) -> None:
        run, name = self._run, self._call.name
        progress = run.progress
        if run.running.checking:
            raise RuntimeError("A reconcile function only looks at the target system. Take steps in the handler.")
        if progress.halt is not None:
            raise HaltedError(f"Step {name!r} was not run, because this attempt stopped at {progress.halted_at!r}.")
        if run.sealed:
            raise RuntimeError(
                f"Step {name!r} came after the response, when nothing can resume it. Take it before you return, "
                "and not in a background task."
            )
        if name in progress.active or (name in progress.accounted and name not in progress.raised):
            raise RuntimeError(
                f"Step {name!r} has already run in this attempt. Give each step a name of its own: in a loop, add "
                "the item's id, as in f'ship:{item.id}'."
            )

    async def _stop_unless_something_has_begun(self) -> None:
        """Recovery finishes only what has begun. Steps that are being settled beside this one may yet show that."""
        run, progress = self._run, self._run.progress
        if not run.recovering or schedule.may_take_new_steps(run.running):
            return
        progress.undone.add(self._call.name)
        await asyncio.sleep(0)  # Let the steps that were gathered with this one begin.
        while not schedule.may_take_new_steps(run.running):
            in_doubt = {step.name for step in run.running.steps} - progress.undone
            if progress.halt is None and not in_doubt.isdisjoint(progress.active):
                await progress.next_change()
                continue
            if not in_doubt:  # Nothing is left to finish, so it ends failed even on its last attempt.
                run.running = replace(run.running, count=0)
            self._halt(Ending("failed", "nothing had begun"), "no step is known to have happened, so recovery stops")

    def _halt(self, ending: Ending, reason: str, code: Decision = "outcome_unknown") -> NoReturn:
        progress = self._run.progress
        if progress.halt is None:
            progress.halted_at, progress.halt, progress.halt_code = self._call.name, ending, code
        raise HaltedError(f"Operation {self._run.name} stopped at step {self._call.name!r}: {reason}.")

    def _step(self) -> Step:
        step = steps.find(self._run.running, self._call.name)
        assert step is not None
        return step

    def _put(self, step: Step | None) -> None:
        self._run.running = steps.put(self._run.running, self._call.name, step)
