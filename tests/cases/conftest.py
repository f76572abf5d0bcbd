import pytest

from idempotency import Cases


@pytest.fixture
async def cases(store):
    async with Cases(store) as cases:
        yield cases
