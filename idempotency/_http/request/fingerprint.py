"""A digest of what a request means. It is part of the stored format: docs/storage.md defines it.

Wherever meaning is in doubt we fall back to the bytes. That can refuse a retry, but never replays the wrong answer.

A body has two forms. The *released* form is the one that the first release computed, and may never change. The *plain*
form also disregards the spelling of numbers, a byte order mark and compression. For most bodies they are the same.
"""

import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from operator import itemgetter
from urllib.parse import unquote_to_bytes

from idempotency._core.identity import digest
from idempotency._core.policy import MIB
from idempotency._http.request import canonical_json
from idempotency._http.request.compression import Inflated
from idempotency._http.request.multipart import digest_of_parts

MAX_PARSED = MIB
MAX_FIELDS = 10_000

# The released form of a body, and its plain form.
Forms = tuple[bytes, bytes]

_BOUNDARY = re.compile(rb';\s*boundary\s*=\s*(?:"([^"]{1,200})"|([^\s;"]{1,200}))\s*(?:;|$)', re.IGNORECASE)
_SLICE = re.compile(rb".{1,16384}[^%]*", re.DOTALL)


def fingerprint(method: str, path: str, query: bytes, body: bytes) -> bytes:
    """`body` is one of the forms that the functions below return."""
    head = f"{method} {path}".encode("utf-8", "surrogatepass")
    query = query and _fields(query)
    return digest(b"%d:%b%d:%b%b" % (len(head), head, len(query), query, body))


def fingerprints(method: str, path: str, query: bytes, forms: Forms) -> tuple[bytes, bytes]:
    """A record's `fingerprint` and `meaning`. The second is empty where it would be the same as the first."""
    released, plain = forms
    meaning = b"" if plain == released else fingerprint(method, path, query, plain)
    return fingerprint(method, path, query, released), meaning


def is_parsed(content_type: bytes) -> bool:
    return _kind(content_type) in ("json", "form")


def as_sent(method: str, path: str, query: bytes, content_type: bytes, content_encoding: bytes, body: bytes) -> bytes:
    """A digest of everything that the fingerprints are made from, byte for byte."""
    parts = f"{method} {path}".encode("utf-8", "surrogatepass"), query, content_type, content_encoding
    return digest(b"".join([*(b"%d:%b" % (len(part), part) for part in parts), body]))


def small_body(content_type: bytes, body: bytes) -> Forms:
    """The forms of a body of up to MAX_PARSED bytes."""
    kind = _kind(content_type) if body else "bytes"
    if kind == "json" and (spellings := canonical_json.spellings(body.removeprefix(BOM_UTF8))):
        as_written, by_value = spellings
        plain = b"j" + by_value
        if body.startswith(BOM_UTF8):
            return _bytes([body]), plain
        return plain if as_written is by_value else b"j" + as_written, plain
    if kind == "form" and body.count(b"&") < MAX_FIELDS:
        form = b"f" + _fields(body)
        return form, form
    return large_body(content_type, [body]) if kind == "multipart" else (_bytes([body]),) * 2


def large_body(content_type: bytes, chunks: Iterable[bytes]) -> Forms:
    """The forms of a body of any size, of which only a multipart is parsed. `chunks` may be read twice."""
    boundary = _kind(content_type) == "multipart" and _BOUNDARY.search(content_type)
    parts = boundary and digest_of_parts(boundary[1] or boundary[2], chunks, b"form-data" in content_type.lower())
    form = b"m" + parts if parts else _bytes(chunks)
    return form, form


def compressed_body(content_type: bytes, inflated: Inflated) -> bytes | None:
    """The plain form of a compressed body, or None if it is damaged or inflates past the limit."""
    try:
        start = bytearray()
        for chunk in inflated:
            start += chunk
            if len(start) > MAX_PARSED:
                return large_body(content_type, inflated)[1]
        return small_body(content_type, bytes(start))[1]
    except zlib.error:
        return None


def chosen_body(chosen: bytes) -> Forms:
    """The forms of what `Policy.fingerprint` returned."""
    form = b"c" + chosen
    return form, form


def _bytes(chunks: Iterable[bytes]) -> bytes:
    context = sha256()
    for chunk in chunks:
        context.update(chunk)
    return b"b" + context.digest()


@lru_cache(maxsize=64)
def _kind(content_type: bytes) -> str:
    media = content_type.partition(b";")[0].strip().lower()
    if media == b"application/json" or media.endswith(b"+json"):
        return "json"
    if media == b"application/x-www-form-urlencoded":
        return "form"
    return "multipart" if media.startswith(b"multipart/") else "bytes"


def _fields(encoded: bytes) -> bytes:
    fields = []
    for field in encoded.replace(b"+", b" ").split(b"&"):
        if field:
            name, equals, value = field.partition(b"=")
            if b"%" in field:
                name, value = _unquote(name), _unquote(value)
            fields.append((name, equals + value))
    fields.sort(key=itemgetter(0))
    return b"".join(b"%d:%b%d:%b" % (len(name), name, len(value), value) for name, value in fields)


def _unquote(text: bytes) -> bytes:
    # In slices that split no escape, because unquoting takes sixty times the memory of its input.
    return b"".join(unquote_to_bytes(piece[0]) for piece in _SLICE.finditer(text))
