"""Which headers and cookies say whose request this is, for an app that has no `caller`.

Names are all that we have to go by. Counting a name in vain refuses a retry, and missing one gives a person's response
to somebody else, so a name counts wherever there is doubt.

A record has two digests. `credentials` follows the rules of the first release and may never change, because workers of
that release compare it. `identity` follows today's rules. `_core/sameness.py` says which of them decides.
"""

import re
from operator import itemgetter

from idempotency._core.identity import digest
from idempotency._core.record import Headers

_RELEASED = re.compile(rb"auth|token|key|user|tenant|account|session")
_NOT_RELEASED = re.compile(rb"^user-agent$|[cx]srf")

# These phrases are taken out of a header's name before it is judged. They describe the software or the connection,
# or they are made anew for each try.
_IMPERSONAL = re.compile(
    rb"user-?agent|user-ip\b|^sec-fetch-(?:user|site)$|^x-goog-api-client$|^x-aws-waf-token$"
    rb"|(?:[cx]srf|captcha|turnstile|antiforgery|request-?verification)(?:-enterprise|-v\d)?(?:-?token)?"
)
_SECRET = (
    rb"auth|token|key|user|tenant|account|session|secret|passw|credential|jwt|assertion|oidc|saml|bearer|ticket"
    rb"|principal|identity|login|logged|e-?mail|impersonat|behalf|cert"
)
# Whom a request acts as, or for.
_PARTY = (
    rb"org|organi[sz]ation|workspace|company|customer|merchant|business|enterprise|partner|vendor|seller|team|project"
    rb"|group|shop|store|site|brand|realm|namespace|space|subscription|subscriber|consumer|member|owner|actor|caller"
    rb"|subject|sub|profile|person|employee|entity|division|branch|role|scope|sudo|act-as|acting-as|run-as|uid|sid|upn"
)
_OF_ONE_TRY = rb"ip|version|time|timestamp|date|nonce|signature|hmac|request|trace|correlation|retry|attempt"
_IDENTIFIES = re.compile(
    rb"%b|\b(?:current|active|selected)?(?:%b)s?(?:id|uuid|slug|name|code)?\b(?!-(?:%b)\b)"
    % (_SECRET, _PARTY, _OF_ONE_TRY)
    # Most headers with these words describe software, so they count only as a name or an id.
    + rb"|\b(?:client|app|application|device)(?:-?(?:id|uuid|name|code|serial|fingerprint)\b|$)|\b[dc]n$"
)

# Cookies of analytics, load balancers, bot filters and CSRF protection. Each pattern must match a whole name, because
# the same vendors also set cookies that do identify a person, such as AWSELBAuthSessionCookie and CF_Authorization.
_IMPERSONAL_COOKIE = re.compile(
    rb"_ga|_ga_[A-Z0-9]+|_gid|_gat|_ga[ct]_(?:gtag_)?(?:UA|G|gb)[-_][-_A-Z0-9]+|_gcl_[a-z]{2}|__utm[abctvz]|__gads|__gpi"
    rb"|_fb[pc]|_clck|_clsk|_uet[sv]id|_ttp|_hjSession(?:User)?_\d+|_pk_(?:id|ses|ref)\.[.\w]+|_dd_s|ai_session|ai_user"
    rb"|__hs(?:tc|sc|src)|hubspotutk|ajs_anonymous_id|mp_[0-9a-f]+_mixpanel|ph_\w+_posthog|AMP_(?:MKTG_)?[0-9a-f]{10}"
    rb"|__stripe_[ms]id|OptanonConsent|OptanonAlertBoxClosed|CookieConsent"
    rb"|AWSALB(?:TG)?(?:CORS)?|AWSALBAPP-\d|AWSELB(?:CORS)?|GCI?LB|ARRAffinity(?:SameSite)?|ASLBSA(?:CORS)?"
    rb"|ApplicationGatewayAffinity(?:CORS)?|INGRESSCOOKIE|SERVERID|ROUTEID|BIGipServer\S*|heroku-session-affinity"
    rb"|__cf_bm|__cflb|__cfruid|_cfuvid|cf_clearance|aws-waf-token|ak_bmsc|bm_s[vz]|bm_mi|_abck|datadome"
    rb"|(?:incap_ses|visid_incap|nlbi)_[_\d]+|_GRECAPTCHA"
    rb"|(?:__Host-|__Secure-)?(?i:(?:x-|_)?[cx]srf(?:[-_]?token)?)"
)
# Some parsers also end a cookie at one of these, and would find a session in what follows.
_HIDES_A_COOKIE = re.compile(rb'[\s,"]')
_SESSION_COOKIE = re.compile(rb"sess|sid|id$|remember|cookie|^__host-|^__secure-")
_SHORTEST_SECRET = 8
_NOT_A_LETTER = re.compile(rb"[^a-z0-9]+")


def counted_by_release(name: bytes) -> bool:
    """Whether the first release took the header of this lower-case name for a credential."""
    return bool(_RELEASED.search(name)) and not _NOT_RELEASED.search(name)


def identifies(name: bytes) -> bool:
    """Whether the header of this lower-case name may say whose request it is."""
    return bool(_IDENTIFIES.search(_IMPERSONAL.sub(b"-", _NOT_A_LETTER.sub(b"-", name))))


def cookies_in(line: bytes) -> Headers:
    """Each cookie, under the name that it has in a digest."""
    crumbs = (crumb.strip().partition(b"=") for crumb in line.split(b";"))
    return [(b"cookie " + name, value) for name, equals, value in crumbs if name or equals]


def identifying_cookies(cookies: Headers, headers: Headers) -> Headers:
    """Those of `cookies` that may say whose request it is, beside these identifying headers."""
    # An API key, a tenant's id or a Basic password is often shared by many people, whom only a cookie tells apart.
    has_bearer = any(name == b"authorization" and value[:7].lower() == b"bearer " for name, value in headers)
    return [each for each in cookies if _may_identify(each[0].removeprefix(b"cookie "), each[1], has_bearer)]


def _may_identify(name: bytes, value: bytes, has_bearer: bool) -> bool:
    if _IMPERSONAL_COOKIE.fullmatch(name):
        return bool(_HIDES_A_COOKIE.search(value))
    if has_bearer and 0 < len(value) < _SHORTEST_SECRET:  # A preference, unless its name says otherwise.
        return bool(_SESSION_COOKIE.search(name.lower())) or identifies(name.lower())
    return True


def digest_of(credentials: Headers, operation: str) -> bytes:
    """Salted with the operation, so that records don't show who shares a password."""
    fields = [operation.encode()]
    for name, value in sorted(credentials, key=itemgetter(0)) if len(credentials) > 1 else credentials:
        if name == b"authorization" and len(words := value.split(None, 1)) == 2:
            value = words[0].lower() + b" " + words[1]
        fields.append(b"%d:%b%d:%b" % (len(name), name, len(value), value))
    return digest(b"".join(fields))


def names_of(credentials: Headers) -> list[str]:
    """The names, for a log. A cookie without a value is left out, because what looks like its name may be a secret."""
    names = {name[:60].decode("latin-1") for name, value in credentials if value.strip(b"=")}
    return sorted(names)[:20]
