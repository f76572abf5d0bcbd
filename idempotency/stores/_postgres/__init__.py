"""The PostgreSQL store.

backend     turns the store's methods into commands and queries
link        queues them, sends those of one event loop turn together, repeats them and times them out
commands    encodes a batch for the procedure in schema.sql, and decodes its replies
connection  runs one statement, and keeps idle connections
"""

from idempotency._core.errors import missing_extra

try:
    import psycopg  # noqa: F401
except ImportError:
    raise missing_extra("postgres") from None
