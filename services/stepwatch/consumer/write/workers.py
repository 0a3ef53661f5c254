"""Each worker's state, from what it sends and from its silence, inside the caller's transaction."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

_SKEW = timedelta(minutes=1)

_TAKE_OUT = """
    DELETE FROM internal.workers AS stored USING activity AS new
    WHERE stored.job = new.job AND stored.run = new.run AND stored.worker = new.worker
    RETURNING *"""

_CONTEXT = ("host", "pid", "command", "git_commit", "gpu_model")
_ENDING = ("status", "error", "traceback", "exit_code", "signal")
_OF_HEARTBEAT = f"""arg_max_null(
    COLUMNS('^({"|".join((*_CONTEXT, *_ENDING))}|tags|process_started_at)$'), heartbeat_at)"""

# A process's end can be reported twice: by itself, and then by its parent, which knows the exit
# code and little else. So the heartbeats of a process that has ended share what any of them knows.
# Its own error, which is the earlier, says more than its parent's.
_ENDED = ("finished", "failed", "stopped")
_SHARED = ", ".join(
    f"coalesce(known.{name}, own.{name}) AS {name}"
    for name in (*_CONTEXT, "signal", "tags", "error", "traceback")
)
_COMPLETE = f"""
    SELECT own.* REPLACE ({_SHARED}) FROM {{}} AS own LEFT JOIN (
        SELECT job, run, worker, process_started_at,
               arg_max(COLUMNS('^({"|".join(_CONTEXT)}|signal)$'), heartbeat_at),
               arg_max(tags, heartbeat_at) FILTER (cardinality(tags) > 0) AS tags,
               arg_min(COLUMNS('^(error|traceback)$'), heartbeat_at)
        FROM (FROM activity UNION ALL BY NAME FROM taken)
        GROUP BY ALL HAVING arg_max(status, heartbeat_at) IN {_ENDED}
    ) AS known USING (job, run, worker, process_started_at)"""

# A stored time that is ahead of our clock gives way to a new one that is not. Otherwise one wrong
# timestamp would stay the latest for ever.
_CORRECTED = ", ".join(
    f"if(old.{name} > $ahead AND new.{name} <= $ahead{only}, NULL, old.{name}) AS {name}"
    for name, only in (
        ("last_seen_at", ""),
        ("last_step_at", ""),
        ("heartbeat_at", " AND old.status IN ('running', 'lost')"),
    )
)
_MERGE = f"""
    INSERT INTO internal.workers BY NAME
    SELECT * EXCLUDE (is_debugged) REPLACE (
        coalesce(status, if(is_debugged AND heard_at IS NOT NULL, 'running', NULL)) AS status
    ) FROM (
        SELECT job, run, worker, min(started_at) AS started_at, max(last_seen_at) AS last_seen_at,
               max(heartbeat_at) AS heartbeat_at, {_OF_HEARTBEAT},
               max(last_step_at) AS last_step_at, arg_max(last_step, last_step_at) AS last_step,
               arg_max(last_step_ms, last_step_at) AS last_step_ms, bool_or(trains) AS trains,
               bool_or(has_operations) AS has_operations,
               bool_or(is_debugged OR rows.status = 'running') AS is_debugged,
               $batch AS batch, $now::TIMESTAMPTZ AS stored_at,
               coalesce($heard_at::TIMESTAMPTZ, max(heard_at)) AS heard_at,
               CASE WHEN bool_or(is_new AND last_step_at IS NOT NULL)
                        OR min(rows.process_started_at) < max(rows.process_started_at)
                        OR NOT bool_or(NOT is_new AND rows.status IS NOT DISTINCT FROM 'running')
                    THEN coalesce($heard_at, max(stepped_at)) ELSE max(stepped_at) END AS stepped_at
        FROM (
            SELECT *, true AS is_new FROM activity
            UNION ALL BY NAME
            SELECT old.* REPLACE ({_CORRECTED}), false AS is_new
            FROM taken AS old JOIN (
                SELECT job, run, worker, max(COLUMNS('^(last_seen_at|last_step_at|heartbeat_at)$'))
                FROM activity GROUP BY job, run, worker
            ) AS new USING (job, run, worker)
        ) AS rows
        GROUP BY job, run, worker
    )"""

_ADD_DEATHS = """
    INSERT INTO internal.deaths BY NAME
    SELECT job, run, worker, heartbeat_at, last_seen_at, host, pid, tags, signal, error,
           process_started_at, if(status = 'failed', status, 'lost') AS status
    FROM ({dead}) ANTI JOIN internal.deaths USING (job, run, worker, heartbeat_at)
    ANTI JOIN (FROM internal.deaths WHERE status = 'failed')
        USING (job, run, worker, process_started_at, status)
    WHERE heartbeat_at IS NOT NULL"""
# A process that another has replaced, without saying that it ended, need not wait to be lost.
_ADD_REPORTED_DEATHS = _ADD_DEATHS.format(
    dead="""
    FROM (FROM activity UNION ALL BY NAME FROM taken) WHERE heartbeat_at IS NOT NULL
    QUALIFY heartbeat_at
                = max(heartbeat_at) OVER (PARTITION BY job, run, worker, process_started_at)
        AND (status = 'failed' OR status = 'running'
             AND heartbeat_at < max(process_started_at) OVER (PARTITION BY job, run, worker))"""
)
_ADD_FAILURES = """
    INSERT INTO internal.failures BY NAME
    SELECT job, run, worker, process_started_at, heartbeat_at, exit_code, traceback
    FROM activity WHERE status = 'failed'"""
# Only for news that changes a post-mortem, since the rules may be rewriting the same row.
_CORRECT_DEATHS = """
    UPDATE internal.deaths AS old
    SET signal = new.signal, error = new.error, host = new.host, pid = new.pid, tags = new.tags
    FROM activity AS new
    WHERE old.job = new.job AND old.run = new.run AND old.worker = new.worker
      AND old.process_started_at = new.process_started_at
      AND old.status = 'failed' AND new.status = 'failed'
      AND (old.signal IS DISTINCT FROM new.signal OR old.error IS DISTINCT FROM new.error)"""

# A server goes by its own clock, and counts only the time for which it was listening.
_SILENT_TO_SERVER = "greatest(heard_at, $listening_since) < $before"
_ADD_SERVERS_LOSSES = _ADD_DEATHS.format(
    dead=f"""
    FROM internal.workers WHERE status IN ('running', 'lost') AND {_SILENT_TO_SERVER}
        AND (status = 'running' OR heard_at > $before - INTERVAL 1 DAY)"""
)
# A command has only the worker's clock. One that reports to a server may be waiting for its return.
_SILENT_TO_COMMAND = "last_seen_at < $before"
_ADD_COMMANDS_LOSSES = _ADD_DEATHS.format(
    dead=f"""
    FROM internal.workers WHERE status = 'running' AND {_SILENT_TO_COMMAND} AND heard_at IS NULL"""
)
_TAKE_OUT_SILENT = "DELETE FROM internal.workers WHERE status = 'running' AND {} RETURNING *"
# A worker that only the debugger knows of has no way to say that it has finished.
_PUT_BACK_SILENT = """
    INSERT INTO internal.workers
    SELECT * REPLACE (CASE WHEN heartbeat_at IS NOT NULL THEN 'lost' END AS status) FROM taken"""


def write_workers(
    db: DuckDBPyConnection, activity: pa.Table, batch: int, heard_at: datetime | None
) -> None:
    """`heard_at` is the time by a server's clock, and None in a command."""
    db.register("activity", activity)
    db.register("taken", taken := db.sql(_TAKE_OUT).to_arrow_table())
    if activity["status"].null_count < len(activity):
        if _has_ending(activity) or _has_ending(taken):
            db.execute(_ADD_FAILURES)
            for name in ("activity", "taken"):
                db.register(name, db.sql(_COMPLETE.format(name)).to_arrow_table())
            db.execute(_CORRECT_DEATHS)
        db.execute(_ADD_REPORTED_DEATHS)
    now = heard_at or datetime.now(UTC)
    db.execute(_MERGE, {"batch": batch, "now": now, "ahead": now + _SKEW, "heard_at": heard_at})


def _has_ending(workers: pa.Table) -> bool:
    return bool(pc.any(pc.is_in(workers["status"], pa.array(_ENDED))).as_py())


def note_progress(db: DuckDBPyConnection, caught_up_at: datetime, since: datetime) -> None:
    db.execute("DELETE FROM internal.progress")
    db.execute("INSERT INTO internal.progress VALUES (?, ?)", [caught_up_at, since])


def mark_lost(db: DuckDBPyConnection, before: datetime, listening_since: datetime | None) -> None:
    """All that was published up to now must be stored, or a backlog would look like silence."""
    params, silent, add_losses = {"before": before}, _SILENT_TO_COMMAND, _ADD_COMMANDS_LOSSES
    if listening_since is not None:
        params["listening_since"] = listening_since
        silent, add_losses = _SILENT_TO_SERVER, _ADD_SERVERS_LOSSES
    db.execute(add_losses, params)
    db.register("taken", db.sql(_TAKE_OUT_SILENT.format(silent), params=params).to_arrow_table())
    db.execute(_PUT_BACK_SILENT)
