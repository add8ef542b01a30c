-- Runs, events and keys stay as they are. No table is added, so the grants that roles have are still enough.

ALTER TABLE {schema}.amends_format ADD COLUMN identity text;
LOCK {schema}.runs IN EXCLUSIVE MODE;  -- This waits for the writes of format 1 that are under way.
DROP FUNCTION
    {schema}.adopt, {schema}.prune, {schema}.renew, {schema}.claim, {schema}.write_all, {schema}.write,
    {schema}.lock_keys, {schema}.make_durable, {schema}.clock;

-- The oldest event's hash is random, and a backup from before the migration has it too.
UPDATE {schema}.amends_format SET version = {version}, identity = coalesce((
    SELECT left(hash, 32) FROM {schema}.events WHERE seq = 1 AND run_id = (
        SELECT run_id FROM {schema}.runs WHERE status <> 'pruned' ORDER BY started_at, run_id LIMIT 1
    )
), '{identity}');
ALTER TABLE {schema}.amends_format ALTER COLUMN identity SET NOT NULL;
