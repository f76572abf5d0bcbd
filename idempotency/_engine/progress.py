"""What one attempt has done with its steps. The record holds what is stored; this holds the rest."""

import asyncio
import sys
from contextvars import ContextVar

from idempotency._core.transitions import Decision, Ending
from idempotency._engine.blame import left_the_app

# The attempt and the name of the step whose function is running.
inside_step: ContextVar[tuple["Progress", str] | None] = ContextVar("idempotency.step", default=None)


class Progress:
    def __init__(self) -> None:
        self.active: set[str] = set()
        # The steps that have given the handler a result, or whose exception it has caught itself.
        self.accounted: set[str] = set()
        # The steps that were in doubt, and that this attempt has found not to have happened.
        self.undone: set[str] = set()
        self.raised: dict[str, BaseException] = {}
        # The steps whose last call was not made, because we refused it, and those whose last call was `harmless`.
        self.refused: set[str] = set()
        self.harmless: set[str] = set()
        # The exceptions of calls that were refused before they became a step, such as one with a bad name.
        self.mistakes: list[BaseException] = []
        # The step that the attempt could not get past, how the attempt must end, and what its client is told.
        self.halted_at: str | None = None
        self.halt: Ending | None = None
        self.halt_code: Decision = "outcome_unknown"
        # An ending that waits for the active steps.
        self.deferred: Ending | None = None
        self.changed = asyncio.Event()

    def excuse_what_was_caught(self) -> None:
        """The handler reports success, so it answers for the exceptions that it caught itself."""
        being_handled = sys.exception()
        if being_handled is None or not left_the_app(being_handled):
            self.accounted.update(name for name, error in self.raised.items() if not left_the_app(error))

    def has_left_work(self) -> bool:
        """Whether the handler wanted a step that did not happen, and did not itself decide to do without it.

        No record lists such a step. An exception handler's 400 would otherwise close an order that has no charge.
        """
        escaped = {name for name in self.harmless if left_the_app(self.raised[name])}
        return not (self.refused | escaped) <= self.accounted or any(map(left_the_app, self.mistakes))

    def enclosing_step(self) -> str | None:
        """The step of this attempt that the calling code is a part of."""
        inside = inside_step.get()
        return inside[1] if inside is not None and inside[0] is self and inside[1] in self.active else None

    async def until_idle(self) -> None:
        """Wait until no step runs. A step's own code doesn't wait, because it would wait for itself."""
        while self.active and self.enclosing_step() is None:
            await self.next_change()

    async def next_change(self) -> None:
        """Wait until some step ends."""
        self.changed.clear()
        await self.changed.wait()
