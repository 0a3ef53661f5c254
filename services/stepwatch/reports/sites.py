"""The lines that a run's alerts blame, with their stacks."""

from dataclasses import dataclass
from typing import Any

from stepwatch.reports.runs import Query, Run, fetch

# Those that an alert names, or else the largest, as of an imported snapshot.
_SITES = """
    WITH own AS (
        FROM memory_sites
        WHERE job = $job AND run = $run AND $worker IN ('', worker) AND kind <> 'unexplained'
    ), blamed AS (
        SELECT own.* FROM own JOIN alerts USING (job, run, worker)
        WHERE (file, line) = (cause_file, cause_line) AND line IS NOT NULL OR holder = cause_holder
    )
    SELECT worker, allocator, kind, file, line, code, holder, contents, bytes, bytes_per_step,
           stack, EXISTS (FROM blamed) AS is_blamed
    FROM (FROM blamed UNION ALL FROM own WHERE NOT EXISTS (FROM blamed))
    QUALIFY row_number() OVER (
        PARTITION BY kind, coalesce(if(kind = 'keeps', holder, NULL), file || ':' || line)
        ORDER BY line IS NULL, bytes_per_second IS NULL, reported_at DESC, worker) = 1
    ORDER BY kind DESC, bytes_per_second DESC NULLS LAST, bytes DESC NULLS LAST LIMIT $top"""


@dataclass(frozen=True)
class MemorySite:
    worker: str
    allocator: str
    kind: str
    file: str | None
    line: int | None
    code: str | None
    holder: str | None
    contents: str | None
    bytes: int | None
    bytes_per_step: float | None
    # Outermost first.
    stack: list[dict[str, Any]] | None
    # Whether an alert gives it as its cause.
    is_blamed: bool


def find_sites(query: Query, run: Run, top: int, worker: str = "") -> tuple[MemorySite, ...]:
    rows = fetch(query, _SITES, **run.key, worker=worker, top=top)
    return tuple(MemorySite(**row) for row in rows)
