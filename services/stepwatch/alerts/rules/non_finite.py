"""The `non_finite` rule: a run's first NaN or infinity, in a logged loss or under tfdbg."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from stepwatch.alert_settings import matches
from stepwatch.alerts.contract import Batch, Context, Finding, Key, NonFiniteMetric, Rule, RuleState
from stepwatch.alerts.database import Database, Write

_MARKED = """
    WITH known AS (SELECT job, run, fired_at FROM alerts WHERE rule = 'non_finite')
    SELECT job, run, least(min(bad_at), min(fired_at)) AS first_bad_at, min(bad_at)
    FROM internal.stale_debug LEFT JOIN known USING (job, run)
    GROUP BY ALL HAVING first_bad_at IS NOT NULL"""
_BAD = """
    SELECT worker, phase, step, node, nan_count, inf_count FROM debug_tensors
    WHERE job = $job AND run = $run AND started_at = $at AND (nan_count > 0 OR inf_count > 0)
    ORDER BY watched_at, inf_count IS NULL"""
_GRAPH = "SELECT node, op_type, inputs FROM graph_nodes WHERE job = ? AND run = ? AND worker = ?"
_SOURCE = "SELECT file, line, code FROM op_sources WHERE job = ? AND run = ? AND node = ?"
_FIRST_BAD = """
    SELECT job, run, min(started_at) FROM debug_tensors
    WHERE ($job::VARCHAR IS NULL OR job = $job) AND (nan_count > 0 OR inf_count > 0) GROUP BY ALL"""

# TensorFlow replaces the placeholder `x` by such a node when it is fed.
_FEED = re.compile(r"_arg_(.+)_\d+_\d+")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# With one of these, a name is about the loss but is not the loss: a record that starts at infinity,
# a scaler's figure that overflows by design, or a spread of too few values.
_NOT_A_LOSS = {
    *("best", "min", "minimum", "lowest", "prev", "previous", "target", "threshold"),
    *("scale", "scaled", "scaler", "scaling", "grad", "grads", "gradient", "norm"),
    *("std", "var", "variance", "delta", "change", "ratio"),
}
# Such a loss is often set to infinity until the first evaluation.
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev"}


class NonFinite(Rule):
    """One alert per run. It is rewritten as the rest of its step, graph and sources come."""

    name = "non_finite"
    severity = "critical"
    subjects = ()
    # The run's results are still wrong, and a job often ends within seconds of its first NaN.
    after_worker_ends = "keep a day"

    def feed(self, batch: Batch, state: RuleState, context: Context) -> Iterator[Finding]:
        for metric in batch.non_finite:
            ignored = context.settings_for(metric.job).non_finite.ignored_metrics
            if not _is_bad_loss(metric) or any(matches(metric.name, glob) for glob in ignored):
                continue
            if _is_first(metric, context):
                summary = f"{metric.name} was {'NaN' if math.isnan(metric.value) else 'infinite'}"
                summary += "." if metric.step is None else f" at step {metric.step}."
                about = Key(*metric[:4], None, self.name)
                yield _fire(about, metric.started_at, metric.step, summary)

    def check(self, context: Context) -> Iterator[Finding]:
        db = context.db
        if context.replay:
            runs = db.execute(_FIRST_BAD, {"job": context.replay.job}).fetchall()
        else:
            runs = db.execute(_MARKED).fetchall()
            context.writes.append(Write("DELETE FROM internal.stale_debug", {}))
        for job, run, *times in runs:
            # If a loss raised the alert, tfdbg may have seen nothing at its time.
            found = (_explain(db, job, run, at) for at in times if at)
            if (finding := next(filter(None, found), None)) is None:
                continue
            alert = context.alerts.get(Key(job, run, None, None, None, self.name))
            is_later = alert is not None and finding.seconds > alert.pending_at.timestamp()
            if not is_later or (alert and alert.onset_step == finding.step):
                yield finding


def _is_bad_loss(metric: NonFiniteMetric) -> bool:
    words = {word.lower() for word in _WORD.findall(metric.name)}
    if not words & {"loss", "losses"} or words & _NOT_A_LOSS:
        return False
    return math.isnan(metric.value) or not words & _HELD_OUT


def _is_first(metric: NonFiniteMetric, context: Context) -> bool:
    """Within one step tfdbg goes first, since it names the op."""
    alert = context.alerts.get(Key(metric.job, metric.run, None, None, None, NonFinite.name))
    if alert is None:
        return True
    if metric.started_at >= alert.pending_at:
        return False
    is_same_step = metric.step == alert.onset_step
    return not (is_same_step and _explain(context.db, metric.job, metric.run, alert.pending_at))


def _fire(about: Key, at: datetime, step: int | None, summary: str) -> Finding:
    figures = {"onset_step": step, "fired_step": step, "fired_at": at, "pending_at": at}
    return Finding(about, "firing", at.timestamp(), step, summary, figures)


def _explain(db: Database, job: str, run: str, at: datetime) -> Finding | None:
    key = {"job": job, "run": run, "at": at}
    bad = db.execute(_BAD, key).fetchall()
    if not bad:
        return None
    worker = bad[0][0]
    bad = [row for row in bad if row[0] == worker]
    graph = db.execute(_GRAPH, [job, run, worker]).fetchall()
    node = find_first([row[3] for row in bad], [(name, inputs) for name, _, inputs in graph])
    _, phase, step, _, nans, infinities = next(row for row in bad if row[3] == node)

    if fed := _FEED.fullmatch(node):
        node, subject = fed[1], f"The input {fed[1]} was fed"
    else:
        kind = next((f" ({op_type})" for name, op_type, _ in graph if name == node), "")
        subject = f"{node}{kind} produced"
    counts = [f"{n:,} {what}" for n, what in ((nans, "NaN"), (infinities, "infinite")) if n]
    summary = f"{subject} {' and '.join(counts)} value(s)"
    summary += "." if step is None else f" at step {step}."
    source = db.execute(_SOURCE, [job, run, node]).fetchall()
    if source and source[0][0]:
        file, line, code = source[0]
        summary += f" It comes from {file}:{line}" + (f": {code}" if code else ".")
    else:
        summary += " No traceback was sent for it."
    return _fire(Key(job, run, worker, phase, None, NonFinite.name), at, step, summary)


def find_first(bad: Sequence[str], graph: Iterable[tuple[str, Sequence[str]]]) -> str:
    """The first bad node that no other bad node feeds.

    Watches run in parallel, so the order in which they report does not say which came first.
    """
    readers = defaultdict(list)
    for node, inputs in graph:
        for name in inputs:
            readers[name.partition(":")[0]].append(node)
    fed: set[str] = set()
    pending = list(bad)
    while pending:
        new = set(readers[pending.pop()]) - fed
        fed |= new
        pending += new
    return next((node for node in bad if node not in fed), bad[0])
