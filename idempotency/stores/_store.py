from idempotency.stores._backend import Backend


class Store:
    """A place for records. Get one from `open_store`, and pass it to the middleware or to `Cases`."""

    def __init__(self, _backend: Backend, /) -> None:
        self._backend = _backend

    async def aclose(self) -> None:
        """Let go of connections. The store opens them again if it is used afterwards."""
        await self._backend.aclose()


def backend_in(store: Store) -> Backend:
    return store._backend
