"""Threads of our own, so that a request never waits behind what the app has put in asyncio's default executor."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(8, "idempotency")


if hasattr(os, "register_at_fork"):  # A child inherits the pool without its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


async def in_thread(function: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """Run a short piece of our own work, such as compression, off the event loop. It is not for the app's code."""
    try:
        work = asyncio.get_running_loop().run_in_executor(_pool(), function, *args)
    except RuntimeError:  # Executors stop when the main thread ends, but a guard's thread goes on.
        return function(*args)
    return await work
