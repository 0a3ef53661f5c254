"""What a silence covers: the names that were typed, checked against those in the store."""

import glob
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from stepwatch.alert_settings import OWN_JOB, OWN_RULES, AlertSettings, Rules, matches
from stepwatch.alerts.silences import Scope, Silence, exact_name, save_silence
from stepwatch.errors import BadInputError
from stepwatch.store.database import Store

Query = Callable[[str, Mapping[str, Any]], pa.Table]

# Some alerts name a job or run that has sent nothing. Lists are one row, which no limit cuts.
_SUBJECTS = """(
    SELECT job, run, worker FROM internal.workers UNION ALL SELECT job, run, worker FROM alerts)"""
_JOBS = f"SELECT list(DISTINCT job) FROM {_SUBJECTS}"
_RUNS = f"""
    SELECT list(DISTINCT run) FROM {_SUBJECTS} WHERE job IN (SELECT unnest($jobs::VARCHAR[]))"""
_WORKERS = f"""
    SELECT list(DISTINCT worker) FROM {_SUBJECTS}
    WHERE job IN (SELECT unnest($jobs::VARCHAR[])) AND run IN (SELECT unnest($runs::VARCHAR[]))"""
_RULES = "SELECT list(DISTINCT rule) FROM alerts"
_OPEN = """
    SELECT list({job: job, groups: groups}) FROM (
        SELECT job, list({run: run, rule: rule, workers: workers}) AS groups
        FROM (SELECT job, run, rule, list(coalesce(worker, '')) AS workers
              FROM alerts WHERE state <> 'resolved' GROUP BY ALL)
        GROUP BY job)"""
# All that `KnownNames` asks. Its query may answer with several rows, one for each shard.
NAME_LISTS = {"jobs": _JOBS, "runs": _RUNS, "workers": _WORKERS, "rules": _RULES, "open": _OPEN}

_SILENCES = """
    FROM silences WHERE if($id::VARCHAR IS NULL, ends_at > now(), id = $id) ORDER BY ends_at, id"""


@dataclass(frozen=True)
class Coverage:
    alerts: int
    runs: int

    def __str__(self) -> str:
        if not self.alerts:
            return "no open alert"
        alerts = f"{self.alerts:,} open alert{'s' * (self.alerts > 1)}"
        return f"{alerts} in {self.runs:,} run{'s' * (self.runs > 1)}"


class KnownNames:
    """The store's jobs, rules and open alerts, each read when first needed. For one request."""

    def __init__(self, query: Query, settings: AlertSettings | None = None) -> None:
        """Without settings, a SQL rule is known only once it has had an alert."""
        self._query = query
        self._sql_rules = [rule.name for rule in settings.sql] if settings else []

    @cached_property
    def rules(self) -> list[str]:
        return sorted({*Rules.model_fields, *OWN_RULES, *self._sql_rules, *self._list(_RULES)})

    @cached_property
    def _jobs(self) -> list[str]:
        return [OWN_JOB, *self._list(_JOBS)]

    @cached_property
    def _open_groups(self) -> dict[str, list[dict[str, Any]]]:
        groups: dict[str, list[dict[str, Any]]] = {}
        for row in self._list(_OPEN):
            groups.setdefault(row["job"], []).extend(row["groups"])
        return groups

    def _list(self, sql: str, **params: list[str]) -> list[Any]:
        lists = self._query(sql, params)[0].to_pylist()
        return [item for items in lists for item in items or [] if item is not None]

    def tidy(self, typed: Scope, *, prefer_names: bool = False) -> Scope:
        """Trim what is not a known name as it stands, and spell a rule as the rule does.

        With `prefer_names`, a known name such as `sweep[3]` is escaped, and so means only itself.
        """

        def read(text: str, list_names: Callable[[], list[str]]) -> str:
            trimmed = text.strip()
            if text == trimmed and not (prefer_names and glob.escape(text) != text):
                return text
            names = list_names()
            name = text if text in names else trimmed
            return glob.escape(name) if prefer_names and name in names else name

        def list_runs() -> list[str]:
            return self._list(_RUNS, jobs=_select(self._jobs, job))

        def list_workers() -> list[str]:
            jobs, runs = _select(self._jobs, job), _select(list_runs(), run)
            return self._list(_WORKERS, jobs=jobs, runs=runs)

        job = read(typed.job, lambda: self._jobs)
        run = read(typed.run, list_runs)
        return Scope(job, run, self._spell_rule(typed.rule), read(typed.worker, list_workers))

    def _spell_rule(self, typed: str) -> str:
        def fold(name: str) -> str:
            return re.sub(r"[-\s]+", "_", name.lower())

        pattern = typed.strip()
        if _select(self.rules, pattern):
            return pattern
        if _select(self.rules, fold(pattern)):
            return fold(pattern)
        return next((rule for rule in self.rules if fold(rule) == fold(pattern)), pattern)

    def count_covered(self, scope: Scope) -> Coverage:
        alerts, runs = 0, set()
        for job in _select(list(self._open_groups), scope.job):
            for group in self._open_groups[job]:
                if matches(group["run"], scope.run) and matches(group["rule"], scope.rule):
                    workers = _select(group["workers"], scope.worker)
                    alerts += len(workers)
                    if workers:
                        runs.add((job, group["run"]))
        return Coverage(alerts, len(runs))

    def explain_unmatched(self, scope: Scope) -> str | None:
        """A sentence on the first of its job, run and worker that fits nothing so far."""
        jobs = _select(self._jobs, scope.job)
        if not jobs or (scope.run, scope.worker) == ("*", "*"):
            return self.explain_unknown_job(scope)
        if not (runs := _select(self._list(_RUNS, jobs=jobs), scope.run)):
            return f"No run of that job so far {_describe(scope.run)}."
        if not _select(["", *self._list(_WORKERS, jobs=jobs, runs=runs)], scope.worker):
            return f"No worker of that run so far {_describe(scope.worker)}."
        return None

    def explain_unknown_job(self, scope: Scope) -> str | None:
        return None if _select(self._jobs, scope.job) else f"No job so far {_describe(scope.job)}."

    def explain_unknown_rule(self, scope: Scope) -> str | None:
        if _select(self.rules, scope.rule):
            return None
        return f"No known rule {_describe(scope.rule)}. The rules are {', '.join(self.rules)}."


def list_silences(
    query: Query, known: KnownNames | None, wanted: str | None = None
) -> list[dict[str, Any]]:
    """Those in force, or the one with the `wanted` id. With `known`, each has what it covers."""
    rows: list[dict[str, Any]] = query(_SILENCES, {"id": wanted}).to_pylist()
    if known is None:
        return rows
    for row in rows:
        scope = Scope(*(row[name] for name in Scope._fields))
        coverage = known.count_covered(scope)
        row |= {"open_alerts": coverage.alerts, "open_runs": coverage.runs}
        if wanted is not None:
            row["unmatched"] = known.explain_unmatched(scope)
    return rows


def accept_silence(store: Store, silence: Silence, settings: AlertSettings) -> Silence:
    """Check it against the store's own names, and save it."""
    with store.cursor() as db:
        known = KnownNames(
            lambda sql, params: db.sql(sql, params=params).to_arrow_table(), settings
        )
        silence = check_silence(store, silence, known)
    return save_silence(store, silence)


def check_silence(store: Store, silence: Silence, known: KnownNames) -> Silence:
    """With its names tidied. Raises `BadInputError` if it could never cover an alert.

    A stored silence that keeps its scope is not checked, so that any silence can be ended.
    """
    with store.cursor() as db:
        stored = db.execute(
            "SELECT job, run, rule, worker FROM silences WHERE id = ?", [silence.id]
        ).fetchone()
    if stored == silence.scope:
        return silence
    scope = known.tidy(silence.scope)
    if not scope.job:
        raise BadInputError("a silence needs a job; for all jobs, use *")
    if reason := known.explain_unknown_rule(scope):
        raise BadInputError(reason)
    return silence.model_copy(update=scope._asdict())


def _select(names: list[str], pattern: str) -> list[str]:
    return names if pattern == "*" else [name for name in names if matches(name, pattern)]


def _describe(pattern: str) -> str:
    name = exact_name(pattern)
    return f"matches {pattern!r}" if name is None else f"is named {name!r}"
