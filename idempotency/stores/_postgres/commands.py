"""Commands on single records, and one call of the procedure that applies a batch of them.

schema.sql explains the procedure's arguments and replies.
"""

import time
from collections.abc import Sequence
from typing import Final, Literal

from msgspec import Struct

from idempotency.stores._backend import VERSION_BYTES, Entry
from idempotency.stores._postgres import schema
from idempotency.stores._postgres.connection import Connection

LATER: Final = "later"
"""In place of a reply: the command did nothing, and must be sent again."""

Reply = int | Entry | Literal["later"] | None

_PURGE_EVERY = 1.0
# More than a batch can create, so that purging keeps up with any load.
_PURGE_ROWS = 256
MAX_BATCH = 128
_DATA_AT = 17 + VERSION_BYTES


class Command(Struct, frozen=True, gc=False):
    kind: Literal["c", "r", "d", "g", "v"]
    name: str
    expected: bytes | None = None
    version: bytes | None = None
    data: bytes | None = None
    ttl: int | None = None
    due: int | None = None


class Procedure:
    """Calls the procedure for one store. About once a second, a batch that writes also deletes expired rows."""

    def __init__(self, prefix: str, timeout: float) -> None:
        self._prefix = prefix
        self._timeout_ms = int(timeout * 1000)
        self._purge_at = 0.0

    async def apply(self, connection: Connection, commands: Sequence[Command]) -> list[Reply]:
        """One reply for each command. The commands must be sorted by name, which is what rules out deadlocks."""
        purge = (now := time.monotonic()) >= self._purge_at
        if purge:
            self._purge_at = now + _PURGE_EVERY
        procedure = schema.qualified(connection.schema, schema.PROCEDURE)
        [(replies, purged)] = await connection.execute(
            f"CALL {procedure}($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, NULL, NULL)",
            ("text", connection.schema),
            ("text", self._prefix),
            ("bigint", self._timeout_ms),
            ("bigint", _PURGE_ROWS if purge else 0),
            ("text", "".join([command.kind for command in commands])),
            ("text", [command.name for command in commands]),
            ("bytea", [command.expected for command in commands]),
            ("bytea", [command.version for command in commands]),
            ("bytea", [command.data for command in commands]),
            ("bigint", [command.ttl for command in commands]),
            ("bigint", [command.due for command in commands]),
        )
        # The next batch tries again if this one wrote nothing, or may have left expired rows behind.
        if purge and purged in (None, _PURGE_ROWS):
            self._purge_at = 0
        return _decode(replies)


def _decode(replies: list[bytes]) -> list[Reply]:
    decoded: list[Reply] = []
    data = b""
    for reply in replies:
        letter, now = reply[:1], int.from_bytes(reply[1:9])
        if letter == b"w":
            decoded.append(now)
        elif letter in (b"e", b"s"):
            data = reply[_DATA_AT:] if letter == b"e" else data
            decoded.append(Entry(reply[17:_DATA_AT], data, int.from_bytes(reply[9:17]), now))
        else:
            decoded.append(LATER if letter == b"l" else None)
    return decoded
