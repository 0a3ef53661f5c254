"""`stalled`: a training worker that has stopped taking steps. A server may rightly be idle."""

from collections.abc import Iterator

from stepwatch.alerts.contract import Context, Finding, Key, Rule
from stepwatch.alerts.points import tabulate
from stepwatch.units import format_seconds

_ALLOWED_STEPS = 5

# A server goes by its own clock, only up to the time that ingest has reached, and only for as long
# as it has been listening. A command has only the worker's clock, and goes by its last heartbeat.
_WORKERS = """
    SELECT job, run, worker, last_step, coalesce(last_step_ms, 0),
           epoch(if(heard_at IS NULL, greatest(last_step_at, process_started_at, started_at),
                    coalesce(stepped_at, started_at))) AS stepped,
           if(heard_at IS NULL, stepped, greatest(stepped, epoch(listening_since))) AS since,
           epoch(if(heard_at IS NULL, heartbeat_at, caught_up_at)) AS until
    FROM internal.workers, internal.progress
    WHERE trains AND status = 'running' AND heartbeat_at IS NOT NULL
      AND (until - since > $least
           OR (job, run, worker) IN (SELECT (job, run, worker) FROM alerted))"""
_JOBS = "SELECT DISTINCT job FROM internal.workers WHERE trains AND status IS NOT NULL"

# The time between a process's end and its restart is no stall.
_GAPS = """
    SELECT job, run, worker, step, ms, ended, resumed, next_step FROM (
        SELECT job, run, worker, step, coalesce(duration_ms, 0) AS ms,
               epoch(started_at) + ms / 1000 AS ended,
               lead(epoch(started_at)) OVER later AS resumed, lead(step) OVER later AS next_step,
               bool_or(phase = 'train') OVER later AS has_trained
        FROM steps WHERE job = $job
        WINDOW later AS (PARTITION BY run, worker ORDER BY started_at)
    ) JOIN internal.workers USING (job, run, worker)
    WHERE has_trained AND status IS NOT NULL AND resumed - ended > $least
      AND resumed <= epoch(last_seen_at)
      AND NOT coalesce(epoch(process_started_at) BETWEEN ended AND resumed, false)
    ORDER BY ended"""


class Stalled(Rule):
    name = "stalled"
    severity = "critical"

    def check(self, context: Context) -> Iterator[Finding]:
        jobs = [job for (job,) in context.db.execute(_JOBS).fetchall()]
        seconds = {job: context.settings_for(job).stalled.seconds for job in jobs}
        for job in jobs if context.replay else ():
            if context.replay and context.replay.job in (None, job):
                yield from self._replay(context, job, seconds[job])
        context.db.register("alerted", tabulate(list(context.alerts), "job", "run", "worker"))
        rows = context.db.execute(_WORKERS, {"least": min(seconds.values(), default=0)}).fetchall()
        for job, run, worker, step, ms, stepped, since, until in rows:
            key, allowed = Key(job, run, worker, None, None, self.name), _allow(seconds[job], ms)
            if (alert := context.alerts.get(key)) is None:
                if until - since > allowed:
                    yield _stall(key, since, step, allowed)
            elif stepped > alert.pending_at.timestamp() - allowed + 1e-3:
                yield Finding(key, "quiet", stepped, step)

    def _replay(self, context: Context, job: str, seconds: float) -> Iterator[Finding]:
        """The stalls that a later step ended."""
        gaps = context.db.execute(_GAPS, {"job": job, "least": seconds}).fetchall()
        for _, run, worker, step, ms, ended, resumed, next_step in gaps:
            key, allowed = Key(job, run, worker, None, None, self.name), _allow(seconds, ms)
            if resumed - ended > allowed:
                yield _stall(key, ended, step, allowed)
                yield Finding(key, "quiet", resumed, next_step)


def _allow(seconds: float, step_ms: float) -> float:
    return max(seconds, _ALLOWED_STEPS * step_ms / 1000)


def _stall(key: Key, since: float, step: int | None, allowed: float) -> Finding:
    summary = f"No step has ended for over {format_seconds(allowed)}"
    summary += ", not even the first." if step is None else f", since step {step}."
    return Finding(key, "firing", since + allowed, step, summary, {"onset_step": step})
