import httpx
import pytest


@pytest.fixture
def runs():
    return []


@pytest.fixture
def post():
    """Sends a delivery to a path exactly as it is spelled, under a server's `root_path` if one is given."""

    async def post(app, path, *, root_path="", delivery="1", headers=None, method="POST", follow=False):
        transport = httpx.ASGITransport(app, root_path=root_path)
        async with httpx.AsyncClient(transport=transport, follow_redirects=follow) as client:
            sent = {"Delivery": delivery, **(headers or {})}
            return await client.request(method, f"http://api.test{path}", headers=sent)

    return post
