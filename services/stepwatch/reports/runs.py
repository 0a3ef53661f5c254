"""Listing runs, and finding the one that a name means."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, TypeVar

import pyarrow as pa

from stepwatch.errors import BadInputError
from stepwatch.reports.run_filter import RunFilter
from stepwatch.wire.times import WALL_CLOCK_MICROS

# Parameters are always values that JSON can hold, so a query may travel to a server. Several
# threads may call it at once.
Query = Callable[[str, Mapping[str, Any]], pa.Table]
# SQL and its parameters.
Statement = tuple[str, Mapping[str, Any]]

_First = TypeVar("_First")
_Second = TypeVar("_Second")

_MOST_CANDIDATES = 8

# A run with no date is as new as its import.
IMPORTS = f"""
    LEFT JOIN (SELECT job, run, max(stored_at) AS imported_at FROM internal.workers
               WHERE epoch_us(started_at) < {WALL_CLOCK_MICROS} GROUP BY ALL) USING (job, run)"""

_LIST = """
    SELECT job, run, status, started_at, last_seen_at, workers, tags, error,
           count(*) OVER () AS matches, coalesce(imported_at, started_at) AS begun_at
    FROM runs {imports}
    WHERE ($job::VARCHAR IS NULL OR job = $job) AND ($status::VARCHAR IS NULL OR status = $status)
      AND {condition}
    ORDER BY begun_at DESC, job, run LIMIT $limit"""

_EXACT = """
    SELECT job, run, status, started_at, last_seen_at, workers, tags, error
    FROM runs WHERE job = $job AND run = $name"""

_NAMED = """
    SELECT job, run, status, started_at, last_seen_at, workers, tags, error
    FROM runs WHERE ($job::VARCHAR IS NULL OR job = $job) AND $name IN (run, job || '/' || run)
    ORDER BY started_at DESC, job, run LIMIT $limit"""

_NEAREST_FIRST = """
    job = coalesce($job::VARCHAR, $name) DESC,
    greatest(jaro_winkler_similarity(run, $name),
             jaro_winkler_similarity(job || '/' || run, $name)) DESC,
    started_at DESC"""
_NEAREST = f"SELECT job, run FROM runs ORDER BY {_NEAREST_FIRST} LIMIT $limit"
# All the runs that a search for this job or this name could come up with.
CANDIDATES = f"""
    FROM runs QUALIFY job = $job::VARCHAR OR $name::VARCHAR IN (run, job || '/' || run)
        OR row_number() OVER (ORDER BY {_NEAREST_FIRST}) <= {_MOST_CANDIDATES}"""


@dataclass(frozen=True)
class Run:
    job: str
    run: str
    status: str
    started_at: datetime
    last_seen_at: datetime
    workers: int
    tags: Mapping[str, str]
    error: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Run":
        """The row may have other columns too."""
        return cls(**{field.name: row[field.name] for field in fields(cls)})

    @property
    def name(self) -> str:
        return f"{self.job}/{self.run}"

    @property
    def key(self) -> dict[str, str]:
        """The values of `$job` and `$run`."""
        return {"job": self.job, "run": self.run}


@dataclass(frozen=True)
class RunList:
    runs: tuple[Run, ...]
    # How many runs pass the filters, in the list or not.
    matches: int


def fetch(query: Query, sql: str, **params: Any) -> list[dict[str, Any]]:
    return list_rows(query(sql, params))


def list_rows(table: pa.Table) -> list[dict[str, Any]]:
    return list(table.to_pylist(maps_as_pydicts="lossy"))


def side_by_side(
    first: Callable[[], _First], second: Callable[[], _Second]
) -> tuple[_First, _Second]:
    """Call both at once, and wait for both even if one raises."""
    with ThreadPoolExecutor(1, "report") as pool:
        other = pool.submit(second)
        return first(), other.result()


def list_runs(
    query: Query,
    job: str | None = None,
    status: str | None = None,
    limit: int = 50,
    chosen: RunFilter | None = None,
) -> RunList:
    """The newest first."""
    sql, params = select_newest(job, status, limit, chosen or RunFilter())
    rows = fetch(query, sql, **params)
    return RunList(tuple(map(Run.of, rows)), rows[0]["matches"] if rows else 0)


def select_newest(job: str | None, status: str | None, limit: int, chosen: RunFilter) -> Statement:
    condition, texts = chosen.to_sql()
    sql = _LIST.format(imports=IMPORTS, condition=condition)
    return sql, {"job": job, "status": status, "limit": limit, **texts}


def find_run(query: Query, name: str, job: str | None = None) -> Run:
    """`name` is RUN or JOB/RUN. It is matched whole, since either part may hold slashes.

    Unless it means exactly one run, this raises `BadInputError`, which lists candidates.
    """
    rows = fetch(query, _EXACT, job=job, name=name) if job is not None else []
    rows = rows or fetch(query, _NAMED, job=job, name=name, limit=_MOST_CANDIDATES + 1)
    if len(rows) == 1:
        return Run.of(rows[0])
    if rows:
        more = ", and more" if len(rows) > _MOST_CANDIDATES else ""
        raise BadInputError(
            f"{name!r} could mean {_candidates(rows)}{more}: use JOB/RUN, or RUN with --job"
        )
    nearest = fetch(query, _NEAREST, job=job, name=name, limit=_MOST_CANDIDATES)
    within = "" if job is None else f" in the job {job!r}"
    hint = f"the nearest are {_candidates(nearest)}" if nearest else "the store has no runs"
    raise BadInputError(f"there is no run {name!r}{within}; {hint}")


def _candidates(rows: list[dict[str, Any]]) -> str:
    return ", ".join(
        f"{row['run']!r} of the job {row['job']!r}"
        if "/" in row["job"] + row["run"]
        else repr(f"{row['job']}/{row['run']}")
        for row in rows[:_MOST_CANDIDATES]
    )
