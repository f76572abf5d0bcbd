"""How a thread has work done on an event loop in another thread, and waits for it.

`asyncio.run_coroutine_threadsafe` does the same with two chained futures and a condition, at a higher cost. It also
lets the work go on when the wait is interrupted, and under gevent its wait can't be ended from another thread.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# An event loop holds its tasks only weakly.
_under_way: set["Crossing[Any]"] = set()


def gevent_monkey() -> Any:
    """gevent's `monkey` module if it has turned threads into greenlets, and otherwise None."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey is not None and monkey.is_module_patched("threading") else None


class Crossing(Generic[T]):
    """One piece of work. It runs with a copy of the calling thread's context variables."""

    __slots__ = ("_loop", "_task", "_wake", "_work")

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self._loop = loop
        self._work = work
        self._task: asyncio.Task[T] | None = None

    def result(self) -> T:
        """If a signal handler or a timeout interrupts the wait, the work is cancelled, as an `await` would be."""
        wait, self._wake = _greenlet_signal() if gevent_monkey() else _thread_signal()
        try:
            self._loop.call_soon_threadsafe(self._start)
            wait()
        except BaseException:
            if self._loop.is_closed():
                self._work.close()
            else:
                self._loop.call_soon_threadsafe(self._cancel)
            raise
        assert self._task is not None
        return self._task.result()

    def _start(self) -> None:
        _under_way.add(self)
        self._task = self._loop.create_task(self._work)
        self._task.add_done_callback(self._ended)

    def _cancel(self) -> None:
        if self._task is None:
            self._work.close()
        else:
            self._task.cancel()

    def _ended(self, task: asyncio.Task[T]) -> None:
        _under_way.discard(self)
        self._wake()


def _thread_signal() -> tuple[Callable[[], object], Callable[[], object]]:
    """A function that waits, and one that ends the wait from any thread."""
    lock = threading.Lock()
    lock.acquire()
    return lock.acquire, lock.release


def _greenlet_signal() -> tuple[Callable[[], object], Callable[[], object]]:
    """The same for a greenlet, whose wait must let the others run."""
    hub = sys.modules["gevent"].get_hub()
    waiter, watcher = sys.modules["gevent.hub"].Waiter(hub), hub.loop.async_()
    watcher.start(waiter.switch, None)

    def wait() -> None:
        try:
            waiter.get()
        finally:
            watcher.close()

    def wake() -> None:
        if watcher.active:
            watcher.send()

    return wait, wake
