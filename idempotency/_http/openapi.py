from typing import Any

from idempotency._http.settings import Settings


def describe(app: Any, settings: Settings) -> None:
    """Make the app's OpenAPI schema show what the middleware does."""
