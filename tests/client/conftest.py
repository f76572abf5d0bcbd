import asyncio
from dataclasses import dataclass
from types import ModuleType

import httpx
import httpx2
import pytest

from idempotency.client import AsyncRetryTransport, RetryTransport


@dataclass
class Flavour:
    """One library, sync or async, behind one plain function, so that each test covers all four transports."""

    library: ModuleType
    is_async: bool

    def call(self, url="http://api.test/pay", method="POST", *, inner=None, retry=None, **arguments):
        """The response, or the exception."""
        options = {"backoff": 0, **(retry or {})}

        async def call_async():
            async with self.library.AsyncClient(transport=AsyncRetryTransport(inner, **options), timeout=30) as client:
                return await client.request(method, url, **arguments)

        try:
            if self.is_async:
                return asyncio.run(call_async())
            with self.library.Client(transport=RetryTransport(inner, **options), timeout=30) as client:
                return client.request(method, url, **arguments)
        except self.library.HTTPError as error:
            return error

    def play(self, *answers, **arguments):
        """Call a server that gives these answers in turn and then repeats the last. Returns what it was sent, too.

        An answer is the name of an exception, a status, or `(status, headers[, JSON body])`.
        """
        sent = []

        def handler(request):
            sent.append(request)
            answer = answers[min(len(sent), len(answers)) - 1]
            if isinstance(answer, str):
                raise getattr(self.library, answer)("scripted")
            status, headers, *body = answer if isinstance(answer, tuple) else (answer, {})
            return self.library.Response(status, headers=headers, json=body[0] if body else None)

        return self.call(inner=self.library.MockTransport(handler), **arguments), sent


@pytest.fixture(
    params=[(httpx, False), (httpx, True), (httpx2, False), (httpx2, True)],
    ids=["httpx", "httpx-async", "httpx2", "httpx2-async"],
)
def flavour(request):
    return Flavour(*request.param)
