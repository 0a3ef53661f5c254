"""The jobs that ran most lately, to choose runs from."""

MOST_JOBS = 100

# These read the workers, since `runs` also works out each run's status, which takes far longer.
EVERY_JOB = """
    SELECT job, count(*) AS runs, max(started_at) AS started_at,
           arg_max(run, (started_at, run)) AS latest
    FROM (SELECT job, run, min(started_at) AS started_at FROM internal.workers GROUP BY ALL)
    GROUP BY job"""
RECENT_JOBS = f"{EVERY_JOB} ORDER BY started_at DESC, job LIMIT {MOST_JOBS}"
RECENT_NAMES = f"""
    SELECT job FROM internal.workers
    GROUP BY job ORDER BY max(started_at) DESC, job LIMIT {MOST_JOBS}"""
# `RECENT_JOBS`, from the shards' rows of `EVERY_JOB`.
MERGED_JOBS = f"""
    SELECT job, sum(runs)::BIGINT AS runs, max(jobs.started_at) AS started_at,
           arg_max(latest, (jobs.started_at, latest)) AS latest
    FROM jobs GROUP BY job ORDER BY started_at DESC, job LIMIT {MOST_JOBS}"""
