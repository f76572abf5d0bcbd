"""Whether a request comes from the same caller as a record, and asks for the same thing.

A record has two digests for each question. `credentials` and `fingerprint` are computed as the first release computed
them, so that its workers and ours recognise each other's records. `identity` and `meaning` follow today's rules, and
hold a digest only where those rules give another one.

The two questions are not alike. Today's rules for requests only add spellings, so a match of either digest is enough.
Today's rules for callers also tell apart people whom the first release confused, so `identity` overrules `credentials`.
"""

from msgspec.structs import replace

from idempotency._core.record import Record

# Two values of `identity` that are not digests: it is the same as `credentials`, or nothing identifies the caller.
AS_CREDENTIALS = b""
NOBODY = b"-"


def same_caller(record: Record, claim: Record) -> bool:
    """Whether the request that makes `claim` may be shown what `record` holds."""
    # Without an identity, the first release wrote the record, and left no trace of what it ignored. Refusing would
    # break honest retries that span an upgrade, and would hide nothing, since its own workers answer this request.
    if record.credentials == claim.credentials and record.identity in (None, claim.identity):
        return True
    return identity_of(record) == identity_of(claim)


def same_request(record: Record, claim: Record) -> bool:
    """Whether `claim` has the method, path, query and body of `record`, however they are spelled."""
    return record.fingerprint == claim.fingerprint or meaning_of(record) == meaning_of(claim)


def meaning_of(record: Record) -> bytes:
    """The digest of the request by today's rules."""
    return record.meaning or record.fingerprint


def identity_of(record: Record) -> bytes:
    """The digest of the caller's credentials by today's rules, or NOBODY."""
    return record.identity or record.credentials or NOBODY


def bound_to(record: Record, claim: Record) -> Record:
    """`record`, with the second digests that it lacks taken from a claim that matches it and is about to run.

    The response of that run is then kept from other callers, although the first release began the record.
    """
    if record.identity is None and claim.identity is not None:
        as_credentials = identity_of(claim) == identity_of(record)
        record = replace(record, identity=AS_CREDENTIALS if as_credentials else identity_of(claim))
    if not record.meaning and record.fingerprint == claim.fingerprint:
        record = replace(record, meaning=claim.meaning)
    return record
