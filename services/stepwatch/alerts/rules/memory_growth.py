"""`memory_growth`: one alert for a worker, from the detectors of all its series."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from stepwatch.alerts.contract import (
    HELD,
    LIMIT,
    PEAK,
    SECONDS,
    Batch,
    Context,
    Finding,
    Key,
    Points,
    Rule,
    RuleState,
    Series,
)
from stepwatch.alerts.explain.forecast import IN_POOL, count_seconds_left
from stepwatch.alerts.explain.growth import Leak, add_diagnoses, explain_leaks
from stepwatch.alerts.growth.detector import Detector, Look, feed
from stepwatch.alerts.growth.verdict import is_firing

_REMARKS = {
    "too_short": "is too short to judge",
    "rises_but_too_short": "rises, but is too short to judge",
}


@dataclass(slots=True)
class Suspect:
    """A worker's series that are not quiet. One whose state was lost has no look yet."""

    looks: dict[Series, Look | None] = field(default_factory=dict)


class MemoryGrowth(Rule):
    name = "memory_growth"
    subjects = ("worker",)

    def feed(self, batch: Batch, state: RuleState, context: Context) -> Iterator[Finding]:
        points = self._select(batch.memory, context)
        detectors = [state.get(s) or self._start(s, state, context) for s in points.series]
        found = feed(detectors, points.rows, points.offsets, batch.is_history)
        looks = [(points.series[index], look) for index, look in found]
        looks += _end_sampling(points, state)
        findings: list[Finding | Leak] = []
        for series, look in sorted(looks, key=lambda item: item[1].seconds):
            if finding := self._combine(series, look, state, context):
                findings.append(finding)
        return explain_leaks(context, findings)

    def check(self, context: Context) -> Iterator[Finding]:
        return add_diagnoses(context)

    def remark(self, state: RuleState) -> Iterator[str]:
        """Of a worker none of whose series is long enough to evaluate."""
        workers: dict[tuple[str, ...], dict[str, Series]] = {}
        for series, detector in state.items():
            if isinstance(detector, Detector):
                workers.setdefault(series[:3], {})[detector.remark() or ""] = series
        for remarks in workers.values():
            if remark := min(remarks):
                job, run, worker, _, allocator, _ = remarks[remark]
                yield f"The {allocator} memory of {job}/{run}, worker {worker}, {_REMARKS[remark]}."

    def _select(self, points: Points, context: Context) -> Points:
        """Without the pool, since a neighbour's growth is not this job's. It only sets a limit."""
        jobs = {
            job for job in {s.job for s in points.series} if self.is_on(context.settings_for(job))
        }
        is_kept = [s.allocator != "pool" and s.job in jobs for s in points.series]
        if all(is_kept):
            return points
        points = _lower_limits_to_pool(points)
        lengths = np.diff(points.offsets)
        return Points(
            [series for series, kept in zip(points.series, is_kept, strict=True) if kept],
            [0, *lengths[is_kept].cumsum().tolist()],
            points.rows[np.repeat(is_kept, lengths)],
        )

    def _start(self, series: Series, state: RuleState, context: Context) -> Detector:
        alert = context.alerts.get(Key(*series[:3], None, None, self.name))
        suspect = state.get(series[:3])
        is_open = (
            alert is not None
            and (alert.state, alert.allocator) == ("firing", series.allocator)
            and series.has_steps == (alert.fired_step is not None)
            and not (suspect and any(suspect.looks.values()))
        )
        if is_open:
            state.setdefault(series[:3], Suspect()).looks[series] = None
        detector = state[series] = Detector(is_open)
        return detector

    def _combine(
        self, series: Series, look: Look, state: RuleState, context: Context
    ) -> Finding | Leak | None:
        job, run, worker = series[:3]
        looks = state.setdefault(series[:3], Suspect()).looks
        growing = state.setdefault((job, run, None), set())
        looks[series] = look
        if look.state == "quiet":
            del looks[series]
        if not looks:
            del state[series[:3]]
            growing.discard(worker)
            key = Key(job, run, worker, None, None, self.name)
            return Finding(key, "quiet", look.seconds, look.step)
        least_bytes = context.settings_for(job).memory_growth.least_bytes
        leaks = [
            Leak(self.name, each, seen, seen.growth, is_firing(each, seen, least_bytes))
            for each, seen in looks.items()
            if seen and seen.growth
        ]
        if not leaks:
            return None
        leak = min(leaks, key=_rank)
        if leak.is_firing:
            growing.add(worker)
        elif worker in growing and all(looks.values()):
            # What fired has stopped, and another series is only suspected.
            growing.discard(worker)
            return Finding(
                Key(job, run, worker, None, None, self.name), "quiet", look.seconds, look.step
            )
        other_phase = leak.series._replace(
            phase="infer" if leak.series.phase == "train" else "train"
        )
        leak.has_two_phases = other_phase in state
        leak.other_workers = len(growing - {worker})
        return leak


def _rank(leak: Leak) -> tuple[object, ...]:
    """The one that kills first leads. Within a factor of two, the order stays the same."""
    seconds = count_seconds_left(leak.growth)
    urgency = math.inf if seconds is None else round(math.log2(1 + seconds))
    series = leak.series
    is_minor = series.allocator == "heap", not series.has_steps, series.phase != "train"
    return not leak.is_firing, is_minor, urgency, series.allocator != "host", series.allocator


def _end_sampling(points: Points, state: RuleState) -> list[tuple[Series, Look]]:
    """Samples count only for as long as no step ends, since steps show the level better."""
    ended = []
    for series, _, stop in points.spans():
        if series.has_steps and (sampled := (*series[:5], False)) in state:
            ended.append(
                (Series(*sampled), Look(points.rows.item(stop - 1, SECONDS), None, "quiet", None))
            )
            del state[sampled]
    return ended


def _lower_limits_to_pool(points: Points) -> Points:
    """Near the pool's limit, a series can rise only by the room that is left there."""
    rows = points.rows.copy()
    least_rooms = -points.find_highest(rows[:, HELD] - rows[:, LIMIT])
    pools = {s[:3]: i for i, s in enumerate(points.series) if s.allocator == "pool"}
    for index, (series, start, stop) in enumerate(points.spans()):
        pool = pools.get(series[:3]) if series.allocator in IN_POOL else None
        if pool is not None and least_rooms[pool] < least_rooms[index] / 2:
            shared, own = points.get(pool), rows[start:stop]
            room = np.interp(
                own[:, SECONDS], shared[:, SECONDS], shared[:, LIMIT] - shared[:, HELD]
            )
            own[:, LIMIT] = np.fmin(own[:, LIMIT], np.fmin(own[:, HELD], own[:, PEAK]) + room)
    return points._replace(rows=rows)
