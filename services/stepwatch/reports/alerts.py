"""The alerts that a filter selects, a page at a time, the open ones first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import Query, Statement, fetch

_CHOSEN = "$job IN ('', job) AND $run IN ('', run) AND $rule IN ('', rule)"
# The fleet's search, which here finds a rule's name as if it were part of the run's.
_SEARCHED = """
    AND (job, run, rule) IN (
        SELECT alert_group FROM (
            SELECT (job, run, rule) AS alert_group, job, run || ' ' || rule AS run, tags
            FROM (SELECT DISTINCT job, run, rule FROM alerts) LEFT JOIN runs USING (job, run))
        WHERE {condition})"""
_COUNTS = "SELECT state, count(*) AS alerts FROM alerts WHERE {chosen} GROUP BY ALL"
_ORDER = """
    list_position(['firing', 'pending'], state), coalesce(resolved_at, fired_at, pending_at) DESC,
    job, run, rule, length(worker), worker, phase, allocator, pending_at"""
# Stepwatch's own alerts, and some of SQL rules, name no run that has a page.
_PAGE = f"""
    SELECT *, EXISTS (FROM internal.workers w WHERE w.job = a.job AND w.run = a.run) AS has_run,
           (SELECT count(DISTINCT worker) FROM alerts o
            WHERE (o.job, o.run, o.rule) = (a.job, a.run, a.rule) AND o.state <> 'resolved'
           ) AS open_workers
    FROM alerts a WHERE {{chosen}} AND $state IN ('', state)
    ORDER BY {_ORDER} LIMIT $size OFFSET $skip"""
_RULES = "SELECT DISTINCT rule FROM alerts ORDER BY rule"

_MERGED: dict[str, Statement] = {
    "counts": ("SELECT state, sum(alerts)::BIGINT AS alerts FROM counts GROUP BY state", {}),
    "rules": ("SELECT DISTINCT rule FROM rules ORDER BY rule", {}),
}
_MERGED_PAGE = f"FROM alerts ORDER BY {_ORDER}, shard LIMIT $size OFFSET $skip"

# What the `alerts` command and the API list.
OF_JOB = """
    FROM alerts WHERE $job::VARCHAR IS NULL OR job = $job
    ORDER BY list_position(['firing', 'pending'], state), pending_at DESC, job, run, worker"""


@dataclass(frozen=True)
class AlertFilter:
    """What is empty leaves nothing out."""

    q: str = ""
    job: str = ""
    run: str = ""
    rule: str = ""
    state: str = ""


@dataclass(frozen=True)
class AlertListing:
    counts: dict[str, int]
    """By state, whatever the filter's state, with "" for all."""
    alerts: list[dict[str, Any]]
    page: int
    """The last one, if the one that was asked for is past the end."""
    rules: list[str]
    """All that have had an alert."""


def select_alerts(chosen: AlertFilter, size: int) -> dict[str, Statement]:
    """The counts, the rules, and the first `size` alerts."""
    condition, texts = RunFilter(chosen.q).to_sql()
    where = _CHOSEN + (_SEARCHED.format(condition=condition) if texts else "")
    params = {"job": chosen.job, "run": chosen.run, "rule": chosen.rule} | texts
    start = {"state": chosen.state, "size": size, "skip": 0}
    return {
        "counts": (_COUNTS.format(chosen=where), params),
        "rules": (_RULES, {}),
        "alerts": (_PAGE.format(chosen=where), {**params, **start}),
    }


def list_alerts(query: Query, chosen: AlertFilter, page: int, size: int) -> AlertListing:
    return _read(query, select_alerts(chosen, size), chosen.state, page, size)


def merge_alerts(shards: Query, chosen: AlertFilter, page: int, size: int) -> AlertListing:
    """From the shards' tables of `select_alerts`, which must reach to the end of the page."""
    statements: dict[str, Statement] = {**_MERGED, "alerts": (_MERGED_PAGE, {"size": size})}
    return _read(shards, statements, chosen.state, page, size)


def _read(
    query: Query, statements: Mapping[str, Statement], state: str, page: int, size: int
) -> AlertListing:
    def read(name: str, **more: int) -> list[dict[str, Any]]:
        sql, params = statements[name]
        return fetch(query, sql, **{**params, **more})

    counts = {row["state"]: row["alerts"] for row in read("counts")}
    counts[""] = sum(counts.values())
    page = max(min(page, -(-counts.get(state, 0) // size)), 1)
    alerts = read("alerts", skip=(page - 1) * size)
    return AlertListing(counts, alerts, page, [row["rule"] for row in read("rules")])
