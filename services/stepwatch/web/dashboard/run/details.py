"""The tables of a run's page, for the chosen worker, phase and zoom."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from stepwatch.reports.context import Worker, describe_workers
from stepwatch.reports.costs import OpCost, OperationCost, costliest_operations, costliest_ops
from stepwatch.reports.sites import MemorySite, find_sites
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run.choices import Choices
from stepwatch.web.dashboard.run.view import View

MOST_ROWS = 8
_MOST_WORKERS = 16

_TRACED = f"""
    SELECT worker, phase, step, step_id, started_at, count(*) OVER () AS total
    FROM (SELECT DISTINCT worker, phase, step, step_id, started_at FROM internal.all_traces
          WHERE {{chosen}} AND coalesce(step = $step::BIGINT, $step IS NULL))
    ORDER BY started_at DESC, worker LIMIT {MOST_ROWS}"""
_HAS = """
    SELECT EXISTS (FROM internal.all_traces WHERE {whole}) AS traces,
           EXISTS (FROM debug_tensors WHERE {whole} AND (nan_count > 0 OR inf_count > 0)) AS tensors
    """.format(whole="job = $job AND run = $run AND started_at BETWEEN $since AND $until")
_BAD_TENSORS = f"""
    WITH bad AS (
        SELECT node, output_slot, count(DISTINCT (worker, step, started_at)) AS steps,
               min(watched_at) AS first_at, count(*) OVER () AS total,
               unnest(arg_min(struct_pack(step, worker, nan_count, inf_count), watched_at))
        FROM debug_tensors WHERE {{chosen}} AND (nan_count > 0 OR inf_count > 0)
        GROUP BY node, output_slot ORDER BY first_at, node LIMIT {MOST_ROWS}
    )
    SELECT bad.*, file, line, code
    FROM bad LEFT JOIN (FROM op_sources WHERE job = $job AND run = $run) USING (node)
    ORDER BY first_at, node"""


@dataclass(frozen=True)
class Details:
    """None means that the run has no such thing, and empty that the filters leave none.

    A tuple of costs or sites that was cut short has one more than `MOST_ROWS`.
    """

    workers: tuple[Worker, ...]
    sites: tuple[MemorySite, ...]
    bad_tensors: list[dict[str, Any]] | None
    traced: list[dict[str, Any]] | None
    ops_by_lane: list[tuple[OpCost, ...]]
    ops_by_memory: tuple[OpCost, ...]
    operations: tuple[OperationCost, ...] | None


def read_details(pages: Pages, view: View, choices: Choices, step: str) -> Details:
    """`step` is the number of a traced step to find, as it was typed."""
    run, filters, top = view.run, view.filters, MOST_ROWS + 1

    def read(sql: str, **params: Any) -> list[dict[str, Any]]:
        chosen = sql.format(chosen=filters.condition)
        return pages.rows(chosen, **run.key, **filters.params, **params)

    [has] = pages.rows(_HAS, **view.span)
    number = int(step) if step.isdecimal() and len(step) < 19 else None
    by_time, by_memory = (
        costliest_ops(pages.query, run, top, filters=filters) if has["traces"] else ((), ())
    )
    return Details(
        workers=describe_workers(pages.query, run, _MOST_WORKERS, filters),
        sites=find_sites(pages.query, run, top, view.worker),
        bad_tensors=read(_BAD_TENSORS) if has["tensors"] else None,
        traced=read(_TRACED, step=number) if has["traces"] else None,
        ops_by_lane=[tuple(ops) for _, ops in groupby(by_time, lambda op: op.lane)],
        ops_by_memory=by_memory,
        operations=costliest_operations(pages.query, run, top, filters)
        if choices.has_operations
        else None,
    )
