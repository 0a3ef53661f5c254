"""What `import` says at its end: what it read, and what the growth rule concludes."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from stepwatch.access.connect import Access
from stepwatch.alerts.explain.forecast import forecast, forecast_from_end
from stepwatch.alerts.explain.growth import list_rates
from stepwatch.alerts.growth import constants
from stepwatch.alerts.growth.detector import Growth, Look
from stepwatch.alerts.growth.verdict import Verdict, count_needed
from stepwatch.cli.import_tally import MemoryTally, StepTally, Tally
from stepwatch.errors import StepwatchError
from stepwatch.units import format_bytes, format_ms, format_seconds

_SERIES_SHOWN = 4
_RUNS_SHOWN = 3
# In the order in which they are listed.
_OUTCOMES = {
    "grows": "growing",
    "grew": "grew and then stopped",
    "rises_but_too_short": "rising but too short to judge",
    "too_short": "too short to judge",
    "steady": "steady",
}

_ALERTS = """
    SELECT job, run, worker, allocator, rule, state, summary FROM alerts
    SEMI JOIN (SELECT unnest($jobs::VARCHAR[]) AS job, unnest($runs::VARCHAR[]) AS run)
        USING (job, run)
    WHERE state <> 'pending' ORDER BY state, fired_at DESC"""

_Alert = Mapping[str, Any]


def read_alerts(holders: Sequence[Access], tally: Tally) -> list[_Alert] | None:
    """Those of the imported runs, the firing ones first.

    None if they cannot be read, as with a token that may only publish. The import has succeeded.
    """
    runs = sorted({key[:2] for key in (*tally.memory, *tally.steps)})
    params = {"jobs": [job for job, _ in runs], "runs": [run for _, run in runs]}
    try:
        found = [holder.query(_ALERTS, params).table for holder in holders if runs]
        return [alert for alerts in found for alert in alerts.to_pylist()]
    except StepwatchError:
        return None


def summarize(tally: Tally, alerts: Sequence[_Alert] | None) -> Iterator[str]:
    """A few lines, however many series there are."""
    timed = [_describe_steps(*key, steps) for key, steps in tally.steps.items() if _adds(steps)]
    timed += [
        f"{job}/{run}: {_count(count, 'timed operation')}."
        for (job, run), count in tally.operations.items()
    ]
    yield from timed[:_RUNS_SHOWN]
    if rest := timed[_RUNS_SHOWN:]:
        yield f"And the steps or operations of {len(rest):,} more run(s) or phase(s)."
    yield from _describe_memory(list(tally.memory.values()), alerts)
    if alerts:
        jobs = {alert["job"] for alert in alerts}
        flag = f" --job {shlex.quote(jobs.pop())}" if len(jobs) == 1 else ""
        rules = ", ".join(sorted({alert["rule"] for alert in alerts}))
        yield f"`stepwatch alerts{flag}` lists {_count(len(alerts), 'alert')}: {rules}."


def warn_of_deletion(tally: Tally, days: Mapping[str, float | None]) -> Iterator[str]:
    """`days` has the holder's `delete_steps_days` and `delete_detail_days`, by those names."""
    for age, rows in (("steps", "steps and readings"), ("detail", "ops and operations")):
        setting, dates = f"delete_{age}_days", tally.dates[age]
        if (kept_days := days.get(setting)) is None:
            continue
        # Whole UTC days are deleted.
        first_kept = (datetime.now(UTC).timestamp() / 86_400 - kept_days) // 1 * 86_400
        if dates.low < first_kept:
            day = datetime.fromtimestamp(first_kept, UTC).date()
            which = "all" if dates.high < first_kept else "some"
            yield (
                f"stepwatch: {setting} is {kept_days:g}, so the next retention pass deletes "
                f"{which} of these {rows}, which are from before {day}. To keep them, import into "
                "another folder with --data."
            )
            if age == "steps" and dates.high < first_kept:
                return


def _adds(steps: StepTally) -> bool:
    """Otherwise the lines on memory say all that is known of them."""
    return bool(steps.traced or steps.durations_ms)


def _describe_steps(job: str, run: str, phase: str, steps: StepTally) -> str:
    kind = "traced " * (steps.traced == steps.count) + "inference " * (phase != "train")
    words = f"{job}/{run}: {_count(steps.count, f'{kind}step')}"
    if steps.numbers.length:
        words += f" ({steps.numbers.low:,.0f} to {steps.numbers.high:,.0f})"
    if len(steps.workers) > 1:
        words += f" of {len(steps.workers):,} workers"
    if (median_ms := steps.median_ms) is not None:
        words += f", {'typically' if steps.count > 1 else 'of'} {format_ms(median_ms)}"
    return f"{words}."


def _describe_memory(
    tallies: Sequence[MemoryTally], alerts: Sequence[_Alert] | None
) -> Iterator[str]:
    growth_alerts: dict[tuple[str, ...], _Alert] = {}
    for alert in alerts or ():
        if alert["rule"] == "memory_growth":
            growth_alerts.setdefault((alert["job"], alert["run"], alert["worker"]), alert)
    judged = [
        (tally, tally.replayed.conclude(tally.extent) if tally.replayed else None)
        for tally in tallies
        if tally.bytes.is_known
    ]
    judged.sort(key=lambda pair: _rank(*pair))
    # One more series takes no more room than saying that it was left out.
    shown = _SERIES_SHOWN + (len(judged) == _SERIES_SHOWN + 1)
    for tally, verdict in judged[:shown]:
        yield _describe_series(tally)
        if verdict:
            own = growth_alerts.get(tally.series[:3])
            aside = "" if alerts is None else _compare_with_store(tally, verdict, own)
            yield f"  {_conclude(tally, verdict)} {aside}".rstrip()
    if rest := judged[shown:]:
        outcomes = Counter(verdict.outcome for _, verdict in rest if verdict)
        counts = ", ".join(f"{count:,} {_OUTCOMES[name]}" for name, count in outcomes.items())
        yield f"And {len(rest):,} more series{': ' if counts else ''}{counts}."


def _rank(tally: MemoryTally, verdict: Verdict | None) -> tuple[float, ...]:
    """The growing ones, the first to meet its limit ahead, and otherwise the largest."""
    outcome = list(_OUTCOMES).index(verdict.outcome) if verdict else len(_OUTCOMES)
    growth = verdict and verdict.look and verdict.look.growth
    ahead = forecast_from_end(growth, 0).seconds if growth else None
    return outcome, ahead[0] if ahead else math.inf, -tally.bytes.high


def _describe_series(tally: MemoryTally) -> str:
    job, run, worker, phase, allocator, _ = tally.series
    name = f"{job}/{run}, worker {worker}, {allocator} memory" + " (infer)" * (phase != "train")
    span = _count(tally.readings, "reading")
    if tally.steps.length:
        span += f" of steps {tally.steps.low:,.0f} to {tally.steps.high:,.0f}"
    if tally.clock != "none" and tally.seconds.length >= 1:
        span += f" over {format_seconds(tally.seconds.length)}"
    peak = f"peak {format_bytes(tally.bytes.high)}"
    if tally.limit_bytes:
        peak += (
            f" of {format_bytes(tally.limit_bytes)} ({tally.bytes.high / tally.limit_bytes:.0%})"
        )
    return f"{name}: {span}, {peak}."


def _conclude(tally: MemoryTally, verdict: Verdict) -> str:
    if verdict.look and (growth := verdict.look.growth):
        return _describe_growth(tally, growth, verdict.look, verdict.ended)
    if verdict.outcome == "steady":
        return "It is steady: there is no lasting growth."
    needed = count_needed(tally.series, tally.extent)
    rises = verdict.outcome == "rises_but_too_short"
    if needed > tally.readings:
        opening = "It rises, but is" if rises else "It is"
        return f"{opening} too short to judge: that takes about {needed:,} such readings."
    most = count_needed(tally.series, tally.extent, constants.MIN_DOUBTFUL_STEPS)
    length = f"{needed:,} to {most:,}" if most > needed else f"about {needed:,}"
    return f"It rises, but the rise is too short to judge: that takes {length} such readings."


def _describe_growth(tally: MemoryTally, growth: Growth, look: Look, ended: Look | None) -> str:
    rate = ", ".join(list_rates(growth, tally.clock)) or format_bytes(growth.grown_bytes)
    onset_step = None if growth.steps_have_restarted else growth.onset_step
    how = f"by {rate}, from {_name_moment(tally, growth.onset_seconds, onset_step)}"
    is_released = tally.used_until_seconds < tally.seconds.high
    fall = f"It fell to {format_bytes(tally.last_bytes)} at the end, as when a job ends or dies."
    if ended and ended.seconds <= tally.used_until_seconds:
        stop = f"That had stopped by {_name_moment(tally, ended.seconds, ended.step)}."
        return f"It grew {how}. {stop} {fall if is_released else ''}".rstrip()
    if is_released:
        return f"It grew {how}. {fall}"
    if tally.clock == "none":
        ahead = forecast(growth, False, None)
    else:
        ahead = forecast_from_end(growth, tally.seconds.high - look.seconds)
    return f"It grows {how}. {ahead.words}".rstrip()


def _name_moment(tally: MemoryTally, seconds: float, step: int | None) -> str:
    into = max(seconds - tally.seconds.low, 0)
    if step is not None:
        return f"step {step:,}"
    # The oldest readings are merged into one point, which lies a little after the first.
    if into <= tally.seconds.length / 25:
        return "the start"
    if tally.clock == "none":
        return f"reading {into:,.0f}"
    return f"{format_seconds(into)} into the log"


def _compare_with_store(tally: MemoryTally, verdict: Verdict, alert: _Alert | None) -> str:
    """The store may hold more of the run than these files do, and a server has its own settings."""
    if alert is None:
        off = "It has no alert, because of the rule's settings or the run's other readings."
        return off if verdict.look else ""
    if verdict.outcome == "grows" and alert["state"] == "resolved":
        return "Its alert has been resolved."
    if not verdict.look and alert["allocator"] == tally.series.allocator:
        return f"The run as a whole has an alert ({alert['state']}): {alert['summary']}"
    return ""


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
