-- Every change is one call of a function here: one round trip, one transaction, and plans that the server keeps.
-- `again` says that an earlier, equal call went unanswered, and so may have been committed, or may still be running.
-- Each name ends in the format's number, so that a process of another format, even one that is open, can call none.

CREATE FUNCTION {schema}.clock_{version}() RETURNS float8 LANGUAGE sql AS $$
    SELECT date_part('epoch', clock_timestamp())
$$;

-- Whatever the server's default, a call must not be made on the strength of an intent that a crash could lose.
-- Returns null.
CREATE FUNCTION {schema}.make_durable_{version}() RETURNS text LANGUAGE sql AS $$
    SELECT CASE current_setting('synchronous_commit')
        WHEN 'off' THEN nullif(set_config('synchronous_commit', 'on', true), 'on')
    END
$$;

-- Locks are taken in one order, which rules out deadlock: keys by their bucket, then runs by their id.
CREATE FUNCTION {schema}.lock_keys_{version}(digests jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock({locks}, bucket) FROM (
        SELECT DISTINCT get_byte(decode(digest, 'hex'), 0) AS bucket
        FROM jsonb_array_elements_text(digests) AS digest ORDER BY bucket
    ) AS buckets;
END $$;

-- Returns null if the write is stored; else 'moved on', 'stored, then taken over', or a taken key's digest and holder.
-- The caller has locked the keys that it claims or frees.
CREATE FUNCTION {schema}.write_{version}(
    run text, new_saga text, new_status text, new_seq integer, new_head text, new_started_at float8,
    new_updated_at float8, new_due float8, new_notice boolean, new_asks boolean, writer text,
    base integer, bodies text, hashes text, lease float8, again boolean, claims jsonb = NULL, frees jsonb = NULL
) RETURNS text LANGUAGE plpgsql {planning} AS $$
DECLARE
    old {schema}.runs;
    taken text;
BEGIN
    IF claims IS NOT NULL AND writer IS NOT NULL THEN
        SELECT digest || ' ' || run_id INTO taken
        FROM jsonb_array_elements_text(claims) AS claim JOIN {schema}.keys ON digest = claim WHERE run_id <> run LIMIT 1;
    END IF;

    IF base > 0 THEN
        UPDATE {schema}.runs SET
            status = new_status, seq = new_seq, head = new_head, updated_at = new_updated_at,
            due = new_due, notice = new_notice, asks = new_asks,
            owner = CASE WHEN writer IS NULL OR lease IS NOT NULL THEN owner END,
            lease_until = CASE WHEN writer IS NULL THEN lease_until ELSE {schema}.clock_{version}() + lease END
        WHERE run_id = run AND seq = base AND status <> 'pruned' AND (writer IS NULL OR owner = writer) AND taken IS NULL;
    ELSE
        INSERT INTO {schema}.runs SELECT
            run, new_saga, new_status, new_seq, new_head, new_started_at, new_updated_at, new_due, new_notice, new_asks,
            CASE WHEN lease IS NOT NULL THEN writer END, {schema}.clock_{version}() + lease
        WHERE taken IS NULL ON CONFLICT DO NOTHING;
    END IF;

    IF FOUND THEN
        IF bodies IS NOT NULL THEN
            INSERT INTO {schema}.events VALUES (run, new_seq, bodies, hashes);
        END IF;
        IF claims IS NOT NULL THEN
            INSERT INTO {schema}.keys SELECT jsonb_array_elements_text(claims), run ON CONFLICT DO NOTHING;
            DELETE FROM {schema}.keys WHERE run_id = run AND frees ? digest;
        END IF;
        IF lease IS NULL AND (new_due IS NOT NULL OR new_notice) THEN
            NOTIFY "{channel}";
        END IF;
        RETURN {schema}.make_durable_{version}();
    END IF;

    -- An unanswered call that was still running has ended by now: the attempt above waited for its lock.
    SELECT * INTO old FROM {schema}.runs WHERE run_id = run FOR UPDATE;
    IF again AND base = new_seq AND lease IS NULL AND old.owner IS DISTINCT FROM writer THEN
        RETURN NULL;  -- The write only asked to release the run.
    ELSIF again AND base < new_seq AND (old.head = new_head OR EXISTS (
        SELECT FROM {schema}.events WHERE run_id = run AND seq = new_seq AND hash = hashes
    )) THEN
        UPDATE {schema}.runs SET lease_until = {schema}.clock_{version}() + lease
        WHERE run_id = run AND owner = writer AND lease IS NOT NULL;
        RETURN CASE WHEN lease IS NOT NULL AND NOT FOUND THEN 'stored, then taken over' END;
    ELSIF taken IS NOT NULL AND coalesce(old.seq, 0) = base AND (base = 0 OR old.owner = writer) THEN
        RETURN taken;
    END IF;
    RETURN 'moved on';
END $$;

-- Returns a row for each write that was not stored. `digests` are those of all their claims and frees.
CREATE FUNCTION {schema}.write_all_{version}(writes json, digests jsonb, again boolean)
RETURNS TABLE (number integer, verdict text) LANGUAGE plpgsql {planning} AS $$
BEGIN
    PERFORM {schema}.lock_keys_{version}(digests);
    RETURN QUERY WITH verdicts AS MATERIALIZED (
        SELECT w.number, {schema}.write_{version}(
            run_id, saga, status, seq, head, started_at, updated_at, due, notice, asks, owner,
            base, body, hash, lease, again, claims, frees
        ) AS verdict
        FROM json_to_recordset(writes) AS w (
            number integer, run_id text, saga text, status text, seq integer, head text, started_at float8,
            updated_at float8, due float8, notice boolean, asks boolean, owner text,
            base integer, body text, hash text, lease float8, claims jsonb, frees jsonb
        )
    ) SELECT * FROM verdicts WHERE verdicts.verdict IS NOT NULL;
END $$;

CREATE FUNCTION {schema}.claim_{version}(run text, taker text, lease float8, dead_owner text, again boolean)
RETURNS boolean LANGUAGE plpgsql {planning} AS $$
DECLARE
    ignored text := {schema}.make_durable_{version}();
BEGIN
    IF again THEN
        PERFORM FROM {schema}.runs WHERE run_id = run FOR UPDATE;
    END IF;
    UPDATE {schema}.runs SET owner = taker, lease_until = {schema}.clock_{version}() + lease WHERE run_id = (
        SELECT run_id FROM {schema}.runs
        WHERE run_id = run AND status <> 'pruned'
            AND (owner IS NULL OR lease_until <= {schema}.clock_{version}() OR owner = dead_owner OR again AND owner = taker)
        FOR UPDATE SKIP LOCKED
    );
    RETURN FOUND;
END $$;

CREATE FUNCTION {schema}.renew_{version}(held jsonb, lease float8) RETURNS void LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
BEGIN
    FOR item IN SELECT jsonb_array_elements(held) LOOP
        UPDATE {schema}.runs SET lease_until = {schema}.clock_{version}() + lease WHERE run_id = item ->> 0 AND owner = item ->> 1;
    END LOOP;
END $$;

CREATE FUNCTION {schema}.prune_{version}(chosen jsonb, again boolean) RETURNS integer LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
    pruned integer := 0;
    ignored text := {schema}.make_durable_{version}();
BEGIN
    FOR item IN SELECT jsonb_array_elements(chosen) LOOP
        UPDATE {schema}.runs SET
            status = 'pruned', saga = NULL, updated_at = 0, due = NULL, notice = false, asks = false
        WHERE run_id = item ->> 0 AND seq = (item ->> 1)::integer AND owner IS NULL AND (status <> 'pruned' OR again);
        IF FOUND THEN
            DELETE FROM {schema}.events WHERE run_id = item ->> 0;
            pruned := pruned + 1;
        END IF;
    END LOOP;
    RETURN pruned;
END $$;

-- Takes in whole runs from another ledger, each with its keys. A run that is here already is only ever extended.
CREATE FUNCTION {schema}.adopt_{version}(given jsonb, digests jsonb)
RETURNS TABLE (run text, verdict text) LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
    old {schema}.runs;
    new {schema}.runs;
    shared integer;
    ignored text := {schema}.make_durable_{version}();
BEGIN
    PERFORM {schema}.lock_keys_{version}(digests);
    FOR item IN SELECT jsonb_array_elements(given) LOOP
        new := jsonb_populate_record(NULL::{schema}.runs, item -> 'summary');
        run := new.run_id;
        SELECT * INTO old FROM {schema}.runs WHERE run_id = new.run_id FOR UPDATE;
        shared := least(old.seq, new.seq);
        verdict := CASE
            WHEN old.run_id IS NULL THEN 'copied'
            WHEN old.head = new.head THEN 'present'
            WHEN old.status = 'pruned' THEN CASE WHEN old.seq > new.seq THEN 'present' ELSE 'differs' END
            -- Of a run that was pruned over there, only the end is known. The copy here must not go on from before it.
            WHEN new.status = 'pruned' THEN CASE WHEN old.seq > new.seq THEN 'present' ELSE 'differs' END
            WHEN NOT EXISTS (  -- An event's hash covers all the events before it.
                SELECT FROM {schema}.events
                WHERE run_id = new.run_id AND seq >= shared
                    AND item -> 'records' -> (shared - 1) ->> 1 = ANY (string_to_array(hash, chr(30)))
            ) THEN 'differs'
            WHEN old.seq >= new.seq THEN 'present'
            WHEN old.lease_until > {schema}.clock_{version}() THEN 'differs'
            ELSE 'copied'
        END;
        IF verdict = 'copied' AND EXISTS (
            SELECT FROM jsonb_array_elements_text(item -> 'claims') AS claim JOIN {schema}.keys ON keys.digest = claim
            WHERE keys.run_id <> new.run_id
        ) THEN
            verdict := 'key taken';
        END IF;
        IF verdict = 'copied' THEN
            DELETE FROM {schema}.runs WHERE run_id = old.run_id;
            DELETE FROM {schema}.keys WHERE run_id = old.run_id;
            INSERT INTO {schema}.runs VALUES (new.*);
            INSERT INTO {schema}.keys SELECT jsonb_array_elements_text(item -> 'claims'), new.run_id;
            INSERT INTO {schema}.events
            SELECT new.run_id, place, record ->> 0, record ->> 1
            FROM jsonb_array_elements(item -> 'records') WITH ORDINALITY AS records (record, place)
            WHERE place > coalesce(old.seq, 0);
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;
