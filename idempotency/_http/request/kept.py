"""What of a request is kept for redelivery."""

import re
from urllib.parse import quote, unquote_to_bytes

from starlette.types import Scope

from idempotency._core.record import KeptRequest
from idempotency._engine.responses import HOP_BY_HOP
from idempotency._http.request.credentials import counted_by_release
from idempotency._http.request.headers import TICKET

_SECRET_HEADER = re.compile(rb"^cookie$|secret|passw|credential|jwt|assertion|oidc|saml|bearer|ticket|cert|[cx]srf")
_SECRET_FIELD = re.compile(rb"auth(?!or(?!i))|token|secret|passw|credential|jwt|session|signature|^sig$|key$")
# These describe the first delivery, not the request. Referer can hold a token too.
_OF_THE_DELIVERY = HOP_BY_HOP | {b"host", b"content-length", b"expect", b"accept-encoding", b"referer", TICKET}
_OF_A_PROXY = re.compile(rb"^x-(forwarded|original|envoy)-|^forwarded$|^x-real-ip$")


def keep(scope: Scope, body: bytes, key_header: bytes) -> KeptRequest:
    headers, withheld = [], []
    for name, value in scope["headers"]:
        name = name.lower()
        if name != key_header and (counted_by_release(name) or _SECRET_HEADER.search(name)):
            withheld.append(name.decode("latin-1"))
        elif name not in _OF_THE_DELIVERY and not _OF_A_PROXY.search(name):
            headers.append((name, value))

    fields = []
    for field in filter(None, scope.get("query_string", b"").split(b"&")):
        name = field.partition(b"=")[0]
        if _SECRET_FIELD.search(unquote_to_bytes(name).lower()):
            withheld.append("?" + name.decode("latin-1"))
        else:
            fields.append(field)

    # The operator names the API's base URL, so the path is kept from below the server's root.
    root = quote(scope.get("app_root_path", scope.get("root_path", ""))).encode()
    path: bytes = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    if path.startswith(root + b"/"):
        path = path[len(root) :]
    return KeptRequest(path + b"?" + b"&".join(fields) if fields else path, headers, body, withheld)
