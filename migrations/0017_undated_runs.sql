-- Rows with no date are as old as their worker's `stored_at`, which early releases did not record.
-- Their age counts from this upgrade.
UPDATE internal.workers SET stored_at = now()
WHERE stored_at IS NULL AND started_at < make_timestamptz(1000000000000000);
