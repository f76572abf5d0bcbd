"""Where a handler's code runs: on an event loop, or in a thread of its own.

A run belongs to its event loop, and the app's functions belong where the handler is. Code that needs both is written
once, as a coroutine that is given a `Place`. In a thread that coroutine never suspends, so `InThread.drive` can run it.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from idempotency._engine.crossing import Crossing

T = TypeVar("T")


class Place:
    """For an `async def` handler."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call one of the app's functions, and await its answer if that is awaitable."""
        answer = function(*args)
        return await answer if inspect.isawaitable(answer) else answer

    async def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio.get_running_loop() is self._loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function on the run's loop, ahead of whatever this handler sends there next."""
        if _running_loop() is self._loop:
            function(*args)
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, *args)


class InThread(Place):
    """For a `def` handler."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        if _running_loop() is loop:
            raise RuntimeError(
                "op.sync would block the event loop that it needs. In `async def` code, use `await op.step(...)` or "
                "`await op.note(...)`."
            )
        super().__init__(loop)

    def drive(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            work.send(None)
        except StopIteration as stop:
            result: T = stop.value
            return result
        except RuntimeError as error:
            # Python wraps a StopIteration that leaves a coroutine, but the app's function is not in one of its own.
            if isinstance(error.__cause__, StopIteration) and error.args == ("coroutine raised StopIteration",):
                raise error.__cause__ from None
            raise
        raise AssertionError("Work for a thread must await nothing but its Place.")

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        answer = function(*args)
        return await self.on_loop(_awaited(answer)) if inspect.isawaitable(answer) else answer

    async def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return Crossing(self._loop, work).result()


async def _awaited(answer: Awaitable[T]) -> T:
    return await answer


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
