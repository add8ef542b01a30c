-- Every change is one call of a function here: one round trip, one transaction, and plans that the server keeps.
-- `again` says that an earlier, equal call went unanswered, and so may have been committed, or may still be running.

CREATE TABLE {schema}.amends_format (version integer PRIMARY KEY);
INSERT INTO {schema}.amends_format VALUES ({version});

-- A pruned run keeps its row, with the status 'pruned'. Times are seconds since the epoch.
CREATE TABLE {schema}.runs (
    run_id text COLLATE "C" PRIMARY KEY,
    saga text COLLATE "C",
    status text COLLATE "C" NOT NULL,
    seq integer NOT NULL,
    head text NOT NULL,
    started_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    due float8,
    notice boolean NOT NULL,
    asks boolean NOT NULL,
    owner text,
    lease_until float8
) WITH (fillfactor = 80);
CREATE INDEX runs_by_status ON {schema}.runs (status, started_at, run_id);
CREATE INDEX runs_by_saga ON {schema}.runs (saga, status, started_at, run_id);
CREATE INDEX runs_due ON {schema}.runs (due) WHERE due IS NOT NULL;
CREATE INDEX runs_to_notice ON {schema}.runs (notice) WHERE notice;
CREATE INDEX runs_asking ON {schema}.runs (status, started_at, run_id) WHERE asks;

-- A body is text, not jsonb, because its hash covers its exact bytes.
CREATE TABLE {schema}.events (
    run_id text COLLATE "C",
    seq integer,
    body text NOT NULL,
    hash text NOT NULL,
    PRIMARY KEY (run_id, seq)
);

-- A digest stands for a tool and its idempotency key.
CREATE TABLE {schema}.keys (digest text COLLATE "C" PRIMARY KEY, run_id text COLLATE "C" NOT NULL);
CREATE INDEX keys_by_run ON {schema}.keys (run_id);

CREATE FUNCTION {schema}.clock() RETURNS float8 LANGUAGE sql AS $$
    SELECT date_part('epoch', clock_timestamp())
$$;

-- Whatever the server's default, a call must not be made on the strength of an intent that a crash could lose.
CREATE FUNCTION {schema}.make_durable() RETURNS text LANGUAGE sql AS $$
    SELECT CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
$$;

-- Locks are taken in one order, which rules out deadlock: keys by their bucket, then runs by their id.
CREATE FUNCTION {schema}.lock_keys(digests jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock({locks}, bucket) FROM (
        SELECT DISTINCT get_byte(decode(digest, 'hex'), 0) AS bucket
        FROM jsonb_array_elements_text(digests) AS digest ORDER BY bucket
    ) AS buckets;
END $$;

-- Returns a row for each write that was not simply stored. `digests` are those of all their claims and frees.
CREATE FUNCTION {schema}.write(writes jsonb, digests jsonb, again boolean)
RETURNS TABLE (number integer, verdict text, taken text, holder text) LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
    old {schema}.runs;
    new {schema}.runs;
    writer text;
    base integer;
    stored boolean;
    ignored text := {schema}.make_durable();
BEGIN
    IF digests IS NOT NULL THEN
        PERFORM {schema}.lock_keys(digests);
    END IF;
    FOR item IN SELECT jsonb_array_elements(writes) LOOP
        new := jsonb_populate_record(NULL::{schema}.runs, item -> 'summary');
        number := item ->> 'number';
        writer := new.owner;
        base := new.seq - jsonb_array_length(item -> 'records');
        new.lease_until := CASE WHEN writer IS NOT NULL THEN {schema}.clock() + (item ->> 'lease')::float8 END;
        new.owner := CASE WHEN new.lease_until IS NOT NULL THEN writer END;
        taken := NULL;
        holder := NULL;
        stored := false;

        IF writer IS NOT NULL AND item ? 'claims' THEN
            SELECT keys.digest, keys.run_id INTO taken, holder
            FROM jsonb_array_elements_text(item -> 'claims') AS claim JOIN {schema}.keys ON keys.digest = claim
            WHERE keys.run_id <> new.run_id LIMIT 1;
        END IF;

        IF taken IS NULL AND base = 0 THEN
            INSERT INTO {schema}.runs VALUES (new.*) ON CONFLICT DO NOTHING;
            stored := FOUND;
        ELSIF taken IS NULL THEN
            UPDATE {schema}.runs SET
                status = new.status, seq = new.seq, head = new.head, updated_at = new.updated_at,
                due = new.due, notice = new.notice, asks = new.asks,
                owner = CASE WHEN writer IS NULL THEN owner ELSE new.owner END,
                lease_until = CASE WHEN writer IS NULL THEN lease_until ELSE new.lease_until END
            WHERE run_id = new.run_id AND seq = base AND status <> 'pruned' AND (writer IS NULL OR owner = writer);
            stored := FOUND;
        END IF;

        IF stored THEN
            INSERT INTO {schema}.events
            SELECT new.run_id, base + place, record ->> 0, record ->> 1
            FROM jsonb_array_elements(item -> 'records') WITH ORDINALITY AS records (record, place);
            IF item ? 'claims' THEN
                INSERT INTO {schema}.keys SELECT jsonb_array_elements_text(item -> 'claims'), new.run_id
                ON CONFLICT DO NOTHING;
                DELETE FROM {schema}.keys WHERE run_id = new.run_id AND item -> 'frees' ? digest;
            END IF;
            IF new.owner IS NULL AND (new.due IS NOT NULL OR new.notice) THEN
                NOTIFY "{channel}";
            END IF;
            CONTINUE;
        END IF;

        -- An unanswered call that was still running has ended by now: the attempt above waited for its lock.
        SELECT * INTO old FROM {schema}.runs WHERE run_id = new.run_id FOR UPDATE;
        IF again AND base = new.seq AND new.owner IS NULL AND old.owner IS DISTINCT FROM writer THEN
            CONTINUE;  -- all that it asked was to let go of the run
        ELSIF again AND base < new.seq AND (old.head = new.head OR EXISTS (
            SELECT FROM {schema}.events WHERE run_id = new.run_id AND seq = new.seq AND hash = item -> 'records' -> -1 ->> 1
        )) THEN
            CONTINUE WHEN new.owner IS NULL;
            UPDATE {schema}.runs SET lease_until = new.lease_until WHERE run_id = new.run_id AND owner = writer;
            CONTINUE WHEN FOUND;
            verdict := 'stored, then taken over';
        ELSIF taken IS NOT NULL AND coalesce(old.seq, 0) = base AND (base = 0 OR old.owner = writer) THEN
            verdict := 'key taken';
        ELSE
            verdict := 'moved on';
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION {schema}.claim(run text, taker text, lease float8, dead_owner text, again boolean)
RETURNS boolean LANGUAGE plpgsql {planning} AS $$
DECLARE
    ignored text := {schema}.make_durable();
BEGIN
    IF again THEN
        PERFORM FROM {schema}.runs WHERE run_id = run FOR UPDATE;
    END IF;
    UPDATE {schema}.runs SET owner = taker, lease_until = {schema}.clock() + lease WHERE run_id = (
        SELECT run_id FROM {schema}.runs
        WHERE run_id = run AND status <> 'pruned'
            AND (owner IS NULL OR lease_until <= {schema}.clock() OR owner = dead_owner OR again AND owner = taker)
        FOR UPDATE SKIP LOCKED
    );
    RETURN FOUND;
END $$;

CREATE FUNCTION {schema}.renew(held jsonb, lease float8) RETURNS void LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
BEGIN
    FOR item IN SELECT jsonb_array_elements(held) LOOP
        UPDATE {schema}.runs SET lease_until = {schema}.clock() + lease WHERE run_id = item ->> 0 AND owner = item ->> 1;
    END LOOP;
END $$;

CREATE FUNCTION {schema}.prune(chosen jsonb, again boolean) RETURNS integer LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
    pruned integer := 0;
    ignored text := {schema}.make_durable();
BEGIN
    FOR item IN SELECT jsonb_array_elements(chosen) LOOP
        UPDATE {schema}.runs SET
            status = 'pruned', saga = NULL, started_at = 0, updated_at = 0, due = NULL, notice = false, asks = false
        WHERE run_id = item ->> 0 AND seq = (item ->> 1)::integer AND owner IS NULL AND (status <> 'pruned' OR again);
        IF FOUND THEN
            DELETE FROM {schema}.events WHERE run_id = item ->> 0;
            pruned := pruned + 1;
        END IF;
    END LOOP;
    RETURN pruned;
END $$;

-- Takes in whole runs from another ledger, each with its keys. A run that is here already is only ever extended.
CREATE FUNCTION {schema}.adopt(given jsonb, digests jsonb)
RETURNS TABLE (run text, verdict text) LANGUAGE plpgsql {planning} AS $$
DECLARE
    item jsonb;
    old {schema}.runs;
    new {schema}.runs;
    shared integer;
    ignored text := {schema}.make_durable();
BEGIN
    PERFORM {schema}.lock_keys(digests);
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
            WHEN NOT EXISTS (
                SELECT FROM {schema}.events
                WHERE run_id = new.run_id AND seq = shared AND hash = item -> 'records' -> (shared - 1) ->> 1
            ) THEN 'differs'
            WHEN old.seq >= new.seq THEN 'present'
            WHEN old.lease_until > {schema}.clock() THEN 'differs'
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
