"""`worker_died`: a worker failed, or was lost. Its text is a post-mortem."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import pyarrow as pa

from stepwatch.alerts.contract import Context, Finding, Key, Rule
from stepwatch.alerts.database import Database, Write
from stepwatch.alerts.explain.post_mortem import (
    Death,
    Memory,
    Reading,
    classify_death,
    describe_death,
    summarize_memory,
)
from stepwatch.alerts.explain.sites import (
    Cause,
    Growing,
    Site,
    describe_largest,
    find_cause,
    read_sites,
)
from stepwatch.alerts.points import tabulate

# When a whole fleet dies, the rest get their post-mortems in later passes.
_NEW = "FROM internal.deaths WHERE out_of_memory IS NULL ORDER BY last_seen_at LIMIT 1000"
_SAVE_VERDICTS = """
    DELETE FROM internal.deaths WHERE out_of_memory IS NULL AND (job, run, worker, heartbeat_at)
        IN (SELECT (job, run, worker, heartbeat_at) FROM explained);
    INSERT INTO internal.deaths BY NAME FROM explained"""
_ALL = """FROM internal.deaths WHERE $job::VARCHAR IS NULL OR job = $job ORDER BY last_seen_at"""
# This pass's verdicts are not stored yet.
_ALERTED = """
    FROM (
        FROM internal.deaths ANTI JOIN explained USING (job, run, worker, heartbeat_at)
        UNION ALL BY NAME FROM explained
    ) SEMI JOIN alerted USING (job, run, worker)"""

# An hour holds the last step of all but the slowest jobs. The constants keep history out of a scan.
_NEAR_THE_END = """
    JOIN dead USING (job, run, worker)
    WHERE started_at BETWEEN $first - INTERVAL 1 HOUR AND $last
      AND started_at BETWEEN last_seen_at - INTERVAL 1 HOUR AND last_seen_at"""
_LAST_STEPS = f"SELECT number, arg_max(step, started_at) FROM steps {_NEAR_THE_END} GROUP BY ALL"
_LAST_READINGS = f"""
    SELECT number, allocator,
           max_by((epoch(started_at), step, greatest(peak_bytes, held_bytes),
                   coalesce(held_bytes, peak_bytes), limit_bytes), started_at, 150)
    FROM step_memory {_NEAR_THE_END}
      AND allocator <> 'heap' AND coalesce(peak_bytes, held_bytes) IS NOT NULL
    GROUP BY ALL"""
_KNOWN_LAST_STEPS = """
    SELECT number, last_step FROM dead JOIN internal.workers USING (job, run, worker)
    WHERE last_step_at <= dead.last_seen_at"""

# A successor is the same worker heard from again, or one of the same name and tags in a later run
# of the job. It ends the alert at once if the death looks like a preemption: the worker vanished,
# or failed just after another was taken away. After any other death it must first last ten minutes.
_SUCCEEDED = """
    WITH latest AS (
        FROM dead
        QUALIFY row_number() OVER (PARTITION BY job, run, worker ORDER BY heartbeat_at DESC) = 1
    ), classified AS (
        SELECT *, out_of_memory = 'unlikely' AND (status = 'lost' OR EXISTS (
                   FROM (FROM internal.workers UNION ALL BY NAME FROM internal.deaths) AS peer
                   WHERE (peer.job, peer.run) = (latest.job, latest.run)
                     AND peer.status IN ('lost', 'stopped') AND peer.last_seen_at
                         BETWEEN latest.last_seen_at - INTERVAL 30 MINUTE AND latest.last_seen_at
               )) AS is_preempted
        FROM latest
    )
    SELECT dead.job, dead.run, dead.worker, epoch(min(next.heartbeat_at))
    FROM classified AS dead JOIN internal.workers AS next USING (job, worker),
         LATERAL (SELECT coalesce(next.process_started_at, next.started_at) AS began_at)
    WHERE next.heartbeat_at > dead.heartbeat_at AND next.status NOT IN ('failed', 'lost')
      AND CASE
          WHEN began_at <= dead.heartbeat_at THEN next.run = dead.run
          ELSE (next.run = dead.run OR next.tags = dead.tags)
               AND (is_preempted OR next.heartbeat_at > began_at + INTERVAL 10 MINUTE)
      END
    GROUP BY ALL"""


class WorkerDied(Rule):
    name = "worker_died"
    severity = "critical"
    after_worker_ends = "keep a day"

    def check(self, context: Context) -> Iterator[Finding]:
        db, replay = context.db, context.replay
        found = db.sql(_ALL, params={"job": replay.job}) if replay else db.sql(_NEW)
        deaths = found.to_arrow_table().sort_by("last_seen_at")
        explained = list(_explain_deaths(db, deaths))
        for _, finding in explained:
            # Each death is an alert of its own.
            yield Finding(finding.key, "quiet", finding.seconds, summary="It has since died again.")
            yield finding
        deaths = pa.Table.from_pylist([row for row, _ in explained], deaths.schema)
        if explained:
            context.writes.append(Write(_SAVE_VERDICTS, {"explained": deaths}))
        if not context.alerts:
            return
        if not replay:
            db.register("explained", deaths)
            db.register("alerted", tabulate(list(context.alerts), "job", "run", "worker"))
            deaths = db.sql(_ALERTED).to_arrow_table()
        db.register("dead", deaths)
        for job, run, worker, seconds in db.execute(_SUCCEEDED).fetchall():
            key = Key(job, run, worker, None, None, self.name)
            yield Finding(key, "quiet", seconds, summary="Its work has gone on since.")


def _explain_deaths(db: Database, deaths: pa.Table) -> Iterator[tuple[dict[str, Any], Finding]]:
    """Takes rows of `internal.deaths`, and gives each with its verdict, and its alert."""
    if not len(deaths):
        return
    db.register("dead", deaths.append_column("number", pa.array(range(len(deaths)))))
    times = deaths["last_seen_at"].to_pylist()
    bounds = {"first": min(times), "last": max(times)}
    last_steps = dict(db.execute(_KNOWN_LAST_STEPS).fetchall())
    if len(last_steps) < len(deaths):
        last_steps = dict(db.execute(_LAST_STEPS, bounds).fetchall()) | last_steps
    memories: dict[int, list[Memory]] = defaultdict(list)
    for number, allocator, readings in db.execute(_LAST_READINGS, bounds).fetchall():
        memories[number].append(summarize_memory(allocator, [Reading(*r) for r in readings[::-1]]))
    rows = deaths.to_pylist()
    diagnosed = read_sites(db, [(row["job"], row["run"], row["worker"]) for row in rows])
    for number, row in enumerate(rows):
        step = last_steps.get(number)
        death = Death(*((row | {"last_step": step})[field.name] for field in fields(Death)))
        verdict = classify_death(death, memories[number])
        key = Key(row["job"], row["run"], row["worker"], None, None, WorkerDied.name)
        summary = describe_death(death, memories[number], verdict)
        figures = {}
        if verdict != "unlikely" and (cause := _find_cause(diagnosed[key[:3]], memories[number])):
            summary += f" {cause.words}"
            figures = cause.as_columns()
        finding = Finding(key, "firing", row["last_seen_at"].timestamp(), step, summary, figures)
        yield row | {"out_of_memory": verdict}, finding


def _find_cause(sites: list[Site], memories: list[Memory]) -> Cause | None:
    """Of the fullest allocator that has one: what made it grow, or else what filled it."""
    for memory in sorted(memories, key=lambda memory: -memory.expected_share):
        growing = Growing(
            memory.allocator, memory.bytes_per_second or 0, None, memory.bytes_per_step
        )
        cause = find_cause(sites, growing) if memory.bytes_per_second else None
        if cause and (cause.line or cause.holder):
            return cause
        if cause := describe_largest(sites, memory.allocator):
            return cause
    return None
