import os
from pathlib import Path

DIRECTORY = Path(os.environ.get("DEMO_DIR") or ".demo")
DIRECTORY.mkdir(parents=True, exist_ok=True)

STORE = os.environ.get("IDEMPOTENCY_STORE") or f"sqlite:///{DIRECTORY / 'store.db'}"
PREFIX = os.environ.get("IDEMPOTENCY_PREFIX") or "idempotency"

# Far below the default of 30 seconds, so that nobody has to wait for a crash to become a case.
LEASE = float(os.environ.get("DEMO_LEASE") or 3)
RECOVER_EVERY = float(os.environ.get("DEMO_RECOVER_EVERY") or 1)
SLOW = float(os.environ.get("DEMO_SLOW") or 3)
