"""The receipts table. Users' migrations hold copies of it, so it is a stored format: see docs/storage.md."""

from sqlalchemy import BLANK_SCHEMA, BigInteger, Column, Index, MetaData, String, Table, Text
from sqlalchemy.dialects.mysql import MEDIUMTEXT

NAME = "idempotency_receipts"


def define(metadata: MetaData) -> Table:
    return Table(
        NAME,
        metadata,
        Column("operation", String(32), primary_key=True),
        Column("step", String(36), primary_key=True),
        Column("caller", String(64)),
        Column("fingerprint", String(64), nullable=False),
        Column("meaning", String(64), nullable=False),
        Column("credentials", String(64), nullable=False),
        Column("identity", String(64)),
        Column("expires", BigInteger, nullable=False),
        # MySQL's plain TEXT ends at 64 KiB.
        Column("result", Text().with_variant(MEDIUMTEXT(), "mysql", "mariadb")),
        Index("idempotency_receipts_expires", "expires"),
        schema=BLANK_SCHEMA,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
    )


RECEIPTS = define(MetaData())
