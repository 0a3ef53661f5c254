"""How a run's workers died. It outlasts their alerts, and a restart under the same name."""

import signal
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from stepwatch.reports.runs import Run
from stepwatch.web.dashboard.pages import Pages

# One death brings down the other ranks, so of the latest deaths the cause is the one that ran out
# of memory, or else the first. A lost worker that was heard from again did not die.
# A process reports its traceback, and then its parent may report the true exit code.
_DEATH = """
    WITH reported AS (
        SELECT worker, coalesce(process_started_at, heartbeat_at) AS process,
               arg_max_null(exit_code, heartbeat_at) AS exit_code,
               arg_min(traceback, heartbeat_at) AS traceback
        FROM internal.failures WHERE job = $job AND run = $run GROUP BY ALL
    ), own AS (
        SELECT dead.*, dead.process_started_at IS NOT DISTINCT FROM now.process_started_at
                       AND now.status IN ('failed', 'lost') AS is_current,
               coalesce(dead.process_started_at, dead.heartbeat_at) AS process, now.last_step
        FROM internal.deaths AS dead JOIN internal.workers AS now USING (job, run, worker)
        WHERE job = $job AND run = $run
          AND NOT (dead.status = 'lost' AND now.heartbeat_at > dead.heartbeat_at
                   AND dead.process_started_at IS NOT DISTINCT FROM now.process_started_at)
    )
    SELECT own.worker, status, last_seen_at AS died_at, host, pid, signal, error, out_of_memory,
           exit_code, traceback, if(is_current, last_step, fired_step) AS last_step, summary,
           count(DISTINCT own.worker) OVER () AS workers, NOT is_current AS was_restarted
    FROM own LEFT JOIN reported USING (worker, process)
    LEFT JOIN (FROM alerts WHERE job = $job AND run = $run AND rule = 'worker_died') AS alert
        ON alert.worker = own.worker AND abs(epoch(fired_at) - epoch(last_seen_at)) < 0.001
    ORDER BY own.worker = $worker DESC, is_current DESC,
             if(is_current, NULL, last_seen_at < max(last_seen_at) OVER () - INTERVAL 1 MINUTE),
             coalesce(out_of_memory, 'unlikely'), last_seen_at, own.worker
    LIMIT 1"""
# The heap is only part of the host.
_LAST_MEMORY = """
    SELECT allocator, unnest(arg_max({'phase': phase, 'bytes': greatest(peak_bytes, held_bytes),
                                      'limit_bytes': limit_bytes}, started_at))
    FROM step_memory
    WHERE job = $job AND run = $run AND worker = $worker AND started_at BETWEEN $since AND $until
      AND allocator <> 'heap' AND coalesce(peak_bytes, held_bytes) IS NOT NULL
    GROUP BY allocator"""
# The short one is cheaper, and enough for most jobs.
_LOOKS_BACK = (timedelta(minutes=2), timedelta(hours=1))
_SIGNALS = {known.value: known.name for known in signal.Signals}


@dataclass(frozen=True)
class LastMemory:
    allocator: str
    phase: str | None
    bytes: int
    limit_bytes: int | None

    @property
    def share(self) -> float:
        return self.bytes / self.limit_bytes if self.limit_bytes else 0


@dataclass(frozen=True)
class PostMortem:
    worker: str
    status: str
    died_at: datetime
    host: str | None
    pid: int | None
    exit_code: int | None
    signal: int | None
    error: str | None
    traceback: str | None
    last_step: int | None
    # These two are None until `worker_died` has judged it.
    out_of_memory: str | None
    summary: str | None
    was_restarted: bool
    # How many of the run's workers have died, this one included.
    workers: int
    # The fullest first.
    memory: list[LastMemory]

    @property
    def signal_name(self) -> str | None:
        return _SIGNALS.get(self.signal or 0)


def read_post_mortem(pages: Pages, run: Run, worker: str) -> PostMortem | None:
    """That of `worker` if it died, or else of the death that explains the others."""
    deaths = pages.rows(_DEATH, **run.key, worker=worker)
    return PostMortem(**deaths[0], memory=_read_memory(pages, run, deaths[0])) if deaths else None


def _read_memory(pages: Pages, run: Run, death: dict[str, Any]) -> list[LastMemory]:
    for length in _LOOKS_BACK:
        span = {"since": death["died_at"] - length, "until": death["died_at"]}
        if rows := pages.rows(_LAST_MEMORY, **run.key, worker=death["worker"], **span):
            readings = (LastMemory(**row) for row in rows)
            return sorted(readings, key=lambda last: (-last.share, last.allocator))
    return []
