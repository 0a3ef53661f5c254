"""Each host's record across jobs, from the workers' summaries."""

from dataclasses import dataclass
from datetime import datetime

from stepwatch.reports.runs import Query, fetch

SLOW_PERCENT = 10
_MOST_RUNS = 3

# The measure is that of the cookbook's `slow_hosts`, which reads every step. Ranks that exchange
# gradients all take as long as the slowest, so it compares their time less the wait, and gaps.
_COMPARED = """
    paces AS (
        SELECT job, run, host, max(git_commit) AS git_commit, count(*) AS size,
               max(total_ms) AS total_ms, max(own_ms) AS own_ms, max(gap_ms) AS gap_ms
        FROM internal.worker_paces JOIN internal.workers USING (job, run, worker)
        WHERE host IS NOT NULL GROUP BY ALL
    ), grouped AS (
        SELECT *, if(count(*) OVER (PARTITION BY job, run) > 1,
                     [run], [git_commit, size::VARCHAR, (gap_ms IS NULL)::VARCHAR]) AS peer_group
        FROM paces
    ), peers AS (
        SELECT job, peer_group, quantile_disc(COLUMNS('.*_ms$'), 0.5)
        FROM grouped GROUP BY job, peer_group HAVING min(host) <> max(host)
    ), compared AS (
        SELECT job, run, host, 100 * greatest(own.own_ms - peers.own_ms, own.gap_ms - peers.gap_ms)
                               / nullif(peers.total_ms, 0) AS percent
        FROM grouped AS own JOIN peers USING (job, peer_group)
    )"""

_CHOSEN = """coalesce(
    list_bool_and([contains(lower(host), lower(word)) FOR word IN $words::VARCHAR[]]), true)"""
# A row for each host and run. A death counts for the host that it happened on, wherever its worker
# runs now.
STAYS = f"""
    WITH {_COMPARED}, firing AS (
        SELECT job, run, worker, count(*) AS firing FROM alerts WHERE state = 'firing' GROUP BY ALL
    ), stays AS (
        SELECT host, job, run, count(worker) AS workers,
               count(*) FILTER (status = 'running') AS running, count(is_death) AS deaths,
               coalesce(sum(firing), 0)::BIGINT AS firing, max(last_seen_at) AS last_seen_at
        FROM (
            SELECT host, job, run, worker, status, last_seen_at, firing
            FROM internal.workers LEFT JOIN firing USING (job, run, worker)
            UNION ALL BY NAME
            SELECT host, job, run, last_seen_at, true AS is_death FROM internal.deaths
        )
        WHERE host IS NOT NULL AND (status = 'running' OR last_seen_at >= $since) AND {_CHOSEN}
        GROUP BY ALL
    )
    FROM stays LEFT JOIN compared USING (host, job, run)"""
# The same, out of a table of such rows.
CHOSEN_STAYS = f"FROM stays WHERE (running > 0 OR last_seen_at >= $since) AND {_CHOSEN}"

_HOSTS = f"""
    judged AS (
        SELECT *, coalesce(percent > {SLOW_PERCENT}, false) AS is_slow,
               is_slow OR deaths > 0 AS is_bad
        FROM chosen_stays
    ), hosts AS (
        SELECT host, count(DISTINCT job) AS jobs, count(*) AS runs, sum(workers)::BIGINT AS workers,
               sum(running)::BIGINT AS running, count(percent) AS compared_runs,
               count(*) FILTER (is_slow) AS slow_runs,
               count(DISTINCT job) FILTER (is_slow) AS slow_jobs,
               median(percent) FILTER (is_slow) AS lost_percent, sum(deaths)::BIGINT AS deaths,
               count(DISTINCT job) FILTER (deaths > 0) AS jobs_with_deaths,
               sum(firing)::BIGINT AS firing, max(last_seen_at) AS last_seen_at,
               count(DISTINCT job) FILTER (is_bad) AS bad_jobs, avg(is_bad::INTEGER) AS bad_share,
               arg_max({{'job': job, 'run': run}},
                       (is_bad, firing > 0, running > 0, last_seen_at, job, run), {_MOST_RUNS})
                   AS worst_runs
        FROM judged GROUP BY host
    )
    SELECT * EXCLUDE (bad_jobs, bad_share, place) FROM (
        SELECT *, count(*) OVER () AS total, row_number() OVER (
            ORDER BY bad_jobs DESC, bad_share DESC, lost_percent DESC, deaths DESC, firing DESC,
                     running > 0 DESC, host) - 1 AS place
        FROM hosts
    )
    WHERE place // $size = least($page - 1, (total - 1) // $size) ORDER BY place"""


@dataclass(frozen=True)
class Host:
    host: str
    jobs: int
    runs: int
    workers: int
    running: int
    compared_runs: int
    """Those in which it had other hosts to be measured against."""
    slow_runs: int
    slow_jobs: int
    lost_percent: float | None
    """What it adds to its peers' time a step, in the median of its slow runs."""
    deaths: int
    jobs_with_deaths: int
    firing: int
    last_seen_at: datetime
    worst_runs: list[dict[str, str]]


def list_hosts(
    query: Query, search: str, since: datetime, page: int, size: int, stays: str = STAYS
) -> tuple[list[Host], int]:
    """One page, or the last if there are fewer, and how many hosts there are in all.

    The worst host is the one that was slow, or had a death, in the most jobs.
    """
    sql = f"WITH chosen_stays AS ({stays}), {_HOSTS}"
    rows = fetch(query, sql, words=search.split(), since=since, page=page, size=size)
    total = max((row.pop("total") for row in rows), default=0)
    return [Host(**row) for row in rows], total
