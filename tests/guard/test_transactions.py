import pytest
from sqlalchemy import MetaData, NullPool, create_engine, text
from sqlalchemy.orm import Session

from idempotency import Policy, Refused, guard, operation
from idempotency.sqlalchemy import receipts_table


def test_receipt_answers_a_repeat_after_the_store_lost_its_record(store, shared_redis, tmp_path):
    database = create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=NullPool)
    receipts_table(MetaData()).create(database)
    with database.begin() as connection:
        connection.execute(text("CREATE TABLE payouts (amount)"))

    def insert(session, amount):
        return session.execute(text("INSERT INTO payouts VALUES (:amount)"), {"amount": amount}).lastrowid

    @guard(store, name="payout", key=lambda _: "m1", payload=int, policy=Policy(on_unknown="resume"))
    def payout(amount):
        with Session(database) as session:
            return operation().sync.step("insert", insert, session, amount, transaction=session)

    first = payout(5)
    shared_redis.call("FLUSHALL")
    with pytest.raises(Refused, match="payload_mismatch"):
        payout(6)
    assert payout(5) == first
    with database.connect() as connection:
        assert connection.execute(text("SELECT amount FROM payouts")).all() == [(5,)]
