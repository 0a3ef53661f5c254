"""Alerts, open and past, and the silences that hold back their notifications."""

import glob
import math
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from stepwatch.alerts.silences import Scope, Silence, exact_name, save_silence, unsilenced_workers
from stepwatch.errors import BadInputError
from stepwatch.web.dashboard.forms import Form
from stepwatch.web.dashboard.pages import Pages, link

PAGE_ALERTS = 25
_LENGTHS = {
    "30m": ("30 minutes", timedelta(minutes=30)),
    "2h": ("2 hours", timedelta(hours=2)),
    "8h": ("8 hours", timedelta(hours=8)),
    "1d": ("1 day", timedelta(days=1)),
    "1w": ("1 week", timedelta(weeks=1)),
}
_BLANK = dict.fromkeys((*Scope._fields, "reason", "globs"), "") | {"length": "2h"}

State = Literal["", "firing", "pending", "resolved"]

_CHOSEN = "$job IN ('', job) AND $run IN ('', run) AND $rule IN ('', rule)"
_COUNTS = f"SELECT state, count(*) AS alerts FROM alerts WHERE {_CHOSEN} GROUP BY ALL"
# Stepwatch's own alerts, and some of SQL rules, name no run that has a page.
_PAGE = f"""
    SELECT *, EXISTS (FROM internal.workers w WHERE w.job = a.job AND w.run = a.run) AS has_run
    FROM alerts a WHERE {_CHOSEN} AND $state IN ('', state)
    ORDER BY list_position(['firing', 'pending'], state),
             coalesce(resolved_at, fired_at, pending_at) DESC,
             job, run, rule, worker, phase, allocator, pending_at
    LIMIT {PAGE_ALERTS} OFFSET $skip"""
_RULES = "SELECT DISTINCT rule FROM alerts ORDER BY rule"
_SILENCES = "FROM silences WHERE ends_at > $now ORDER BY ends_at, id"


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/alerts")
    def list_alerts(
        job: str = "",
        run: str = "",
        rule: str = "",
        state: State = "",
        page: Annotated[int, Query(ge=1, le=10**9)] = 1,
    ) -> Response:
        chosen = {"job": job, "run": run, "rule": rule}
        counts = {row["state"]: row["alerts"] for row in pages.rows(_COUNTS, **chosen)}
        counts[""] = sum(counts.values())
        page = max(min(page, math.ceil(counts.get(state, 0) / PAGE_ALERTS)), 1)
        alerts = pages.rows(_PAGE, **chosen, state=state, skip=(page - 1) * PAGE_ALERTS)
        now = datetime.now(UTC)
        silences = pages.rows(_SILENCES, now=now)
        scopes = [Scope(*(row[name] for name in Scope._fields)) for row in silences]
        for alert in alerts:
            alert["is_silenced"] = alert["state"] != "resolved" and not unsilenced_workers(
                scopes, alert["job"], alert["run"], alert["rule"], [alert["worker"]]
            )
        return pages.render(
            "alerts.html",
            chosen=chosen,
            state=state,
            page=page,
            size=PAGE_ALERTS,
            counts=counts,
            rules=[row["rule"] for row in pages.rows(_RULES)],
            alerts=alerts,
            silences=silences,
            exact_name=exact_name,
            now=now,
        )

    def show_form(fields: dict[str, str], error: str | None = None) -> Response:
        lengths = [(value, label) for value, (label, _) in _LENGTHS.items()]
        status = 400 if error else 200
        return pages.render("silence.html", status, fields=fields, lengths=lengths, error=error)

    @router.get("/silence")
    def propose_silence(job: str = "", run: str = "", worker: str = "", rule: str = "") -> Response:
        return show_form(_BLANK | {"job": job, "run": run, "worker": worker, "rule": rule})

    @router.post("/silence")
    def add_silence(form: Form) -> Response:
        fields = _BLANK | form
        try:
            silence = _make_silence(fields, datetime.now(UTC))
        except BadInputError as error:
            return show_form(fields, str(error))
        save_silence(pages.store, silence)
        return RedirectResponse(link("alerts"), 303)

    @router.post("/end-silence")
    def end_silence(form: Form) -> Response:
        rows = pages.rows("FROM silences WHERE id = $id", id=form.get("id", ""))
        if not rows:
            raise BadInputError("there is no such silence")
        ends_at = min(rows[0]["ends_at"], datetime.now(UTC))
        save_silence(pages.store, Silence.model_validate(rows[0] | {"ends_at": ends_at}))
        return RedirectResponse(link("alerts"), 303)


def _make_silence(fields: dict[str, str], now: datetime) -> Silence:
    """A name means only itself unless globs were asked for, and an empty one means all."""
    if not fields["job"]:
        raise BadInputError("A silence needs a job. For all jobs, enter * and turn wildcards on.")
    if fields["length"] not in _LENGTHS:
        raise BadInputError("Choose how long the silence lasts.")
    patterns = {
        name: (fields[name] if fields["globs"] else glob.escape(fields[name])) or "*"
        for name in Scope._fields
    }
    _, length = _LENGTHS[fields["length"]]
    try:
        return Silence(
            **patterns, created_at=now, ends_at=now + length, reason=fields["reason"] or None
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInputError(f"The {first['loc'][0]} was refused. {first['msg']}.") from error
