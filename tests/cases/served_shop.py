"""The scripted shop, for a server of its own."""

import os

from idempotency import open_store
from tests.cases.shop import Shop

app = Shop(open_store(os.environ["STORE"], timeout=20)).app
