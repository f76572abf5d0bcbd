"""The worker's queue of articles, in a file that outlives it."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from demo_app.database import transaction

State = Literal["queued", "done", "set_aside", "review"]

_SCHEMA = "CREATE TABLE IF NOT EXISTS items (key PRIMARY KEY, title, body, simulate, state, reason);"


@dataclass(frozen=True)
class Item:
    key: str
    title: str
    body: str
    simulate: str
    state: State
    reason: str


class Outbox:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, title: str, body: str, simulate: str = "none") -> str:
        """Queue an article. Its key is stored with it, so every try carries that key, whichever worker makes it."""
        key = str(uuid.uuid4())
        with transaction(self._path, _SCHEMA) as db:
            db.execute("INSERT INTO items VALUES (?, ?, ?, ?, 'queued', '')", (key, title, body, simulate))
        return key

    def items(self, state: State | None = None) -> list[Item]:
        with transaction(self._path, _SCHEMA) as db:
            rows = db.execute("SELECT * FROM items WHERE state = coalesce(?, state) ORDER BY rowid", (state,))
            return [Item(**row) for row in rows]

    def update(self, item: Item) -> None:
        with transaction(self._path, _SCHEMA) as db:
            db.execute(
                "UPDATE items SET state = ?, reason = ? WHERE key = ? AND state = 'queued'",
                (item.state, item.reason, item.key),
            )
