"""One ordered page of due records, from an index that is split into shards."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from idempotency.stores._backend import Due

Read = Callable[[str, Due | None, int], Awaitable[list[Due]]]

_MOST_PER_READ = 1000


async def merge_shards(read: Read, shards: Sequence[str], limit: int | None, after: Due | None) -> list[Due]:
    """The first `limit` places of all shards. `read(shard, after, count)` gives the next places of one shard.

    Names are spread evenly, so each shard is first asked for a little more than its share of the page. Only the
    shards that may hold more of the page are asked again, each time for twice as many.
    """
    count = _MOST_PER_READ if limit is None else min(limit, 2 * limit // len(shards) + 2, _MOST_PER_READ)
    cursors: dict[str, Due | None] = dict.fromkeys(shards, after) if count else {}
    page: list[Due] = []
    while cursors:
        replies = await asyncio.gather(*(read(shard, cursor, count) for shard, cursor in cursors.items()))
        # A record that was rewritten between two reads can come twice.
        by_name = {place.name: place for places in (page, *replies) for place in places}
        page = sorted(by_name.values())[:limit]
        cursors = {
            shard: places[-1]
            for shard, places in zip(cursors, replies, strict=True)
            if len(places) == count and (len(page) != limit or places[-1] < page[-1])
        }
        count = min(2 * count, _MOST_PER_READ)
    return page
