from typing import Annotated

from fastapi import Depends, Header, HTTPException, Request

from idempotency import recovering

_TENANTS = {"acme-1": "acme", "acme-2": "acme", "globex-1": "globex", "initech-1": "initech"}
_SUSPENDED = {"initech"}
_HELP = "`acme-1` and `acme-2` are one tenant's. `globex-1` is another's. The tenant of `initech-1` is suspended."


# The default is there so that the demo works without signing in. A real API has none.
async def current_tenant(
    request: Request, api_key: Annotated[str, Header(alias="X-Api-Key", description=_HELP)] = "acme-1"
) -> str:
    # A recovery run has no API key. It acts as the tenant whose operation it finishes.
    tenant = case.caller if (case := recovering(request)) else _TENANTS.get(api_key)
    if tenant is None:
        raise HTTPException(401, f"Unknown X-Api-Key. The demo has {', '.join(_TENANTS)}.")
    if tenant in _SUSPENDED:
        raise HTTPException(403, "This account is suspended.")
    return tenant


Tenant = Annotated[str, Depends(current_tenant)]
