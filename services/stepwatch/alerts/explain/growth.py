"""A detector's verdict as a finding: in words, with its phase, its forecast and its cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from stepwatch.alerts.contract import Context, Finding, Key, Series, as_time
from stepwatch.alerts.episodes import key_of
from stepwatch.alerts.explain import cause, sites
from stepwatch.alerts.explain.forecast import IN_POOL, Pool, forecast, forecast_from_end, read_pools
from stepwatch.alerts.growth.detector import Growth, Look
from stepwatch.units import format_bytes, format_seconds
from stepwatch.wire.clocks import ELAPSED_METHOD, FIRST_DATE, Clock
from stepwatch.wire.times import WALL_CLOCK_MICROS

_CRITICAL_SECONDS = 86_400
_VAGUE = (cause.NO_EVIDENCE, cause.NO_SUSPECT, sites.UNEXPLAINED)
# A cause takes several queries. When a whole fleet leaks, the rest get theirs in later passes.
_SEARCHES_AT_ONCE = 50
# A phase leaks if its own steps keep this much of the growth.
_LEAST_PHASE_SHARE = 0.3

# Only between steps of one phase: entering another takes memory that leaving it gives back.
_KEPT_BY_PHASE = """
    SELECT phase, coalesce(sum(rise) FILTER (phase = phase_before), 0), count(*),
           arg_min(step, started_at), count_if(phase = phase_before) = 0
    FROM (
        SELECT *, held_bytes - lag(held_bytes) OVER earlier AS rise,
               lag(phase) OVER earlier AS phase_before
        FROM step_memory
        WHERE job = $job AND run = $run AND worker = $worker AND allocator = $allocator
          AND started_at BETWEEN greatest($since, $until - INTERVAL 6 HOUR) AND $until
          AND step IS NOT NULL AND held_bytes IS NOT NULL
        WINDOW earlier AS (ORDER BY started_at)
    ) GROUP BY phase"""
_ELAPSED_ENDS = """
    SELECT worker, phase, allocator, epoch(max(started_at)) FROM step_memory
    WHERE job = ? AND run = ? AND started_at < ? AND method = ? GROUP BY ALL"""


@dataclass
class Leak:
    """The series that speaks for a worker."""

    rule: str
    series: Series
    look: Look
    growth: Growth
    is_firing: bool
    has_two_phases: bool = False
    other_workers: int = 0

    @property
    def has_clock(self) -> bool:
        """An import without times gets made-up ones, from before any real clock's."""
        return self.look.seconds * 1e6 >= WALL_CLOCK_MICROS


def explain_leaks(context: Context, found: Sequence[Finding | Leak]) -> Iterator[Finding]:
    shared = {
        place: (leak.series, leak.growth.onset_seconds, leak.look.seconds)
        for place, leak in enumerate(found)
        if isinstance(leak, Leak) and leak.series.allocator in IN_POOL and leak.has_clock
    }
    places, pools = list(shared), read_pools(context.db, list(shared.values()))
    pools = {places[number]: pool for number, pool in pools.items()}
    has_evidence = cache(lambda job, run: cause.has_evidence(context.db, job, run))
    read_ends = cache(lambda job, run: _read_elapsed_ends(context, job, run))
    searches = 0
    for place, leak in enumerate(found):
        if isinstance(leak, Finding):
            yield leak
            continue
        alert = context.alerts.get(Key(*leak.series[:3], None, None, leak.rule))
        known = alert.cause if alert else None
        if leak.is_firing and leak.has_two_phases and leak.series.has_steps:
            is_settled = alert and alert.state == "firing" and alert.phase == leak.series.phase
            leak = leak if is_settled else _move_to_leaking_phase(context, leak)
        if known is None and not has_evidence(*leak.series[:2]):
            known = cause.NO_EVIDENCE
        elif (
            leak.is_firing and known in (None, cause.NO_EVIDENCE) and has_evidence(*leak.series[:2])
        ):
            searches += 1
            known = _find_cause(context, leak) if searches <= _SEARCHES_AT_ONCE else None
        end = None if leak.has_clock else read_ends(*leak.series[:2]).get(leak.series[2:5])
        yield _describe(leak, pools.get(place), known, end)


def _read_elapsed_ends(context: Context, job: str, run: str) -> dict[object, float]:
    """The last time of each series whose times count from the start of its log."""
    rows = context.db.execute(_ELAPSED_ENDS, [job, run, FIRST_DATE, ELAPSED_METHOD]).fetchall()
    return {row[:3]: row[3] for row in rows}


def add_diagnoses(context: Context) -> Iterator[Finding]:
    """Revises the alerts whose workers have diagnosed themselves, before or since they fired."""
    firing = [alert for alert in context.alerts.values() if alert.fired_at and alert.bytes_per_hour]
    diagnosed = sites.read_sites(context.db, [key_of(a)[:3] for a in firing]) if firing else {}
    for alert in firing:
        rate, since = (alert.bytes_per_hour or 0) / 3600, alert.onset_at
        growing = sites.Growing(alert.allocator or "", rate, since, alert.bytes_per_step)
        found = sites.find_cause(diagnosed.get(key_of(alert)[:3], []), growing)
        if found is None or found.words == alert.cause:
            continue
        is_vague = (alert.cause or sites.UNEXPLAINED).startswith(_VAGUE)
        if found.line or found.holder or is_vague:
            summary = f"{alert.summary.removesuffix(alert.cause or '').rstrip()} {found.words}"
            figures = found.as_columns()
            yield Finding(key_of(alert), "firing", context.now.timestamp(), None, summary, figures)


def _find_cause(context: Context, leak: Leak) -> str:
    key, growth = Key(*leak.series[:5], leak.rule), leak.growth
    return cause.find_cause(context.db, key, growth, as_time(leak.look.seconds))


def _move_to_leaking_phase(context: Context, leak: Leak) -> Leak:
    """All phases share one process, so each of them shows what any of them keeps."""
    series, growth = leak.series, leak.growth
    names = {name: getattr(series, name) for name in ("job", "run", "worker", "allocator")}
    times = {"since": as_time(growth.onset_seconds), "until": as_time(leak.look.seconds)}
    phases = {
        row[0]: row[1:] for row in context.db.execute(_KEPT_BY_PHASE, names | times).fetchall()
    }
    own = phases.pop(series.phase, None)
    if own is None or not phases or not growth.bytes_per_step:
        return leak
    [(phase, (kept, steps, first_step, has_no_pairs))] = phases.items()
    grown = growth.bytes_per_step * own[1]
    enough = _LEAST_PHASE_SHARE * grown
    if own[0] >= enough or not (kept >= enough or has_no_pairs):
        return leak
    growth = replace(growth, onset_step=first_step, bytes_per_step=grown / steps)
    return replace(leak, series=series._replace(phase=phase), growth=growth)


def list_rates(growth: Growth, clock: Clock, unit: str = "step") -> list[str]:
    rates = [f"{format_bytes(growth.bytes_per_step)} a {unit}"] if growth.bytes_per_step else []
    if growth.bytes_per_second and clock != "none":
        rates.append(f"{format_bytes(growth.bytes_per_second * 3600)} an hour")
    elif growth.bytes_per_second and not rates:
        rates.append(f"{format_bytes(growth.bytes_per_second)} a reading")
    return rates


def _describe(leak: Leak, pool: Pool | None, found: str | None, end: float | None) -> Finding:
    """`end` is that of a log whose times have no date."""
    series, growth, now = leak.series, leak.growth, leak.look.seconds
    clock: Clock = "dated" if leak.has_clock else "none" if end is None else "elapsed"
    per_hour = (growth.bytes_per_second or 0) * 3600 if clock != "none" else 0
    rates = list_rates(growth, clock, f"{series.phase} step" if leak.has_two_phases else "step")
    if growth.onset_step is not None and not growth.steps_have_restarted:
        since = f"since step {growth.onset_step}"
    elif clock != "none":
        since = f"for {format_seconds(now - growth.onset_seconds)}"
    else:
        since = f"to {format_bytes(growth.grown_bytes)} in all"
    rate = ", ".join(rates).replace(" a infer", " an infer") or format_bytes(growth.grown_bytes)
    comma = "," * (len(rates) > 1)
    opening = f"{series.allocator} memory ({growth.measure}) has grown by {rate}{comma} {since}."
    others = leak.other_workers
    sharing = f"{others} other worker(s) share it." if others else "No other worker shows it."
    if end is None:
        ahead = forecast(growth, leak.has_clock, pool)
    else:
        ahead = forecast_from_end(growth, end - now)
    dated = ahead.seconds if leak.has_clock else None
    times = [as_time(now + seconds) for seconds in dated] if dated else [None] * 3
    lasting: dict[str, Any] = {
        "phase": series.phase,
        "allocator": series.allocator,
        "onset_step": growth.onset_step,
        "bytes_per_step": growth.bytes_per_step,
        "bytes_per_hour": per_hour or None,
        "other_workers": others,
        "severity": "critical"
        if ahead.seconds and ahead.seconds[0] < _CRITICAL_SECONDS
        else "warning",
    }
    figures = dict(zip(("limit_at", "limit_earliest_at", "limit_latest_at"), times, strict=True))
    level = f"It now peaks at {format_bytes(growth.level_bytes)}."
    return Finding(
        Key(*series[:5], leak.rule),
        "firing" if leak.is_firing else "pending",
        now,
        leak.look.step,
        " ".join(filter(None, (opening, level, ahead.words, sharing, found))),
        lasting
        | figures
        | {"cause": found, "onset_at": as_time(growth.onset_seconds) if leak.has_clock else None},
        lasting | {"summary": f"{opening.replace(' has grown ', ' grew ')} {sharing}"},
    )
