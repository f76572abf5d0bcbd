"""The names of operations. They are part of the stored format: a change here makes old retries run again."""

from hashlib import sha256
from uuid import UUID

# What a guarded call's record has in the place of an HTTP method. Its path is the guard's name.
CALL = "CALL"

# Copying a context costs less than having OpenSSL look the algorithm up again.
_new_sha256 = sha256().copy


def digest(data: bytes) -> bytes:
    context = _new_sha256()
    context.update(data)
    return context.digest()[:16]


def operation_id(prefix: str, caller: str | None, endpoint: str, key: str) -> str:
    """`endpoint` is the method and path for a key that `Policy.key` found, and empty for one from the header."""
    caller = caller or ""
    text = f"{len(prefix)}:{prefix}{len(caller)}:{caller}{len(endpoint)}:{endpoint}{key}"
    return digest(text.encode("utf-8", "surrogatepass")).hex()


def guard_space(name: str) -> str:
    """The `endpoint` of a guarded call. It has no space in it, so no request can have the same."""
    return f"guard:{name}"


def derived_key(operation: str, name: str) -> str:
    # Some providers accept only keys that look like a version 4 UUID.
    return str(UUID(bytes=digest(f"{operation}:{name}".encode()), version=4))
