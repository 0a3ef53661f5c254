"""Users' own rules: a query, each of whose rows is an alert for as long as it is returned."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from stepwatch.alert_settings import Rules, SqlRule
from stepwatch.alerts.contract import Context, Finding, Key, Rule, State
from stepwatch.errors import BadInputError
from stepwatch.queries.guard import Limits, run_query
from stepwatch.store.database import Store

_LIMITS = Limits(seconds=10, rows=10_000)
# A backtest runs the query at twenty moments of each run.
_MOMENTS = """
    SELECT DISTINCT max(started_at) FROM (
        SELECT job, run, started_at,
               ntile(20) OVER (PARTITION BY job, run ORDER BY started_at) AS part
        FROM (FROM steps UNION ALL BY NAME FROM operations WHERE step IS NULL)
        WHERE $job::VARCHAR IS NULL OR job = $job
    ) GROUP BY job, run, part ORDER BY 1"""


class UsersRule(Rule):
    after_worker_ends = "keep"

    def __init__(self, settings: SqlRule, store: Store) -> None:
        self.name, self.severity = settings.name, settings.severity
        self._settings, self._store = settings, store

    def is_on(self, settings: Rules) -> bool:
        return True

    def check(self, context: Context) -> Iterator[Finding]:
        moments = [(context.now,)]
        if context.replay:
            moments = context.db.execute(_MOMENTS, {"job": context.replay.job}).fetchall()
        for (now,) in moments:
            yield from _run(self._store, self._settings, context, now)


def _run(store: Store, rule: SqlRule, context: Context, now: datetime) -> Iterator[Finding]:
    """Raises `BadInputError` before any finding, so a failure resolves nothing."""
    limits = replace(_LIMITS, is_live_rule=context.replay is None)
    as_of = now if context.replay else None
    result = run_query(store, rule.sql, {}, limits, as_of, optional_params={"now": now})
    if "job" not in result.table.column_names:
        raise BadInputError("its query must return a column named job")
    if result.truncated:
        raise BadInputError(f"its query returned over {_LIMITS.rows:,} rows")
    rows = {}
    for row in result.table.to_pylist():
        job, run, *rest = (None if row.get(n) is None else str(row[n]) for n in Key._fields[:-1])
        rows[Key(job or "", run or "", rest[0], rest[1], rest[2], rule.name)] = row
    for key in context.alerts.keys() - rows.keys():
        yield Finding(key, "quiet", now.timestamp())
    for key, row in rows.items():
        since = context.alerts[key].pending_at if key in context.alerts else now
        state: State = "firing" if (now - since).total_seconds() >= rule.for_seconds else "pending"
        rest_in_words = ", ".join(f"{n} = {v}" for n, v in row.items() if n not in Key._fields)
        step = row.get("step")
        yield Finding(
            key,
            state,
            now.timestamp(),
            step if type(step) is int and abs(step) < 1 << 63 else None,
            str(row.get("summary") or rest_in_words or rule.name)[:2000],
        )
