"""The names of operations. They are part of the stored format: a change here makes old retries run again."""

from hashlib import sha256
from uuid import UUID


def operation_id(prefix: str, caller: str | None, endpoint: str, key: str) -> str:
    """`endpoint` is the method and path for a key that `Policy.key` found, and empty for one from the header."""
    caller = caller or ""
    text = f"{len(prefix)}:{prefix}{len(caller)}:{caller}{len(endpoint)}:{endpoint}{key}"
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def derived_key(operation: str, name: str) -> str:
    # Some providers accept only keys that look like a version 4 UUID.
    return str(UUID(bytes=sha256(f"{operation}:{name}".encode()).digest()[:16], version=4))
