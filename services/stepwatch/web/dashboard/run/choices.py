"""What a run has to choose from, and what its page opens on where the URL does not say."""

from dataclasses import dataclass
from datetime import timedelta

from stepwatch.reports.runs import Run
from stepwatch.web.dashboard.fleet import choose_sparkline, draw_sparkline
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run.view import Axis
from stepwatch.wire.clocks import ELAPSED_METHOD, Clock, is_dated

MOST_NAMES = 1000

# The rollups know all but what is newer than their last pass.
_RECENTLY = timedelta(minutes=2)

_KINDS = f"""
    SELECT list(worker ORDER BY length(worker), worker)[:{MOST_NAMES}] AS workers,
           count(last_step_at) > 0 AS has_steps, count(last_step) > 0 AS has_step_numbers,
           count(*) FILTER (has_operations) > 0 AS has_operations,
           list(DISTINCT if(trains, 'train', 'infer'))
               FILTER (last_step_at IS NOT NULL) AS stepping,
           (SELECT list(phase) FROM internal.run_paces WHERE job = $job AND run = $run) AS phases,
           (SELECT list(DISTINCT if(device = 'cpu', 'cpu', 'gpu')) FROM utilization
            WHERE job = $job AND run = $run) AS devices
    FROM internal.workers WHERE job = $job AND run = $run"""
_CURVES = "SELECT allocator, points FROM internal.run_curves WHERE job = $job AND run = $run"
_FIRST_CURVES = """
    SELECT allocator, [arg_max({'at_micros': epoch_us(started_at), 'peak_bytes': peak_bytes,
                                'limit_bytes': limit_bytes}, started_at)] AS points
    FROM step_memory
    WHERE job = $job AND run = $run AND started_at >= $recently AND peak_bytes IS NOT NULL
    GROUP BY allocator"""
_METRICS = f"""
    SELECT phase, list(name ORDER BY name <> 'loss', name IN ('samples', 'tokens'), name)
                      [:{MOST_NAMES + 1}] AS names
    FROM (SELECT phase, name FROM rollup_metrics WHERE job = $job AND run = $run
          UNION
          SELECT phase, name FROM metrics
          WHERE job = $job AND run = $run AND started_at >= $recently)
    GROUP BY phase"""
_OPERATIONS_PHASES = """
    SELECT DISTINCT phase FROM operations WHERE job = $job AND run = $run AND phase IS NOT NULL"""
_ELAPSED = "SELECT 1 FROM step_memory WHERE job = $job AND run = $run AND method = $method LIMIT 1"


@dataclass(frozen=True)
class Choices:
    workers: list[str]
    # Training first. It is never empty.
    phases: list[str]
    allocators: list[str]
    fullest_allocator: str
    # By phase. A list that was cut short has one more than `MOST_NAMES`.
    metrics: dict[str, list[str]]
    # `cpu` and `gpu`, if their use was reported.
    devices: list[str]
    has_steps: bool
    has_operations: bool
    has_step_numbers: bool
    clock: Clock

    @property
    def axes(self) -> list[tuple[Axis, str]]:
        """Each with its label, the default first."""
        step: list[tuple[Axis, str]] = [("step", "step")]
        if self.clock == "dated":
            return [("time", "time (UTC)"), *step]
        step = step if self.has_step_numbers else []
        if self.clock == "elapsed":
            return [("time", "time since the start"), *step]
        return [*step, ("time", "reading")]

    def choose_metric(self, phase: str, wanted: str) -> str:
        """Another phase has other metrics, so a choice that it lacks gives way to its first."""
        names = self.metrics.get(phase, [])
        is_possible = wanted in names or len(names) > MOST_NAMES
        return wanted if wanted and is_possible else next(iter(names), "")


def read_choices(pages: Pages, run: Run) -> Choices:
    recent = {**run.key, "recently": run.last_seen_at - _RECENTLY}
    [kinds] = pages.rows(_KINDS, **run.key)
    metrics = {row["phase"]: row["names"] for row in pages.rows(_METRICS, **recent)}
    phases = {*(kinds["phases"] or ()), *(kinds["stepping"] or ()), *metrics}
    if kinds["has_operations"]:
        phases |= {row["phase"] for row in pages.rows(_OPERATIONS_PHASES, **run.key)}
    curves = pages.rows(_CURVES, **run.key) or pages.rows(_FIRST_CURVES, **recent)
    lines = [draw_sparkline(curve["allocator"], curve["points"]) for curve in curves]
    fullest = choose_sparkline(lines, None)
    return Choices(
        workers=kinds["workers"],
        phases=sorted(phases, reverse=True) or ["train"],
        allocators=sorted(line.allocator for line in lines),
        fullest_allocator=fullest.allocator if fullest else "",
        metrics=metrics,
        devices=kinds["devices"] or [],
        has_steps=kinds["has_steps"],
        has_operations=kinds["has_operations"],
        has_step_numbers=kinds["has_step_numbers"],
        clock=_read_clock(pages, run),
    )


def _read_clock(pages: Pages, run: Run) -> Clock:
    if is_dated(run.started_at):
        return "dated"
    return "elapsed" if pages.rows(_ELAPSED, **run.key, method=ELAPSED_METHOD) else "none"
