"""The rules about receipts, as pure functions. docs/storage.md describes the stored form.

A receipt is a row that a step commits in the app's own database, in the transaction that holds its effect. So the row
exists exactly when the effect does, whatever has become of the operation's record.
"""

from hashlib import sha256
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from idempotency._core import sameness
from idempotency._core.identity import derived_key
from idempotency._core.record import Record


class Receipt(Struct, frozen=True, kw_only=True, gc=False):
    """The fields are the table's columns. `result` is None until the function has returned, and after erasure.

    Digests are in hex, so that every value is ASCII text, which every driver and character set keeps intact.
    """

    operation: str
    step: str
    caller: str | None
    fingerprint: str
    meaning: str
    credentials: str
    identity: str | None
    expires: int
    result: str | None = None


def blank(operation: str, step: str, running: Record, now: int) -> Receipt:
    """The receipt that a step inserts before it calls its function."""
    caller = running.caller
    return Receipt(
        operation=operation,
        # Names are stored as digests, because MySQL compares text without regard to case, accents or trailing spaces.
        step=derived_key(operation, step),
        caller=None if caller is None else sha256(caller.encode("utf-8", "surrogatepass")).hexdigest(),
        fingerprint=running.fingerprint.hex(),
        meaning=running.meaning.hex(),
        credentials=running.credentials.hex(),
        identity=None if running.identity is None else running.identity.hex(),
        expires=now + running.terms.ttl,
    )


def is_from_an_earlier_use(receipt: Receipt, running: Record) -> bool:
    """Whether the receipt had expired when this operation began, so that its key has been used anew.

    The present time plays no part. An operation that stays open for months is still answered by its own receipts.
    """
    return receipt.expires <= running.created


def mismatch(receipt: Receipt, running: Record) -> Literal["credential_mismatch", "payload_mismatch"] | None:
    """Why the receipt may not answer this attempt, by the rule that a record would apply. None if it may."""
    original = replace(
        running,
        fingerprint=bytes.fromhex(receipt.fingerprint),
        meaning=bytes.fromhex(receipt.meaning),
        credentials=bytes.fromhex(receipt.credentials),
        identity=None if receipt.identity is None else bytes.fromhex(receipt.identity),
    )
    if not sameness.same_caller(original, running):
        return "credential_mismatch"
    return None if sameness.same_request(original, running) else "payload_mismatch"
