"""Requests that arrive together for one operation share a trip to the store.

Without this, a burst of retries would each read the whole record, and a large response would be sent hundreds of times.
"""

import asyncio

from idempotency._core.errors import NotSentError, StoreError
from idempotency._engine.records import Seen


class SharedReads:
    """`under_way` has the operations that some request is reading, each with the requests that wait for that read."""

    def __init__(self) -> None:
        self.under_way: dict[str, list[asyncio.Future[Seen | StoreError | None]]] = {}

    async def join(self, name: str) -> Seen | None:
        """What another request has read, or None once no read is under way and it is the caller's turn."""
        began_after_we_came = False
        while name in self.under_way:
            self.under_way[name].append(news := asyncio.get_running_loop().create_future())
            found: Seen | StoreError | None = await news
            if isinstance(found, StoreError):
                raise NotSentError(str(found))
            # An older read may predate a response that this client has already seen, unless it shows that response.
            if found is not None and (began_after_we_came or found.record.state in ("done", "declined")):
                return found
            began_after_we_came = True
        return None

    def share(self, name: str, found: Seen | StoreError | None) -> None:
        """End the read that is under way."""
        for news in self.under_way.pop(name):
            if not news.done():
                news.set_result(found)
