"""The order in which bodies are parsed off the event loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    """Lets one body be parsed at a time, because several threads that want the GIL would starve the event loop.

    The smallest body goes first. So that a large one is not passed over for ever, the body that has waited longest
    goes next once as many bytes have overtaken it as it has itself.
    """

    def __init__(self) -> None:
        self._taken = False
        self._waiting: dict[asyncio.Future[None], int] = {}  # Sizes, in the order of arrival.
        self._overtaken_by = 0

    @asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        if self._taken:
            await self._wait(size)
        self._taken = True
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, size: int) -> None:
        called = asyncio.get_running_loop().create_future()
        self._waiting[called] = size
        try:
            await called
        except asyncio.CancelledError:
            self._waiting.pop(called, None)
            if not called.cancelled():  # The turn came in the same moment.
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            chosen = oldest = next(iter(self._waiting))
            if self._overtaken_by < self._waiting[oldest]:
                chosen = min(self._waiting, key=self._waiting.__getitem__)
            size = self._waiting.pop(chosen)
            self._overtaken_by = 0 if chosen is oldest else self._overtaken_by + size
            if not chosen.cancelled():
                chosen.set_result(None)
                return
        self._taken = False
