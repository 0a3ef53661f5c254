"""Alerts, open and past, and the silences that hold back their notifications."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response

from stepwatch.alerts.silence_scopes import KnownNames
from stepwatch.alerts.silences import Scope, exact_name, unsilenced_workers
from stepwatch.reports.run_filter import RunFilter
from stepwatch.web.dashboard import silences
from stepwatch.web.dashboard.pages import Pages, clamp_page

PAGE_ALERTS = 25

State = Literal["", "firing", "pending", "resolved"]

_CHOSEN = "$job IN ('', job) AND $run IN ('', run) AND $rule IN ('', rule)"
# The fleet's search, which here finds a rule's name as if it were part of the run's.
_SEARCHED = """
    AND (job, run, rule) IN (
        SELECT alert_group FROM (
            SELECT (job, run, rule) AS alert_group, job, run || ' ' || rule AS run, tags
            FROM (SELECT DISTINCT job, run, rule FROM alerts) LEFT JOIN runs USING (job, run))
        WHERE {condition})"""
_COUNTS = "SELECT state, count(*) AS alerts FROM alerts WHERE {chosen} GROUP BY ALL"
# Stepwatch's own alerts, and some of SQL rules, name no run that has a page.
_PAGE = f"""
    SELECT *, EXISTS (FROM internal.workers w WHERE w.job = a.job AND w.run = a.run) AS has_run,
           (SELECT count(DISTINCT worker) FROM alerts o
            WHERE (o.job, o.run, o.rule) = (a.job, a.run, a.rule) AND o.state <> 'resolved'
           ) AS open_workers
    FROM alerts a WHERE {{chosen}} AND $state IN ('', state)
    ORDER BY list_position(['firing', 'pending'], state),
             coalesce(resolved_at, fired_at, pending_at) DESC,
             job, run, rule, length(worker), worker, phase, allocator, pending_at
    LIMIT {PAGE_ALERTS} OFFSET $skip"""
_RULES = "SELECT DISTINCT rule FROM alerts ORDER BY rule"
_SILENCES = "FROM silences WHERE ends_at > $now ORDER BY ends_at, id"


def add_routes(router: APIRouter, pages: Pages) -> None:
    silences.add_routes(router, pages)

    @router.get("/alerts")
    def list_alerts(
        q: Annotated[str, Query(max_length=1000)] = "",
        job: str = "",
        run: str = "",
        rule: str = "",
        state: State = "",
        page: Annotated[int, Query(ge=1, le=10**9)] = 1,
    ) -> Response:
        names = {"job": job, "run": run, "rule": rule}
        condition, texts = RunFilter(q).to_sql()
        chosen = _CHOSEN + (_SEARCHED.format(condition=condition) if texts else "")
        params = names | texts
        counted = pages.rows(_COUNTS.format(chosen=chosen), **params)
        counts = {row["state"]: row["alerts"] for row in counted}
        counts[""] = sum(counts.values())
        page = clamp_page(page, PAGE_ALERTS, counts.get(state, 0))
        alerts = pages.rows(
            _PAGE.format(chosen=chosen), **params, state=state, skip=(page - 1) * PAGE_ALERTS
        )
        now = datetime.now(UTC)
        in_force = _list_silences(pages, now)
        scopes = [silence["scope"] for silence in in_force]
        for alert in alerts:
            alert["is_silenced"] = alert["state"] != "resolved" and not unsilenced_workers(
                scopes, alert["job"], alert["run"], alert["rule"], [alert["worker"]]
            )
        filters = {"q": q, **names, "state": state}
        view = filters | {"page": page if page > 1 else ""}
        return pages.render(
            "alerts.html",
            filters=filters,
            back=urlencode({name: value for name, value in view.items() if value}),
            page=page,
            size=PAGE_ALERTS,
            counts=counts,
            rules=[row["rule"] for row in pages.rows(_RULES)],
            alerts=alerts,
            silences=in_force,
            exact_name=exact_name,
            now=now,
        )


def _list_silences(pages: Pages, now: datetime) -> list[dict[str, Any]]:
    """Those in force, each with what it covers, and with the reason if that can only be nothing."""
    known = KnownNames(pages.query)
    rows = pages.rows(_SILENCES, now=now)
    for row in rows:
        scope = row["scope"] = Scope(*(row[name] for name in Scope._fields))
        row["coverage"] = known.count_covered(scope)
        row["doubt"] = None
        if not row["coverage"].alerts:
            row["doubt"] = known.explain_unknown_job(scope) or known.explain_unknown_rule(scope)
    return rows
