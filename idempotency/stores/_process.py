"""What a store needs from its process: threads that the app can't use up, and notice of a fork."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_fork_handlers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


async def in_own_thread(function: Callable[[], T]) -> T:
    """For rare blocking calls. asyncio's default executor belongs to the app, which may have filled it."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="idempotency-store", daemon=True).start()
    return await asyncio.wrap_future(result)


def after_fork(owner: T, handler: Callable[[T], None]) -> None:
    """Call `handler(owner)` in each child process, for as long as `owner` lives."""
    _fork_handlers[owner] = handler


def _run_fork_handlers() -> None:
    for owner, handler in list(_fork_handlers.items()):
        handler(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_fork_handlers)
