"""Every run at a glance, those in trouble first, from the runs' summaries."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import IMPORTS, Query, Statement, fetch

_MOST_GROUPS = 50
_MOST_TAG_KEYS = 200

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
_RUN_ORDER = "rank, CASE WHEN rank = 1 THEN limit_at END, begun_at DESC, job, run"
_GROUP_ORDER = "in_trouble DESC, running DESC, runs DESC, value"
# One statement, since most of its cost is in `runs`. A page past the end is the last one.
_LISTING = f""", shown AS (
        SELECT *, count(*) OVER () AS total, row_number() OVER (ORDER BY {_RUN_ORDER}) - 1 AS place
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
           (SELECT list(groups ORDER BY {_GROUP_ORDER})[:$most_groups] FROM groups) AS groups,
           (SELECT count(*) FROM groups) AS group_count"""
# The same row, from each shard's row of `select_start` in the table `listing`.
_MERGED = f"""
    WITH counts AS (
        SELECT key, sum(value)::BIGINT AS runs
        FROM (SELECT unnest(map_entries(counts), recursive := true) FROM listing) GROUP BY key
    ), shown AS (
        SELECT * EXCLUDE (total, place), (SELECT runs FROM counts WHERE key = $show) AS total,
               row_number() OVER (ORDER BY {_RUN_ORDER}, shard) - 1 AS place
        FROM (SELECT shard, stale_since, unnest(runs, max_depth := 2) FROM listing)
    ), groups AS (
        SELECT value, sum(COLUMNS(* EXCLUDE value))::BIGINT
        FROM (SELECT unnest(groups, max_depth := 2) FROM listing) GROUP BY value
    )
    SELECT (SELECT map(list(key), list(runs)) FROM counts) AS counts,
           (SELECT list(shown ORDER BY place) FROM shown
            WHERE place // $size = least($page - 1, (total - 1) // $size)) AS runs,
           (SELECT list(groups ORDER BY {_GROUP_ORDER})[:{_MOST_GROUPS}] FROM groups) AS groups,
           (SELECT count(*) FROM groups) AS group_count"""
TAG_KEYS = f"""
    SELECT key, count(*) AS uses FROM (SELECT unnest(map_keys(tags)) AS key FROM internal.workers)
    GROUP BY key ORDER BY uses DESC, key LIMIT {_MOST_TAG_KEYS}"""
_MERGED_TAG_KEYS = f"""
    SELECT key FROM tag_keys GROUP BY key ORDER BY sum(uses) DESC, key LIMIT {_MOST_TAG_KEYS}"""


@dataclass(frozen=True)
class Group:
    value: str | None
    """None for the runs that lack the tag."""
    runs: int
    running: int
    in_trouble: int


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
    sql, params = select_start(chosen, now, group, show, size)
    [row] = fetch(query, sql, **{**params, "page": page, "most_groups": _MOST_GROUPS})
    return _read_listing(row)


def select_start(chosen: RunFilter, now: datetime, group: str, show: str, size: int) -> Statement:
    """One row with the counts, every group, and the first `size` runs."""
    condition, texts = chosen.to_sql()
    sql = _RANKED.format(imports=IMPORTS, condition=condition) + _LISTING
    params = {"now": now, "key": group, "show": show, "page": 1, "size": size, "most_groups": -1}
    return sql, params | texts


def merge_listings(shards: Query, *, show: str, page: int, size: int) -> tuple[Listing, list[str]]:
    """With the tags' keys. Each shard's runs must reach to the end of the page."""
    [row] = fetch(shards, _MERGED, show=show, page=page, size=size)
    return _read_listing(row), sorted(row["key"] for row in fetch(shards, _MERGED_TAG_KEYS))


def _read_listing(row: dict[str, Any]) -> Listing:
    groups = [Group(**found) for found in row["groups"] or []]
    return Listing(row["counts"] or {}, row["runs"] or [], groups, row["group_count"])


def list_tag_keys(query: Query) -> list[str]:
    """The commonest, in alphabetical order."""
    return sorted(row["key"] for row in fetch(query, TAG_KEYS))
