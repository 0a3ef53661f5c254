"""What the pages and the API list, merged from all the shards."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from stepwatch.alerts.silence_scopes import NAME_LISTS, KnownNames
from stepwatch.errors import UnavailableError
from stepwatch.queries.guard import Result, run_query
from stepwatch.reports.alerts import OF_JOB, AlertFilter, AlertListing, merge_alerts
from stepwatch.reports.comparison import Comparison, compare_runs
from stepwatch.reports.fleet import Listing, merge_listings
from stepwatch.reports.hosts import CHOSEN_STAYS, Host, list_hosts
from stepwatch.reports.jobs import MERGED_JOBS
from stepwatch.reports.run_figures import FIGURES
from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import Run, fetch, list_rows
from stepwatch.store.render import ARROW, to_json
from stepwatch.web.lists import Lists, Rows
from stepwatch.web.shards import questions
from stepwatch.web.shards.fleet import Fleet, Missing
from stepwatch.web.shards.peers import PeerError
from stepwatch.web.shards.tables import Tables, querying
from stepwatch.wire.params import encode_params
from stepwatch.wire.shards import find_shard

QUERY_PATH = "/v1/shard/query"

_NEWEST = """
    SELECT * EXCLUDE (matches, begun_at) FROM runs ORDER BY begun_at DESC, job, run LIMIT $size"""
_AS_WORKERS = "CREATE VIEW internal.workers AS FROM runs"
_NAME_LISTS = {sql: name for name, sql in NAME_LISTS.items()}


class FleetLists(Lists):
    """Each row of runs or alerts also has its `shard`, and `stale_since` if that is missing."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet.query)
        self._fleet = fleet
        self._missing: dict[int, Missing] = {}
        self._candidates: dict[questions.Candidates, Tables] = {}

    @property
    def missing(self) -> Sequence[Missing]:
        failed = sorted(self._missing.values(), key=lambda absent: absent.shard)
        return [*failed, *self._fleet.list_unlisted()]

    def gather(self, question: questions.Question, shards: set[int] | None = None) -> Tables:
        return self._fleet.gather(question, self._missing, shards)

    def runs(
        self, chosen: RunFilter, now: datetime, group: str, show: str, page: int, size: int
    ) -> tuple[Listing, list[str]]:
        start = questions.RankedRuns(
            chosen=chosen, now=now, group=group, show=show, size=page * size
        )
        with querying(self.gather(start)) as shards:
            return merge_listings(shards, show=show, page=page, size=size)

    def figures(self, runs: Rows) -> dict[str, Rows]:
        names = questions.Figures(jobs=[r["job"] for r in runs], runs=[r["run"] for r in runs])
        tables = self.gather(names, {row["shard"] for row in runs})
        return {name: list_rows(tables[name]) if name in tables else [] for name in FIGURES}

    def newest_runs(self, question: questions.NewestRuns) -> tuple[pa.Table, int]:
        """With how many runs match, in the table or not."""
        tables = self.gather(question)
        matches = {row["shard"]: row["matches"] for row in list_rows(tables["runs"])}
        with querying(tables) as shards:
            return shards(_NEWEST, {"size": question.size}), sum(matches.values())

    def hosts(self, search: str, since: datetime, page: int, size: int) -> tuple[list[Host], int]:
        # A host may serve jobs of every shard, so no shard can rank it alone.
        with querying(self.gather(questions.Stays(words=search.split(), since=since))) as shards:
            return list_hosts(shards, search, since, page, size, CHOSEN_STAYS)

    def has_hosts(self) -> bool:
        return bool(len(self.gather(questions.HasHosts())["found"]))

    def alerts(self, chosen: AlertFilter, page: int, size: int) -> AlertListing:
        start = questions.RankedAlerts(chosen=chosen, size=page * size)
        with querying(self.gather(start)) as shards:
            return merge_alerts(shards, chosen, page, size)

    def alerts_of_job(self, job: str | None, size: int) -> Result:
        with querying(self.gather(questions.JobAlerts(job=job, size=size + 1))) as shards:
            table = shards(OF_JOB, {"job": job})
        return Result(table.slice(0, size), len(table) > size)

    def known_names(self) -> KnownNames:
        def query(sql: str, params: Mapping[str, Any]) -> pa.Table:
            question = questions.Names.model_validate({"of": _NAME_LISTS[sql], "within": params})
            return self.gather(question)["names"]

        return KnownNames(query, self._fleet.settings.alerts)

    def recent_jobs(self, *, names_only: bool) -> Rows:
        with querying(self.gather(questions.Jobs())) as shards:
            return fetch(shards, MERGED_JOBS)

    def look_up(self, sql: str, params: Mapping[str, Any]) -> pa.Table:
        question = questions.Candidates(job=params.get("job"), name=params.get("name"))
        if question not in self._candidates:
            self._candidates[question] = self.gather(question)
        with querying(self._candidates[question], _AS_WORKERS) as shards:
            return shards(sql, params)

    def find_owner(self, job: str, run: str) -> int | None:
        """The shard that has the run, or had it when last seen.

        The hash says where to look first. Runs from before shards were added lie elsewhere.
        """
        question, own = questions.Holds(job=job, run=run), self._fleet.shard
        likely = find_shard(job, self._fleet.shards)
        for shards in ({own}, {likely} - {own}, {*self._fleet.peers} - {likely}):
            if found := self.gather(question, shards).get("found"):
                return int(found["shard"][0].as_py())
        return None

    def find_live_owner(self, run: Run) -> int:
        """Raises `UnavailableError` if its shard does not answer."""
        shard = self.find_owner(run.job, run.run)
        if shard is None:
            raise UnavailableError(f"no shard that answers has the run {run.name!r} any more")
        if absent := self._missing.get(shard):
            raise UnavailableError(
                f"the run {run.name!r} was last seen as {run.status}, but its {absent}"
            )
        return shard

    def compare(self, a: Run, b: Run) -> Comparison:
        shard_a, shard_b = self.find_live_owner(a), self.find_live_owner(b)

        def query(sql: str, params: Mapping[str, Any]) -> pa.Table:
            shard = shard_a if a.key.items() <= params.items() else shard_b
            if shard == self._fleet.shard:
                return self._query(sql, params)
            result = self.run_sql(shard, sql, params)
            if result.truncated:
                raise UnavailableError(f"shard {shard} cut its answer: raise query_rows there")
            return result.table

        return compare_runs(query, a, b, are_apart=shard_a != shard_b)

    def run_sql(self, shard: int, sql: str, params: Mapping[str, Any]) -> Result:
        """As a user's query, in one of that shard's query processes."""
        if shard == self._fleet.shard:
            return run_query(self._fleet.store, sql, params, self._fleet.limits)
        if (peer := self._fleet.peers.get(shard)) is None:
            raise UnavailableError(f"shard {shard} is not in this shard's shard_urls")
        body = to_json({"sql": sql, "typed_params": encode_params(params)})
        try:
            peer.check_responsive()
            answer = peer.read(f"{QUERY_PATH}?shard={shard}", body, {"Accept": ARROW})
        except PeerError as error:
            raise UnavailableError(str(Missing(shard, peer.url, str(error)))) from error
        table = pa.ipc.open_stream(answer.content).read_all()
        return Result(table, answer.headers["Stepwatch-Truncated"] == "true")
