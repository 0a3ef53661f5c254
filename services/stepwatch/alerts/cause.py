"""What grew, as far as a worker's traces and operations show it."""

from datetime import datetime
from typing import Any

from duckdb import DuckDBPyConnection

from stepwatch.alerts.findings import Key
from stepwatch.units import format_bytes

# A suspect is named only if it accounts for this much of the growth.
_LEAST_SHARE = 0.3
_WORKER = "job = $job AND run = $run AND worker = $worker AND started_at <= $now AND step >= $onset"

_TRACES = f"""
    SELECT arg_min(trace_id, started_at), arg_max(trace_id, started_at),
           min(started_at), max(started_at), max(step) - min(step)
    FROM internal.traces WHERE {_WORKER} AND phase = $phase HAVING max(step) > min(step)"""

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

# What each operation keeps, less what the operations inside it keep. A producer that sends 0 for
# memory_before has no usable delta. One call can be a cache filling, so its largest is left out.
_KEEPING_OPERATION = f"""
    WITH calls AS (
        FROM operations
        WHERE {_WORKER.replace("step >= $onset", "(step >= $onset OR step IS NULL)")}
          AND started_at >= $now - INTERVAL 1 HOUR AND memory_before > 0
    ),
    kept AS (
        SELECT operation, any_value(source) AS source, count(*) AS calls,
               sum(memory_delta) - max(memory_delta) AS bytes
        FROM calls GROUP BY operation
    ),
    inner_kept AS (SELECT parent AS operation, sum(memory_delta) AS bytes FROM calls GROUP BY 1)
    SELECT operation, source, calls, kept.bytes - coalesce(inner_kept.bytes, 0) AS own,
           (SELECT coalesce(max(step) - min(step) + 1, count_if(parent IS NULL)) FROM calls)
    FROM kept LEFT JOIN inner_kept USING (operation) ORDER BY own DESC LIMIT 1"""

_HAS_EVIDENCE = """
    SELECT EXISTS (FROM internal.traces WHERE job = $job AND run = $run)
        OR EXISTS (FROM internal.workers WHERE job = $job AND run = $run AND has_operations)"""

NO_EVIDENCE = "No traces or operations were sent that could show what grew."
NO_SUSPECT = "Its traces and operations do not show what grew."


def has_evidence(db: DuckDBPyConnection, job: str, run: str) -> bool:
    return bool(db.execute(_HAS_EVIDENCE, {"job": job, "run": run}).fetchall()[0][0])


def find_cause(
    db: DuckDBPyConnection, key: Key, onset_step: int, bytes_per_step: float, now: datetime
) -> str:
    params = {"job": key.job, "run": key.run, "worker": key.worker, "now": now, "onset": onset_step}
    enough = _LEAST_SHARE * bytes_per_step
    return (
        _from_traces(db, key, params, enough)
        or (key.allocator in ("host", "heap") and _from_operations(db, params, enough))
        or NO_SUSPECT
    )


def _from_traces(db: DuckDBPyConnection, key: Key, params: dict[str, Any], enough: float) -> str:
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


def _from_operations(db: DuckDBPyConnection, params: dict[str, Any], enough: float) -> str:
    for name, source, calls, kept, steps in db.execute(_KEEPING_OPERATION, params).fetchall():
        if kept and steps and kept / steps >= enough:
            return f"The operation {name} has kept {format_bytes(kept)} over {calls:,} calls" + (
                f", at {source}." if source else "."
            )
    return ""
