"""One job's rollups from the ledger's rows: plain Python, straight from the definitions.

A row starts with run, worker, start in microseconds and step. Its two values follow.
"""

import math
from collections import defaultdict
from statistics import fmean

MINUTE_MICROS = 60_000_000
_WINDOW = "window_minutes, epoch_us(window_end)"
_SPREAD = "p50_ms, p95_ms, p99_ms, max_ms"
_CALLS = f"1, epoch_us(window_end), calls, total_ms, {_SPREAD}"


def same_figures(stored, expected):
    pairs = zip(stored, expected, strict=True)
    return all(a is not None and math.isclose(a, b, rel_tol=1e-12) for a, b in pairs)


def _windows(rows, key, lengths=(1, 5, 60)):
    series = defaultdict(list)
    for row in rows:
        series[key(row)].append(row)
    return {
        (*name, length, end): [r for r in members if end - length * MINUTE_MICROS <= r[2] < end]
        for name, members in series.items()
        for end in {(r[2] // MINUTE_MICROS + 1) * MINUTE_MICROS for r in members}
        for length in lengths
    }


def _spread(values):
    ordered = sorted(values)
    return [ordered[math.ceil(share * len(ordered) / 100) - 1] for share in (50, 95, 99, 100)]


def _bucket(ms):
    return math.floor(math.log(ms) / math.log(1.01))


def _times(steps):
    """A percentile is the longest duration in the 1% bucket of the exact one."""
    durations = [row[4] for row in steps]
    longest = {_bucket(ms): ms for ms in sorted(durations)}
    return [len(steps), fmean(durations), *(longest[_bucket(ms)] for ms in _spread(durations))]


def latency(tables):
    return {key: _times(rows) for key, rows in _windows(tables["steps"], lambda r: r[:2]).items()}


def memory(tables):
    return {
        key: [
            len(rows),
            max(r[4] for r in rows),
            fmean(r[4] for r in rows),
            min(r[5] for r in rows),
        ]
        for key, rows in _windows(tables["step_memory"], lambda r: r[:2]).items()
    }


def jobs(tables):
    peaks = _windows(tables["step_memory"], lambda r: ())
    return {
        key: [len({r[:2] for r in rows}), max(r[4] for r in peaks[key]), *_times(rows)]
        for key, rows in _windows(tables["steps"], lambda r: ()).items()
    }


def _calls(rows):
    return {
        key: [len(calls), sum(r[5] for r in calls), *_spread(r[5] for r in calls)]
        for key, calls in _windows(rows, lambda r: (r[0], r[4]), [1]).items()
    }


ROLLUPS = {
    "rollup_latency": (f"run, worker, {_WINDOW}, steps, mean_ms, {_SPREAD}", latency),
    "rollup_memory": (
        f"run, worker, {_WINDOW}, steps, max_peak_bytes, mean_peak_bytes, min_held_bytes",
        memory,
    ),
    "rollup_jobs": (f"{_WINDOW}, workers, max_peak_bytes['host'], steps, mean_ms, {_SPREAD}", jobs),
    "rollup_ops": (f"run, op_type, {_CALLS}", lambda tables: _calls(tables["ops"])),
    "rollup_operations": (f"run, operation, {_CALLS}", lambda tables: _calls(tables["operations"])),
}
