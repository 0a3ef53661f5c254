"""Users' own rules: a query, each of whose rows is an alert for as long as it is returned."""

import re
from collections.abc import Iterator
from datetime import datetime

from stepwatch.alert_settings import SqlRule
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.findings import Finding, Key, State
from stepwatch.errors import BadInputError
from stepwatch.store.database import Store
from stepwatch.store.guard import Limits, run_query

_LIMITS = Limits(seconds=10, rows=10_000)


def run_sql_rule(
    store: Store, rule: SqlRule, episodes: Episodes, now: datetime, rewind: bool = False
) -> Iterator[Finding]:
    """Raises `BadInputError` before any finding, so a failure resolves nothing."""
    params = {"now": now} if re.search(r"\$now\b", rule.sql) else {}
    result = run_query(store, rule.sql, params, _LIMITS, as_of=now if rewind else None)
    if "job" not in result.table.column_names:
        raise BadInputError("its query must return a column named job")
    if result.truncated:
        raise BadInputError(f"its query returned over {_LIMITS.rows:,} rows")
    rows = {}
    for row in result.table.to_pylist():
        job, run, *rest = (None if row.get(n) is None else str(row[n]) for n in Key._fields[:-1])
        rows[Key(job or "", run or "", rest[0], rest[1], rest[2], rule.name)] = row
    for key in [key for key in episodes.open if key.rule == rule.name and key not in rows]:
        yield Finding(key, "quiet", now.timestamp())
    for key, row in rows.items():
        since = episodes.open[key].pending_at if key in episodes.open else now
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
