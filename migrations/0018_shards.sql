-- Which shard this store is, and of how many. A single store has no row.
CREATE TABLE internal.shard (shard INTEGER NOT NULL, shards INTEGER NOT NULL);

-- The runs that stay here though their job has moved to a newer shard. A row outlives its run, since
-- other shards go on passing that run's messages here. So no column is named `run`.
CREATE TABLE internal.kept_runs (job_name VARCHAR NOT NULL, run_name VARCHAR NOT NULL);
