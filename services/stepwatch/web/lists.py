"""What the pages list, out of one store. `shards/lists.py` lists the same for several."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from stepwatch.alerts.silence_scopes import KnownNames
from stepwatch.reports.alerts import AlertFilter, AlertListing, list_alerts
from stepwatch.reports.comparison import Comparison, compare_runs
from stepwatch.reports.fleet import Listing, list_fleet, list_tag_keys
from stepwatch.reports.hosts import Host, list_hosts
from stepwatch.reports.jobs import RECENT_JOBS, RECENT_NAMES
from stepwatch.reports.run_figures import FIGURES
from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import Query, Run, fetch

if TYPE_CHECKING:
    from stepwatch.web.shards.fleet import Missing

Rows = list[dict[str, Any]]

HAS_HOSTS = "SELECT 1 AS found FROM internal.workers WHERE host IS NOT NULL LIMIT 1"


class Lists:
    """For one request."""

    def __init__(self, query: Query) -> None:
        self._query = query

    @property
    def missing(self) -> Sequence["Missing"]:
        """The shards that have failed to answer so far."""
        return ()

    def runs(
        self, chosen: RunFilter, now: datetime, group: str, show: str, page: int, size: int
    ) -> tuple[Listing, list[str]]:
        """With the keys of the tags."""
        found = list_fleet(self._query, chosen, now, group=group, show=show, page=page, size=size)
        return found, list_tag_keys(self._query)

    def figures(self, runs: Rows) -> dict[str, Rows]:
        """The rows of each of `FIGURES`, for these runs of a listing."""
        names = {"jobs": [row["job"] for row in runs], "runs": [row["run"] for row in runs]}
        return {name: fetch(self._query, sql, **names) for name, sql in FIGURES.items()}

    def hosts(self, search: str, since: datetime, page: int, size: int) -> tuple[list[Host], int]:
        return list_hosts(self._query, search, since, page, size)

    def has_hosts(self) -> bool:
        return bool(fetch(self._query, HAS_HOSTS))

    def alerts(self, chosen: AlertFilter, page: int, size: int) -> AlertListing:
        return list_alerts(self._query, chosen, page, size)

    def known_names(self) -> KnownNames:
        return KnownNames(self._query)

    def recent_jobs(self, *, names_only: bool) -> Rows:
        return fetch(self._query, RECENT_NAMES if names_only else RECENT_JOBS)

    def look_up(self, sql: str, params: Mapping[str, Any]) -> pa.Table:
        """A `Query` for runs by `$job` or `$name`, in `runs` or `internal.workers`."""
        return self._query(sql, params)

    def compare(self, a: Run, b: Run) -> Comparison:
        """The runs must come from `look_up`."""
        return compare_runs(self._query, a, b)
