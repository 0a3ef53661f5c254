"""Scores `memory_growth` beside two baselines, on recordings and generated runs. Exits 1 on a miss.

    python -m benchmarks.growth [FOLDER] [--seed N] [--runs N] [--long-runs N]

FOLDER holds more recordings. Their labels are in its labels.csv, or in FOLDER-labels.csv beside it.
"""

import argparse
import csv
import gzip
import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.memory_shapes import LONG_STEPS, STEP_SECONDS, Floats, Run, draw_run
from stepwatch.alerts.growth.tracker import GrowthTracker

RECORDINGS = Path(__file__).parent.parent / "tests" / "data" / "series"
# A straight rise for 200 steps, which nothing can tell from a leak while it lasts.
MAY_FIRE_AND_RESOLVE = "healthy_bounded_cache_linear"
FIRST_SEED = 7_000_000


@dataclass(frozen=True)
class Verdict:
    """Each time a rule began to fire, in elapsed steps, and its rate on the first and last look."""

    fired: list[float]
    firing_at_end: bool
    first_rate: float | None = None
    last_rate: float | None = None


Rule = Callable[[Run], Verdict]


def judge_growth(run: Run) -> Verdict:
    fired, rates, state = [], [], "quiet"
    for look in GrowthTracker().feed(*run.columns):
        if look.state == "firing" and look.growth is not None:
            rates.append(look.growth.bytes_per_step)
            if state != "firing":
                fired.append(look.seconds / STEP_SECONDS)
        state = look.state
    return Verdict(fired, state == "firing", *rates[:1], *rates[-1:])


def judge_last_ten(run: Run) -> Verdict:
    """The mean of the last 10 peaks is 5% above that of the 50 before them."""
    totals = np.concatenate(([0], run.peaks.cumsum()))
    ends = np.arange(60, len(totals), 10)
    recent = (totals[ends] - totals[ends - 10]) / 10
    prior = (totals[ends - 10] - totals[ends - 60]) / 50
    return _conclude(run, ends, recent > 1.05 * prior, None)


def judge_forecast(run: Run) -> Verdict:
    """A line through the last 200 peaks is 10% higher after as many steps as 2,000 points take."""
    ends = np.arange(200, len(run.peaks) + 1, 10)
    if not len(ends):
        return Verdict([], False)
    windows = np.lib.stride_tricks.sliding_window_view(run.peaks, 200)[::10]
    centred = np.arange(200) - 99.5
    slopes = (windows * centred).sum(axis=1) / (centred @ centred)
    strides = (run.elapsed[ends - 1] - run.elapsed[ends - 200]) / 199
    return _conclude(run, ends, slopes * 2_000 > 0.1 * windows.mean(axis=1), slopes / strides)


def _conclude(run: Run, ends: np.ndarray, firing: np.ndarray, rates: Floats | None) -> Verdict:
    began = np.flatnonzero(np.diff(firing.astype(int), prepend=0) == 1)
    fired = run.elapsed[ends[began] - 1].tolist()
    if rates is None or not fired:
        return Verdict(fired, bool(firing[-1:].any()))
    return Verdict(fired, bool(firing[-1]), float(rates[began[0]]), float(rates[firing][-1]))


RULES: dict[str, Rule] = {
    "memory_growth": judge_growth,
    "last 10 v. 50": judge_last_ten,
    "forecast": judge_forecast,
}


def read_recordings(folder: Path) -> list[Run]:
    labels = folder / "labels.csv"
    if not labels.exists():
        labels = folder.with_name(f"{folder.name}-labels.csv")
    runs = []
    for label in csv.DictReader(labels.read_text().splitlines()):
        path = folder / label["file"]
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows = list(csv.DictReader(content.decode().splitlines()))
        steps, peaks, helds = (
            np.array([float(row.get(column) or "nan") for row in rows])
            for column in ("step", "peak_bytes", "held_bytes")
        )
        onset = float(label["onset_step"] or 0) if label["leaks"] == "true" else None
        runs.append(Run(path.name.split(".")[0], steps, steps, peaks, helds, onset))
    return runs


def is_right(run: Run, verdict: Verdict) -> bool:
    """A recorded leak fires once, after its onset, and is still firing at the end."""
    if run.onset_step is not None:
        return verdict.firing_at_end and len(verdict.fired) == 1 and is_caught(run, verdict)
    return not verdict.firing_at_end if run.name == MAY_FIRE_AND_RESOLVE else not verdict.fired


def is_caught(run: Run, verdict: Verdict) -> bool:
    return measure_delay(run, verdict) < math.inf


def measure_delay(run: Run, verdict: Verdict) -> float:
    """Steps from the onset to the first firing after it."""
    onset = math.inf if run.onset_step is None else run.onset_step
    return min((step - onset for step in verdict.fired if step >= onset), default=math.inf)


def is_large_and_short(run: Run) -> bool:
    """Whether a run of the usual length leaks a tenth of its lowest usual peak, or more."""
    leaked = (run.bytes_per_step or 0) * (run.elapsed[-1] - (run.onset_step or 0))
    return not run.name.startswith("slow") and bool(leaked >= 0.1 * np.quantile(run.peaks, 0.1))


def score_generated(rule: Rule, leaks: list[Run], healthy: list[Run]) -> list[float]:
    verdicts = [(run, rule(run)) for run in leaks]
    caught = [(run, verdict) for run, verdict in verdicts if is_caught(run, verdict)]
    false = sum(bool(rule(run).fired) for run in healthy)

    def measure_median_delay(counts: Callable[[Run], bool]) -> float:
        delays = [measure_delay(run, verdict) for run, verdict in verdicts if counts(run)]
        return statistics.median(delays or [math.nan])

    def is_close(run: Run, rate: float | None) -> bool:
        return bool(rate and run.bytes_per_step and abs(rate / run.bytes_per_step - 1) <= 0.15)

    return [
        len(caught) / max(len(caught) + false, 1),
        len(caught) / len(leaks),
        measure_median_delay(lambda run: True),
        measure_median_delay(lambda run: not run.name.startswith("slow")),
        measure_median_delay(is_large_and_short),
        sum(is_close(run, verdict.first_rate) for run, verdict in caught) / max(len(caught), 1),
        sum(is_close(run, verdict.last_rate) for run, verdict in caught) / max(len(caught), 1),
        sum(len(verdict.fired) > 1 for _, verdict in caught) / max(len(caught), 1),
    ]


def count_false_alarms(runs: Iterable[Run]) -> list[float]:
    """For each rule, how many of 1,000 such runs fire."""
    fired = np.array([[bool(rule(run).fired) for rule in RULES.values()] for run in runs])
    return list(1000 * fired.mean(axis=0))


def time_feed_micros(seed: int) -> float:
    """The processor time of one call with 10 new points, on healthy runs with both measures."""
    spent, calls = 0.0, 0
    for index in range(30):
        run = draw_run(seed + index, leaks=False, length=5_000)
        steps, seconds, peaks, helds = run.columns
        helds = peaks * 0.9 if np.isnan(helds).all() else helds
        tracker = GrowthTracker()
        start = time.process_time()
        for at in range(0, len(steps), 10):
            cut = slice(at, at + 10)
            tracker.feed(steps[cut], seconds[cut], peaks[cut], helds[cut])
            calls += 1
        spent += time.process_time() - start
    return spent / calls * 1e6


def report(name: str, figures: list[float], least: float = 0, most: float = math.inf) -> bool:
    """Prints a row of the table, and returns whether the first figure meets its target."""
    target = f">= {least:g}" if least else f"<= {most:g}" if most < math.inf else ""
    met = least <= figures[0] <= most
    cells = "".join(f"{figure:>15.{3 if 0 < figure < 1 else 0}f}" for figure in figures)
    print(f"{name:<58}{target:>8}{cells}{'' if met else '  MISS'}", flush=True)
    return met


def report_recordings(name: str, folder: Path) -> bool:
    runs = read_recordings(folder)
    wrong = [[run.name for run in runs if not is_right(run, rule(run))] for rule in RULES.values()]
    met = report(name, [len(runs) - len(names) for names in wrong], least=len(runs))
    for each in wrong[0]:
        print(f"  wrong: {each}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--runs", type=int, default=4000, help="leaking, and as many healthy")
    parser.add_argument("--long-runs", type=int, default=1000, help="with every step sampled")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.runs)

    print(f"{'target':>66}" + "".join(f"{name:>15}" for name in RULES))
    met = [report_recordings("recordings judged right", RECORDINGS)]
    if arguments.folder:
        met.append(report_recordings("further recordings judged right", arguments.folder))

    leaks, healthy = ([draw_run(seed, kind) for seed in seeds] for kind in (True, False))
    scores = [score_generated(rule, leaks, healthy) for rule in RULES.values()]
    precision, recall, delay, short, large, first, last, again = map(
        list, zip(*scores, strict=True)
    )
    met += [
        report("precision", precision, least=0.97),
        report("recall", recall, least=0.97),
        report("median steps from onset to firing, in runs of 2,000", short, most=300),
        report("  in those that leak 10% or more", large),
        report("  with the leaks spread over 100,000 steps counted too", delay),
        report("share of rates within 15%, on first firing", first, least=0.9),
        report("share of rates within 15%, at the last look", last, least=0.9),
        report("share of caught leaks that fire more than once", again),
        report("microseconds to feed 10 points", [time_feed_micros(arguments.seed)], most=300),
    ]
    for sparse, count in ((True, arguments.runs), (False, arguments.long_runs)):
        if count:
            runs = (draw_run(seeds.start + at, False, LONG_STEPS, sparse) for at in range(count))
            name = f"false alarms in 1,000 long runs ({count} {'sparse' if sparse else 'dense'})"
            met.append(report(name, count_false_alarms(runs), most=10))
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
