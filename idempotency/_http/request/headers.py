"""The headers of a request that we need, found in one pass: the key, the credentials and a few more."""

from collections.abc import Iterable

from idempotency._cases import redelivery
from idempotency._core.record import Headers
from idempotency._core.sameness import AS_CREDENTIALS, NOBODY
from idempotency._http.request import credentials

TICKET = redelivery.HEADER.encode()

_WANTED = frozenset(
    (
        b"accept-encoding",
        b"content-encoding",
        b"content-length",
        b"content-type",
        b"cookie",
        b"host",
        b"traceparent",
        TICKET,
    )
)
_KEY, _OTHER = b"(key)", b""
# A credential by the rules of both the first release and today, or by only one of them.
_CREDENTIAL, _FORMER_CREDENTIAL, _NEW_CREDENTIAL = b"(credential)", b"(former credential)", b"(new credential)"


class Roles(dict[bytes, bytes]):
    """What each header name means to us, worked out once."""

    def __init__(self, key_header: bytes) -> None:
        self._key_header = key_header

    def __missing__(self, name: bytes) -> bytes:
        lower = name.lower()
        if lower == self._key_header:
            role = _KEY
        elif lower in _WANTED:
            role = lower
        elif credentials.identifies(lower):
            role = _CREDENTIAL if credentials.counted_by_release(lower) else _NEW_CREDENTIAL
        else:
            role = _FORMER_CREDENTIAL if credentials.counted_by_release(lower) else _OTHER
        if len(self) < 1000 and len(name) < 100:  # Clients choose the names.
            self[name] = role
        return role


class RequestHeaders:
    """`keys` holds the lines of the key header, and `found` the other headers that we need, by lower-case name."""

    __slots__ = ("_credentials", "_disputed", "found", "keys")

    def __init__(self, headers: Iterable[tuple[bytes, bytes]], roles: Roles) -> None:
        self.keys: list[bytes] = []
        self.found: dict[bytes, bytes] = {}
        self._credentials: Headers = []
        self._disputed: list[tuple[bytes, tuple[bytes, bytes]]] = []
        found = self.found
        for name, value in headers:
            role = roles[name]
            if role is _OTHER:
                continue
            if role is _KEY:
                self.keys.append(value)
            elif role is _CREDENTIAL:
                self._credentials.append((name.lower(), value.strip()))
            elif role is _FORMER_CREDENTIAL or role is _NEW_CREDENTIAL:
                self._disputed.append((role, (name.lower(), value.strip())))
            elif role in found:
                found[role] += (b";" if role == b"cookie" else b",") + value
            else:
                found[role] = value

    def digests(self, operation: str) -> tuple[bytes, bytes]:
        """A record's `credentials` and `identity`."""
        if not self._disputed and b"cookie" not in self.found:
            return credentials.digest_of(self._credentials, operation) if self._credentials else b"", AS_CREDENTIALS

        cookies = credentials.cookies_in(self.found.get(b"cookie", b""))
        former = self._credentials_and(_FORMER_CREDENTIAL) or cookies
        released = credentials.digest_of(former, operation) if former or b"cookie" in self.found else b""
        identifying = self._identifying(cookies)
        if not identifying:
            return released, NOBODY if released else AS_CREDENTIALS
        return released, AS_CREDENTIALS if identifying == former else credentials.digest_of(identifying, operation)

    def credential_names(self) -> list[str]:
        """The names of the headers and cookies that count as this request's credentials."""
        return credentials.names_of(self._identifying(credentials.cookies_in(self.found.get(b"cookie", b""))))

    def _identifying(self, cookies: Headers) -> Headers:
        headers = self._credentials_and(_NEW_CREDENTIAL)
        return headers + credentials.identifying_cookies(cookies, headers)

    def _credentials_and(self, wanted: bytes) -> Headers:
        return self._credentials + [header for role, header in self._disputed if role is wanted]
