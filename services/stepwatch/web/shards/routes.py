"""The whole fleet's lists and silences, for programs. Every answer names the shards it lacks."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import pyarrow as pa
from fastapi import APIRouter, Query, Response

from stepwatch.alerts.silence_scopes import check_silence, list_silences
from stepwatch.alerts.silences import Silence
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import find_run
from stepwatch.store.render import plain, plain_rows, to_json
from stepwatch.web.shards import questions
from stepwatch.web.shards.fleet import Fleet, Missing
from stepwatch.web.shards.peer_routes import peer_routes

Limit = Annotated[int, Query(ge=1, le=100_000)]


def fleet_routes(fleet: Fleet) -> APIRouter:
    """Put it before `alert_routes`, whose `POST /v1/silences` it replaces."""
    router = APIRouter()
    router.include_router(peer_routes(fleet))

    def reply(missing: Sequence[Missing], **content: Any) -> Response:
        about = {"shard": fleet.shard, "shards": fleet.shards}
        text = to_json(content | about | {"missing": [plain(asdict(m)) for m in missing]})
        return Response(text, media_type="application/json")

    def add_failing(missing: Sequence[Missing]) -> list[Missing]:
        """A shard may answer questions and yet refuse silences."""
        by_shard = {absent.shard: absent for absent in (*fleet.list_failing(), *missing)}
        return [by_shard[shard] for shard in sorted(by_shard)]

    @router.get("/v1/shards")
    def list_shards() -> Response:
        """Which shard this is, how many there are, and which of them do not answer."""
        lists = fleet.lists()
        lists.gather(questions.Ping())
        return reply(add_failing(lists.missing))

    @router.get("/v1/runs")
    def list_runs(
        job: str | None = None,
        status: str | None = None,
        tag: Annotated[tuple[str, ...], Query()] = (),
        host: str = "",
        limit: Limit = 50,
    ) -> Response:
        """All shards' runs, the newest first."""
        lists, chosen = fleet.lists(), RunFilter(tags=tag, host=host)
        runs, matches = lists.newest_runs(
            questions.NewestRuns(job=job, status=status, size=limit, chosen=chosen)
        )
        return reply(lists.missing, runs=_as_records(runs), matches=matches)

    @router.get("/v1/run")
    def show_run(name: str, job: str | None = None) -> Response:
        """The run that RUN or JOB/RUN means, with its shard."""
        lists = fleet.lists()
        try:
            run = find_run(lists.look_up, name, job)
        except BadInputError as error:
            if not lists.missing:
                raise
            raise UnavailableError(f"{error}; {'; '.join(map(str, lists.missing))}") from error
        found = plain(asdict(run)) | {"shard": lists.find_live_owner(run)}
        return reply(lists.missing, run=found)

    @router.get("/v1/alerts")
    def list_alerts(job: str | None = None, limit: Limit = 100_000) -> Response:
        """All shards' alerts, the open ones first."""
        lists = fleet.lists()
        found = lists.alerts_of_job(job, limit)
        return reply(
            lists.missing,
            columns=found.table.column_names,
            alerts=_as_records(found.table),
            truncated=found.truncated,
        )

    @router.get("/v1/silences")
    def show_silences(wanted: Annotated[str | None, Query(alias="id")] = None) -> Response:
        """Those in force, or the one with this id, each with what it covers on all shards."""
        lists = fleet.lists()
        # With no silence nothing else would be asked, and a shard that is down would go unnamed.
        lists.gather(questions.Ping())
        rows = list_silences(fleet.query, lists.known_names(), wanted)
        return reply(add_failing(lists.missing), silences=plain(rows))

    @router.post("/v1/silences", include_in_schema=False)
    def put_silence(silence: Silence, response: Response) -> Silence:
        fleet.sync()
        checked = check_silence(fleet.store, silence, fleet.lists().known_names())
        saved, lacking = fleet.save_silence(checked)
        if lacking:
            response.headers["Stepwatch-Missing-Shards"] = ",".join(map(str, lacking))
        return saved

    return router


def _as_records(table: pa.Table) -> list[dict[str, Any]]:
    return [dict(zip(table.column_names, row, strict=True)) for row in plain_rows(table)]
