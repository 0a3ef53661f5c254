"""What grew, as far as a worker's traces and operations show it."""

from datetime import datetime
from typing import Any

from stepwatch.alerts.contract import Key, as_time
from stepwatch.alerts.database import Database
from stepwatch.alerts.growth.detector import Growth
from stepwatch.units import format_bytes

# A suspect is named only if it accounts for this much of the growth.
_LEAST_SHARE = 0.3

_TRACES = """
    SELECT arg_min(trace_id, started_at), arg_max(trace_id, started_at),
           min(started_at), max(started_at), max(step) - min(step)
    FROM internal.all_traces
    WHERE job = $job AND run = $run AND worker = $worker AND phase = $phase
      AND started_at BETWEEN $onset AND $now
    HAVING max(step) > min(step)"""

_GROWN_NODE = """
    WITH sizes AS (
        SELECT node, any_value(op_type) AS op_type,
               coalesce(sum(allocated_bytes) FILTER (trace_id = $last), 0)
                   - coalesce(sum(allocated_bytes) FILTER (trace_id = $first), 0) AS grown
        FROM ops WHERE trace_id IN ($first, $last) AND started_at BETWEEN $since AND $until
        GROUP BY node
    )
    SELECT node, op_type, grown, file || ':' || line || coalesce(': ' || code, '')
    FROM (FROM sizes ORDER BY grown DESC, node LIMIT 1)
    LEFT JOIN (FROM op_sources WHERE job = $job AND run = $run) USING (node)"""

# What each operation keeps per step, less what those inside it keep. A producer that sends 0 for
# memory_before has no usable delta. One call can be a cache filling, so the largest is left out.
_KEEPING_OPERATIONS = """
    WITH calls AS (
        SELECT *, {delta} AS delta FROM operations
        WHERE job = $job AND run = $run AND worker = $worker AND memory_before > 0
          AND started_at BETWEEN greatest($onset, $now - INTERVAL 1 HOUR) AND $now
    ),
    kept AS (
        SELECT operation, parent, any_value(source) AS source,
               (sum(delta) - max(delta)) / nullif(count(delta) - 1, 0) * count(*) AS bytes
        FROM calls GROUP BY operation, parent
    ),
    inside AS (SELECT parent AS operation, sum(bytes) AS inner_bytes FROM kept GROUP BY 1),
    steps AS (
        SELECT coalesce(max(step) - min(step) + 1, count_if(parent IS NULL)) AS n,
               epoch(max(ended_at)) - epoch(min(started_at)) AS seconds
        FROM calls
    )
    SELECT operation, any_value(source),
           (sum(bytes) - coalesce(any_value(inner_bytes), 0)) / nullif(any_value(n), 0) AS rate,
           any_value(seconds / n)
    FROM kept LEFT JOIN inside USING (operation), steps
    GROUP BY operation HAVING rate > 0"""
# Resident memory rises in whichever operation first touches a page, which may not be the one that
# keeps it. So the heap's count is asked first.
_DELTAS = {
    "heap_delta": "The operation {name} keeps {size} a step",
    "memory_delta": "Resident memory rises by {size} a step during the operation {name}",
}

_HAS_EVIDENCE = """
    SELECT EXISTS (FROM internal.all_traces WHERE job = $job AND run = $run)
        OR EXISTS (FROM internal.workers WHERE job = $job AND run = $run AND has_operations)"""

NO_EVIDENCE = "Nothing that it has sent shows what grew."
NO_SUSPECT = "Its traces and operations do not show what grew."


def has_evidence(db: Database, job: str, run: str) -> bool:
    return bool(db.execute(_HAS_EVIDENCE, {"job": job, "run": run}).fetchall()[0][0])


def find_cause(db: Database, key: Key, growth: Growth, now: datetime) -> str:
    params = {"job": key.job, "run": key.run, "worker": key.worker, "now": now}
    params["onset"] = as_time(growth.onset_seconds)
    per_step, on_host = growth.bytes_per_step, key.allocator in ("host", "heap")
    return (
        (per_step and _from_traces(db, key, params, _LEAST_SHARE * per_step))
        or (on_host and _from_operations(db, params, growth))
        or NO_SUSPECT
    )


def _from_traces(db: Database, key: Key, params: dict[str, Any], enough: float) -> str:
    for first, last, since, until, steps in db.execute(
        _TRACES, {**params, "phase": key.phase}
    ).fetchall():
        ends = {"first": first, "last": last, "since": since, "until": until}
        rows = db.execute(_GROWN_NODE, {**ends, "job": key.job, "run": key.run}).fetchall()
        for node, op_type, grown, source in rows:
            if grown / steps >= enough:
                return (
                    f"The op {node} ({op_type}) allocates {format_bytes(grown)} more than it did "
                    f"{steps:,} steps before" + (f", at {source}" if source else ".")
                )
    return ""


def _from_operations(db: Database, params: dict[str, Any], growth: Growth) -> str:
    """One that keeps far more than the growth is only holding it for a later one to free."""
    for delta, words in _DELTAS.items():
        rows = db.execute(_KEEPING_OPERATIONS.format(delta=delta), params).fetchall()
        # A service's steps are its requests.
        per_step = rows and (growth.bytes_per_step or (growth.bytes_per_second or 0) * rows[0][3])
        fitting = [row for row in rows if per_step and _LEAST_SHARE <= row[2] / per_step <= 2]
        if fitting:
            name, source, rate, _ = min(fitting, key=lambda row: abs(row[2] - per_step))
            where = f", at {source}." if source else "."
            return words.format(name=name, size=format_bytes(rate)) + where
    return ""
