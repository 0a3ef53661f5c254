"""`memory_limit` and `memory_regression`: a peak that is too high."""

import math
from datetime import datetime

import numpy as np
from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import MemoryLimit, MemoryRegression
from stepwatch.alerts.findings import Finding, Key, Points, Slack, State, as_step
from stepwatch.units import format_bytes

_CALM_STEPS = 100
_CALM_SHARE = 0.95
_LEAST_REGRESSION_BYTES = 32 << 20

# Only runs that had ended when this one began, so that a backtest sees what the live rule saw. The
# rollups have their peaks, but for any minutes that are still stale.
_EARLIER_PEAKS = """
    WITH earlier AS (
        SELECT job, run, started_at FROM runs
        WHERE job = $job AND run <> $run
          AND last_seen_at <= (SELECT started_at FROM runs WHERE job = $job AND run = $run)
        ORDER BY started_at DESC LIMIT $runs
    )
    SELECT phase, allocator, max(peak), arg_max(run, peak)
    FROM (
        SELECT job, run, phase, allocator, max_peak_bytes AS peak FROM rollup_memory
        WHERE job = $job AND window_minutes = 1
        UNION ALL
        SELECT job, run, phase, allocator, peak_bytes FROM step_memory
        WHERE job = $job AND started_at >= $stale_from
    )
    SEMI JOIN earlier USING (job, run)
    WHERE peak IS NOT NULL
    GROUP BY ALL"""
_STALE_FROM = "SELECT min(window_end) - INTERVAL 1 MINUTE FROM internal.stale_minutes WHERE job = ?"

EarlierPeaks = dict[tuple[str, str], tuple[int, str]]
"""By phase and allocator: the highest peak, and its run."""


def read_earlier_peaks(db: DuckDBPyConnection, job: str, run: str, runs: int) -> EarlierPeaks:
    stale_from: datetime | None = db.execute(_STALE_FROM, [job]).fetchall()[0][0]
    params = {"job": job, "run": run, "runs": runs, "stale_from": stale_from}
    rows = db.execute(_EARLIER_PEAKS, params).fetchall()
    return {(phase, allocator): (peak, other) for phase, allocator, peak, other in rows}


class LimitWatch:
    """Each time that it fires again it waits twice as long to resolve, so spikes cannot flap it."""

    def __init__(self, key: Key, rule: MemoryLimit, firing: bool) -> None:
        self._key, self._fraction, self._firing = key, rule.fraction, firing
        self._calm, self._patience = 0, _CALM_STEPS

    def prime(self, points: Points) -> None:
        pass

    def feed(self, points: Points) -> list[Finding]:
        sizes, lines = np.fmax(points.values, points.helds), points.limits * self._fraction
        if not self._firing and not np.count_nonzero(sizes >= lines):
            return []
        lines[lines <= 0] = np.nan
        findings = []
        for index, (size, line) in enumerate(zip(sizes.tolist(), lines.tolist(), strict=True)):
            self._calm = self._calm + 1 if size < line * _CALM_SHARE else 0
            if self._firing and self._calm >= self._patience:
                self._firing, self._patience = False, 2 * self._patience
            elif not self._firing and size >= line:
                self._firing = True
            else:
                continue
            limit, step = line / self._fraction, as_step(points.steps[index])
            summary = (
                f"{self._key.allocator} memory reached {format_bytes(size)}, "
                f"{size / limit:.0%} of its limit of {format_bytes(limit)}."
            )
            at, figures = points.seconds[index], {"onset_step": step}
            state: State = "firing" if self._firing else "quiet"
            findings.append(Finding(self._key, state, at, step, summary, figures))
        return findings

    def measure_slack(self) -> Slack:
        # Just under the line, as a share and a product round differently.
        return Slack(limit_share=-math.inf if self._firing else self._fraction * 0.999)


class RegressionWatch:
    """A run's peak cannot come down again, so this fires once and stays."""

    def __init__(self, key: Key, rule: MemoryRegression, earlier: tuple[int, str]) -> None:
        self._key = key
        self._earlier_bytes, self._earlier_run = earlier
        self._line = max(earlier[0] * rule.ratio, earlier[0] + _LEAST_REGRESSION_BYTES)

    def prime(self, points: Points) -> None:
        self.feed(points)

    def feed(self, points: Points) -> list[Finding]:
        above = np.flatnonzero(points.values > self._line)
        if not len(above):
            return []
        self._line = np.inf
        size, step = points.values[above[0]], as_step(points.steps[above[0]])
        summary = (
            f"{self._key.allocator} memory peaked at {format_bytes(size)}. The highest in this "
            f"job's earlier runs was {format_bytes(self._earlier_bytes)}, in {self._earlier_run}."
        )
        at = points.seconds[above[0]]
        return [Finding(self._key, "firing", at, step, summary, {"onset_step": step})]

    def measure_slack(self) -> Slack:
        return Slack(size_bytes=self._line)
