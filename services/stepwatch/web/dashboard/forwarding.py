"""Fetches a run's page, charts and downloads from the shard that has the run.

It never redirects, since a browser may have no way to reach a chosen shard.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import Request, Response

from stepwatch.errors import BadInputError
from stepwatch.reports.runs import find_run
from stepwatch.web.api.streaming import make_query_threads
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.shards.fleet import Fleet, Missing
from stepwatch.web.shards.lists import FleetLists
from stepwatch.web.shards.peer_routes import answer_as_shard
from stepwatch.web.shards.peers import SHARD_HEADER, PeerError
from stepwatch.wire.shards import find_shard

_OF_A_RUN = ("/run", "/chart", "/trace")
_PASSED_BACK = (
    *("content-type", "content-disposition", "location", "cache-control"),
    *("content-security-policy", "x-content-type-options", "referrer-policy"),
)


class Forwarder:
    def __init__(self, pages: Pages, fleet: Fleet) -> None:
        self._pages, self._fleet = pages, fleet
        self._in_thread = make_query_threads()

    async def answer(
        self, request: Request, here: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """Call it for every page. `here` answers from this shard."""
        path, params = request.scope["path"], request.query_params
        if request.method != "GET":
            return await here(request)
        if SHARD_HEADER in request.headers:
            return await answer_as_shard(self._fleet, request, here)
        response = None
        if path in _OF_A_RUN and "job" in params and "run" in params:
            response = await self._in_thread(
                lambda: self._show_run(request, params["job"], params["run"])
            )
        # A long query waits on the shard that took the login. Another site may not have it run.
        elif path == "/sql" and "draft" in params and not request.state.is_foreign:
            peers = {str(shard): shard for shard in self._fleet.peers}
            if (shard := peers.get(params.get("shard", ""))) is not None:
                response = await self._in_thread(lambda: self._fetch_draft(request, shard))
        return response or await here(request)

    def _show_run(self, request: Request, job: str, run: str) -> Response | None:
        lists = self._fleet.lists()
        shard = lists.find_owner(job, run)
        missing = {absent.shard: absent for absent in lists.missing}
        if shard == self._fleet.shard:
            return None
        if shard is not None and shard not in missing:
            try:
                return self._fetch(request, shard)
            except PeerError as error:
                missing[shard] = Missing(shard, self._fleet.peers[shard].url, str(error))
        if shard is None:
            likely = find_shard(job, self._fleet.shards)
            if likely not in missing:
                return self._explain_unknown(request, lists, job, run)
        absent = missing[likely if shard is None else shard]
        last_seen = None
        with suppress(BadInputError):
            last_seen = find_run(lists.look_up, run, job)
        return self._pages.render(
            "run_away.html", 503, job=job, run=run, absent=absent, last_seen=last_seen
        )

    def _explain_unknown(
        self, request: Request, lists: FleetLists, job: str, run: str
    ) -> Response | None:
        try:
            find_run(lists.look_up, run, job)
        except BadInputError as error:
            if request.scope["path"] == "/run":
                return self._pages.render(
                    "run_unknown.html", job=job, run=run, reason=str(error), missing=lists.missing
                )
        return None

    def _fetch_draft(self, request: Request, shard: int) -> Response | None:
        with suppress(PeerError):
            return self._fetch(request, shard)
        return None

    def _fetch(self, request: Request, shard: int) -> Response:
        target = f"{request.scope['path']}?{request.query_params}"
        answer = self._fleet.peers[shard].get_page(target)
        headers = {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
        return Response(answer.content, answer.status_code, headers)
