"""Every run at a glance, those in trouble first, from the runs' summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import IMPORTS, Query, fetch

_MOST_GROUPS = 50
_MOST_TAG_KEYS = 200
_WINDOW_SECONDS = 300
# A step is reported when it ends, and then takes a moment to arrive.
_ALLOWED_STEPS, _ALLOWED_SECONDS = 2, 15

# A run that has ended is in trouble for a day, and after that it is history.
_RANKED = """
    WITH open AS (
        SELECT job, run, bool_or(state = 'firing') AS is_firing,
               bool_or(state = 'pending') AS is_pending,
               min(limit_at) FILTER (state = 'firing') AS limit_at,
               arg_min(allocator, (state <> 'firing', limit_at)) AS allocator
        FROM alerts WHERE state <> 'resolved' GROUP BY ALL
    ), ranked AS MATERIALIZED (
        SELECT job, run, status, started_at, last_seen_at, workers, tags, open.* EXCLUDE (job, run),
               CASE WHEN is_firing AND status = 'running' THEN 1
                    WHEN status IN ('failed', 'lost') AND last_seen_at > $now - INTERVAL 1 DAY
                        THEN 2
                    WHEN is_firing THEN 3
                    WHEN status = 'running' THEN CASE WHEN is_pending THEN 4 ELSE 5 END
                    ELSE 6 END AS rank,
               CASE WHEN rank <= 3 THEN 'trouble' END AS trouble,
               coalesce(imported_at, started_at) AS begun_at
        FROM runs {imports} LEFT JOIN open USING (job, run) WHERE {condition}
    )"""
# One statement, since most of its cost is in `runs`. A page past the end is the last one.
_LISTING = f""", shown AS (
        SELECT *, count(*) OVER () AS total, row_number() OVER (
            ORDER BY rank, CASE WHEN rank = 1 THEN limit_at END, begun_at DESC, job, run
        ) - 1 AS place
        FROM ranked WHERE $show IN ('', status, trouble)
    ), groups AS (
        SELECT tags[$key::VARCHAR] AS value, count(*) AS runs,
               count(*) FILTER (status = 'running') AS running, count(trouble) AS in_trouble
        FROM ranked WHERE $key <> '' GROUP BY value
    )
    SELECT (SELECT histogram(name)
            FROM (SELECT unnest(['', status, trouble]) AS name FROM ranked)) AS counts,
           (SELECT list(shown ORDER BY place) FROM shown
            WHERE place // $size = least($page - 1, (total - 1) // $size)) AS runs,
           (SELECT list(groups ORDER BY in_trouble DESC, running DESC, runs DESC, value)
                   [:{_MOST_GROUPS}] FROM groups) AS groups,
           (SELECT count(*) FROM groups) AS group_count"""
_TAG_KEYS = f"""
    SELECT key FROM (SELECT unnest(map_keys(tags)) AS key FROM internal.workers)
    GROUP BY key ORDER BY count(*) DESC, key LIMIT {_MOST_TAG_KEYS}"""

OF_RUNS = """
    SEMI JOIN (SELECT unnest($jobs::VARCHAR[]) AS job, unnest($runs::VARCHAR[]) AS run)
        USING (job, run)"""
# As in the rule `stalled`, a server goes by its own clock, up to the time that ingest has reached.
# Of operations, and of what a command stored, there are only the worker's own times.
_PACES = f"""
    WITH live AS (
        SELECT job, run, max(last_seen_at) AS last_seen_at,
               median(if(heard_at IS NULL, epoch(heartbeat_at) - epoch(last_step_at),
                         epoch((SELECT max(caught_up_at) FROM internal.progress))
                         - epoch(stepped_at))) FILTER (last_step_at IS NOT NULL) AS quiet_seconds
        FROM internal.workers {OF_RUNS} WHERE status = 'running' GROUP BY ALL
    )
    SELECT job, run, operation, coalesce(steps_per_second, calls_per_second) AS per_second, p95_ms,
           if(operation IS NULL, quiet_seconds, epoch(last_seen_at) - epoch(last_ended_at))
               AS quiet_seconds
    FROM (FROM internal.run_paces UNION ALL BY NAME FROM internal.operation_paces) {OF_RUNS}
    LEFT JOIN live USING (job, run)
    QUALIFY row_number() OVER (PARTITION BY job, run ORDER BY phase DESC NULLS LAST) = 1"""


@dataclass(frozen=True)
class Group:
    value: str | None
    """None for the runs that lack the tag."""
    runs: int
    running: int
    in_trouble: int


@dataclass(frozen=True)
class RecentPace:
    """Over the last five minutes, or a run's last five if it has ended."""

    operation: str | None
    """What is counted, in a run that takes no steps."""
    per_second: float | None
    p95_ms: float | None


@dataclass(frozen=True)
class Listing:
    counts: dict[str, int]
    """By status, with "trouble" for those in trouble and "" for all. No count is zero."""
    runs: list[dict[str, Any]]
    groups: list[Group]
    """Those with the most trouble, of `group_count`."""
    group_count: int


def list_fleet(
    query: Query, chosen: RunFilter, now: datetime, *, group: str, show: str, page: int, size: int
) -> Listing:
    """`group` is a tag's key, or empty. The page has only the runs counted under `show`."""
    condition, texts = chosen.to_sql()
    sql = _RANKED.format(imports=IMPORTS, condition=condition) + _LISTING
    [row] = fetch(query, sql, now=now, key=group, show=show, page=page, size=size, **texts)
    groups = [Group(**found) for found in row["groups"] or []]
    return Listing(row["counts"] or {}, row["runs"] or [], groups, row["group_count"])


def list_tag_keys(query: Query) -> list[str]:
    """The commonest, in alphabetical order."""
    return sorted(row["key"] for row in fetch(query, _TAG_KEYS))


def find_recent_paces(
    query: Query, jobs: Sequence[str], runs: Sequence[str]
) -> dict[tuple[str, str], RecentPace]:
    """By job and run. Training counts before inference, and both before operations."""
    return {
        (row["job"], row["run"]): _bring_up_to_date(
            RecentPace(row["operation"], row["per_second"], row["p95_ms"]), row["quiet_seconds"]
        )
        for row in fetch(query, _PACES, jobs=jobs, runs=runs)
    }


def _bring_up_to_date(pace: RecentPace, quiet_seconds: float | None) -> RecentPace:
    """A summary ends at the last step. The time since then is part of the last five minutes too."""
    if quiet_seconds is None:
        return pace
    step_seconds = 1 / pace.per_second if pace.per_second else 0
    overdue_seconds = quiet_seconds - _ALLOWED_STEPS * step_seconds - _ALLOWED_SECONDS
    if overdue_seconds >= _WINDOW_SECONDS:
        return RecentPace(pace.operation, 0, None)
    if overdue_seconds <= 0 or pace.per_second is None:
        return pace
    busy_share = 1 - overdue_seconds / _WINDOW_SECONDS
    return RecentPace(pace.operation, pace.per_second * busy_share, pace.p95_ms)
