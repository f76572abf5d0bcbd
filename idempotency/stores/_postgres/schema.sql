-- The PostgreSQL store of asgi-idempotency, schema version 1. Running this again changes nothing.

-- Times are milliseconds since 1970, by this server's clock.
CREATE TABLE IF NOT EXISTS idempotency_records (
    prefix text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    version bytea NOT NULL,
    written bigint NOT NULL,
    expires bigint,
    due bigint,
    data bytea NOT NULL,
    PRIMARY KEY (prefix, name)
) WITH (autovacuum_vacuum_scale_factor = 0.05, toast.autovacuum_vacuum_scale_factor = 0.05);
-- Workers have already compressed what is worth compressing.
ALTER TABLE idempotency_records ALTER data SET STORAGE EXTERNAL;
CREATE INDEX IF NOT EXISTS idempotency_due ON idempotency_records (prefix, due, name) WHERE due IS NOT NULL;
CREATE INDEX IF NOT EXISTS idempotency_expires ON idempotency_records (expires) WHERE expires IS NOT NULL;
COMMENT ON TABLE idempotency_records IS 'asgi-idempotency schema 1';

-- Applies a batch of commands in one transaction, with the rights of whoever calls it.
--
-- Each command has a letter in `kinds` and an element in each array: (c)reate, (r)eplace, (d)elete, (g)et or
-- (v)ersion. Callers sort the commands by name, so all workers lock rows in one order and cannot deadlock.
-- Each reply starts with a letter:
--   n  Nothing is there, or not the expected version.
--   w  Written or deleted. The time follows.
--   e  An entry. The time, its write time, its version and its data follow.
--   s  The same entry as the last, without its data.
--   l  Ask again later, because the replies are already large.
CREATE OR REPLACE PROCEDURE idempotency_apply_v1(
    home text, key_space text, timeout_ms bigint, purge_limit bigint,
    kinds text, names text[], expected bytea[], versions bytea[], payloads bytea[], ttls bigint[], dues bigint[],
    INOUT replies bytea[], INOUT purged bigint
) LANGUAGE plpgsql AS $procedure$
DECLARE
    began CONSTANT timestamptz := clock_timestamp();
    room bigint := 1048576;
    wrote boolean := false;
    clock bigint;
    kind text;
    reply bytea;
    held record;
    last_name text;
    last_version bytea;
BEGIN
    -- Each statement below must see what other workers have committed since the one before it.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    -- These settings end with the transaction, so they are safe behind a connection pooler. Sequential scans are
    -- off because a plan that was made for an empty table stays in use while the table grows.
    PERFORM set_config('search_path', quote_ident(home), true),
        set_config('enable_seqscan', 'off', true),
        set_config('lock_timeout', least(timeout_ms / 4 + 1, 60000)::text, true),
        CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;

    FOR i IN 1 .. cardinality(names) LOOP
        kind := substr(kinds, i, 1);
        reply := NULL;
        -- A create goes round again if another worker has written the name since we read it.
        WHILE reply IS NULL LOOP
            clock := floor(date_part('epoch', clock_timestamp()) * 1000);
            IF kind = 'r' THEN
                -- A repeated write is written again, so that its answer also waits for synchronous standbys.
                UPDATE idempotency_records
                SET version = versions[i], data = payloads[i], written = clock, due = clock + dues[i],
                    expires = CASE WHEN ttls[i] = -1 THEN expires ELSE clock + ttls[i] END
                WHERE prefix = key_space AND name = names[i] AND version IN (expected[i], versions[i])
                    AND (expires > clock) IS NOT FALSE;
                reply := CASE WHEN FOUND THEN 'w'::bytea || int8send(clock) ELSE 'n' END;
                wrote := wrote OR FOUND;
                EXIT;
            ELSIF kind = 'd' THEN
                DELETE FROM idempotency_records WHERE prefix = key_space AND name = names[i] AND version = expected[i];
                wrote := wrote OR FOUND;
            END IF;

            -- A create reads before it writes, so a replay takes no row lock and no transaction id.
            SELECT version, written, (expires > clock) IS NOT FALSE AS live,
                CASE WHEN kind IN ('d', 'v') THEN '' WHEN name = last_name AND version = last_version THEN NULL
                    WHEN room > 0 THEN data END AS data
            INTO held FROM idempotency_records WHERE prefix = key_space AND name = names[i];

            IF held.live AND held.version IS DISTINCT FROM versions[i] THEN
                reply := int8send(clock) || int8send(held.written) || held.version;
                IF kind = 'd' THEN
                    reply := 'n';
                ELSIF held.data IS NOT NULL THEN
                    reply := 'e'::bytea || reply || held.data;
                    room := room - length(held.data);
                    last_name := CASE WHEN kind <> 'v' THEN names[i] END;
                    last_version := held.version;
                ELSIF names[i] = last_name AND held.version = last_version THEN
                    reply := 's'::bytea || reply;
                ELSE
                    reply := 'l';
                END IF;
            ELSIF kind <> 'c' THEN
                reply := CASE WHEN kind = 'd' THEN 'w'::bytea || int8send(clock) ELSE 'n' END;
            ELSE
                IF FOUND THEN
                    UPDATE idempotency_records
                    SET version = versions[i], data = payloads[i], written = clock, due = clock + dues[i],
                        expires = clock + nullif(ttls[i], -1)
                    WHERE prefix = key_space AND name = names[i] AND (expires <= clock OR version = versions[i]);
                ELSE
                    INSERT INTO idempotency_records (prefix, name, version, data, written, due, expires)
                    VALUES (key_space, names[i], versions[i], payloads[i], clock, clock + dues[i],
                        clock + nullif(ttls[i], -1))
                    ON CONFLICT DO NOTHING;
                END IF;
                IF FOUND THEN
                    reply := 'w'::bytea || int8send(clock);
                    wrote := true;
                END IF;
            END IF;
        END LOOP;
        replies[i] := reply;
    END LOOP;

    -- This locks rows out of order, which is safe because it comes last and waits for none of them.
    IF wrote AND purge_limit > 0 THEN
        DELETE FROM idempotency_records WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM idempotency_records WHERE expires <= clock
            ORDER BY expires LIMIT purge_limit FOR UPDATE SKIP LOCKED
        ));
        GET DIAGNOSTICS purged = ROW_COUNT;
    END IF;
    -- The caller has given up by now, and the times in these rows would be stale when they became visible.
    IF wrote AND clock_timestamp() - began > timeout_ms * interval '1 millisecond' THEN
        RAISE query_canceled USING MESSAGE = 'the writes took longer than the store''s timeout';
    END IF;
    -- Commit before the replies are sent, so that a worker that stops reading them holds no lock.
    COMMIT;
END
$procedure$;
