"""Requests that arrive together for one operation share a trip to the store.

Without this, a burst of retries would each read the whole record, and a large response would be sent hundreds of times.
"""

import asyncio

from idempotency._core.errors import NotSentError, StoreError, UnreadableError
from idempotency._core.record import Record
from idempotency._engine.records import Seen

# What a trip brought: the record that it read, the running record of the first attempt that it began, or its error.
News = Seen | Record | StoreError | UnreadableError | None


class SharedReads:
    """`under_way` has the operations that some request is reading, each with the requests that wait for that read."""

    def __init__(self) -> None:
        self.under_way: dict[str, list[asyncio.Future[News]]] = {}

    async def join(self, name: str) -> Seen | None:
        """What another request has read, or None once no read is under way and it is the caller's turn."""
        began_after_we_came = False
        while name in self.under_way:
            waiting: asyncio.Future[News] = asyncio.get_running_loop().create_future()
            self.under_way[name].append(waiting)
            news = await waiting
            if isinstance(news, StoreError):
                raise NotSentError(str(news))
            if isinstance(news, UnreadableError):
                raise UnreadableError(str(news))
            if isinstance(news, Record):  # A running record is only ever a reason to refuse, so it needs no version.
                return Seen(b"", news, news.started)
            # An older read may predate a response that this client has already seen, unless it shows that response.
            if news is not None and (began_after_we_came or news.record.state in ("done", "declined")):
                return news
            began_after_we_came = True
        return None

    def share(self, name: str, news: News) -> None:
        """End the read that is under way."""
        for waiting in self.under_way.pop(name):
            if not waiting.done():
                waiting.set_result(news)
