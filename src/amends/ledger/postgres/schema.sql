-- The tables of a new ledger.

CREATE TABLE {schema}.amends_format (version integer PRIMARY KEY, identity text NOT NULL);
INSERT INTO {schema}.amends_format VALUES ({version}, '{identity}');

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

-- A row holds the records of one write, and `seq` is the position of the last. A body is text, not jsonb, because
-- its hash covers its exact bytes.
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
