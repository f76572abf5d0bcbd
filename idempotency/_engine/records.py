"""Between records and the bytes that a store holds."""

import os

from idempotency._core import record as format_
from idempotency._core import transitions
from idempotency._core.errors import UnreadableError
from idempotency._core.record import Record
from idempotency.stores._backend import KEEP, VERSION_BYTES, Backend, Entry, Write

_ENCRYPTED = b"\x02"


def to_write(
    store: Backend, name: str, record: Record, now: int, version: bytes = b"", *, keep_ttl: bool = False
) -> Write:
    data = format_.encode(record)
    if store.cipher is not None:
        data = _ENCRYPTED + store.cipher.seal(name, data)
    ttl, due = transitions.lifetime(record, now)
    return Write(version or os.urandom(VERSION_BYTES), data, KEEP if keep_ttl else ttl, due)


def from_entry(store: Backend, name: str, entry: Entry) -> Record:
    data = entry.data
    if data.startswith(_ENCRYPTED):
        if store.cipher is None:
            raise UnreadableError("it is encrypted, and no encryption_keys are set")
        data = store.cipher.open(name, data[1:])
    return transitions.observe(format_.decode(data), entry.written, entry.now)
