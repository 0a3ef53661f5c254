import math
import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from statistics import fmean, median_low
from unittest.mock import Mock

import pytest

from stepwatch.rollups import latency
from stepwatch.rollups.refresh import PassLimits, refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Memory, Payload
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.fleet_history import make_loop
from tests.support.pipeline import START_MICROS, make_log, make_step, seal_steps, seal_trace

SERIES = ("job", "run", "worker", "phase")


def rolling(rows, keys, lengths=(1, 5, 60)):
    """Each window and its rows, straight from the definition."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append((row["started_at"].timestamp(), row))
    return {
        (*key, minutes, end): [row for at, row in members if end - 60 * minutes <= at < end]
        for key, members in groups.items()
        for end in {at // 60 * 60 + 60 for at, _ in members}
        for minutes in lengths
    }


def known(rows, column):
    return sorted(row[column] for row in rows if row[column] is not None)


def percentiles(values):
    def at(share):
        return values[math.ceil(share * len(values) - 1e-9) - 1] if values else None

    return {"p50_ms": at(0.5), "p95_ms": at(0.95), "p99_ms": at(0.99), "max_ms": at(1)}


def times(rows):
    values = known(rows, "duration_ms")
    return {"steps": len(rows), "mean_ms": mean(values), **percentiles(values), **waits(rows)}


def mean(values):
    return fmean(values) if values else None


def waits(rows):
    gaps = known(rows, "gap_ms")
    minutes = [known(inside, "gap_ms") for inside in rolling(rows, SERIES, [1]).values()]
    return {
        "known_gaps": len(gaps),
        "mean_gap_ms": mean(gaps),
        "usual_gap_ms": median_low(map(median_low, filter(None, minutes))) if gaps else None,
        "max_gap_ms": max(gaps, default=None),
        "mean_sync_wait_ms": mean(known(rows, "sync_wait_ms")),
    }


def logged(rows):
    finite = [row["value"] for row in rows if math.isfinite(row["value"])]
    return {
        "count": len(rows),
        "non_finite": len(rows) - len(finite),
        "sum": sum(finite) if finite else None,
        "mean": mean(finite),
        "min": min(finite, default=None),
        "max": max(finite, default=None),
    }


def sizes(rows):
    peaks = known(rows, "peak_bytes")
    return {
        "steps": len(rows),
        "known_peaks": len(peaks),
        "max_peak_bytes": max(peaks, default=None),
        "mean_peak_bytes": fmean(peaks) if peaks else None,
        "min_held_bytes": min(known(rows, "held_bytes"), default=None),
    }


def assert_table(pipeline, table, keys, expected):
    rows = pipeline.rows(f"FROM {table}")
    stored = {
        (*(row[k] for k in keys), row.get("window_minutes", 1), row["window_end"].timestamp()): row
        for row in rows
    }
    assert len(rows) == len(stored)
    assert stored.keys() == expected.keys()
    for key, figures in expected.items():
        for name, value in figures.items():
            share = 0.01 if name in ("p50_ms", "p95_ms", "p99_ms") and "phase" in keys else 1e-12
            wanted = pytest.approx(value, rel=share) if isinstance(value, float) else value
            assert stored[key][name] == wanted, (table, key, name)


def assert_equals_recomputation(pipeline):
    steps, memory = pipeline.rows("FROM steps"), pipeline.rows("FROM step_memory")
    expected = {key: times(rows) for key, rows in rolling(steps, SERIES).items()}
    assert_table(pipeline, "rollup_latency", SERIES, expected)

    keys = (*SERIES, "name")
    minutes = rolling(pipeline.rows("FROM metrics"), keys, [1])
    assert minutes
    assert_table(pipeline, "rollup_metrics", keys, {k: logged(v) for k, v in minutes.items()})

    keys = (*SERIES, "allocator")
    expected = {key: sizes(rows) for key, rows in rolling(memory, keys).items()}
    assert_table(pipeline, "rollup_memory", keys, expected)

    expected = {}
    for key, rows in rolling(steps, ("job", "phase")).items():
        *job, minutes, end = key
        used = [
            row
            for row in memory
            if [row["job"], row["phase"]] == job
            and end - 60 * minutes <= row["started_at"].timestamp() < end
        ]
        peaks = {
            name: sizes([row for row in used if row["allocator"] == name])["max_peak_bytes"]
            for name in known(used, "allocator")
        }
        workers = len({(row["run"], row["worker"]) for row in rows})
        expected[key] = {**times(rows), "workers": workers, "max_peak_bytes": peaks}
    assert_table(pipeline, "rollup_jobs", ("job", "phase"), expected)

    keys = ("job", "run", "op_type")
    ops = pipeline.rows("SELECT *, duration_ns / 1e6 AS ms FROM ops")
    expected = {
        key: {
            "calls": len(rows),
            "total_ms": sum(known(rows, "ms")),
            **percentiles(known(rows, "ms")),
        }
        for key, rows in rolling(ops, keys, [1]).items()
    }
    assert expected
    assert_table(pipeline, "rollup_ops", keys, expected)


def random_envelopes(noise, sealer):
    def sometimes(value):
        return value if noise.random() < 0.8 else None

    for number in range(260):
        origin = Origin(noise.choice("ab"), noise.choice("rs"), noise.choice("01"))
        minute = noise.choice([0, 1, 4, 5, 6, 58, 59, 60, 61, 64, 120, 121, 2000, 2001])
        second = noise.choice([0, 59.999999, noise.uniform(0, 59)])
        step = make_step(number, minute * 60 + second, phase=noise.choice([1, 1, 2]))
        if noise.random() < 0.2:
            nodes = [
                {
                    "node_name": "n",
                    "timeline_label": noise.choice(["n = Add()", "n = Mul()", ""]),
                    "all_start_micros": START_MICROS,
                    "all_end_rel_micros": noise.randrange(1, 900),
                }
                for _ in range(3)
            ]
            yield seal_trace(sealer, StepStats(dev_stats=[{"node_stats": nodes}]), step, 0, origin)
        if noise.random() < 0.9:
            step.duration_nanos = noise.randrange(10**9)
        for field in noise.sample(["gap_nanos", "sync_wait_nanos"], noise.randrange(3)):
            setattr(step, field, noise.randrange(10**9))
        if noise.random() < 0.3:
            values = [noise.choice([math.nan, -math.inf, *range(9)]) for _ in range(3)]
            logs = [make_log(step, **{noise.choice(["loss", "lr"]): value}) for value in values]
            yield sealer.seal(origin, TOPIC_STEPS, Payload(logs=logs))
        for name in noise.sample(["host", "cuda:0"], noise.randrange(3)):
            peak, held = (sometimes(noise.randrange(1 << 36)) for _ in range(2))
            step.memory.append(Memory(allocator=name, peak_bytes=peak, held_bytes=held))
        if noise.random() < 0.85:
            yield seal_steps(sealer, [step], origin)
        else:
            yield sealer.seal(origin, TOPIC_OPERATIONS, Payload(samples=[step]))


@pytest.mark.parametrize("seed", range(4))
def test_rollups_equal_a_recomputation_under_shuffled_arrival(pipeline, seed):
    limits = PassLimits(slice_series_minutes=8) if seed % 2 else PassLimits()
    noise = random.Random(seed)
    envelopes = list(random_envelopes(noise, pipeline.sealer))
    noise.shuffle(envelopes)
    while envelopes:
        count = noise.choice([1, 2, 40, 90])
        pipeline.send(*envelopes[:count])
        envelopes = envelopes[count:]
        if noise.random() < 0.7 or not envelopes:
            refresh_rollups(pipeline.store, limits=limits)
    assert_equals_recomputation(pipeline)


def test_percentiles_are_real_durations_less_than_one_percent_too_long(pipeline):
    noise = random.Random(0)
    nanos = [0, 1, *(round(noise.lognormvariate(20, 0.1)) for _ in range(3000))]
    pipeline.send_steps([make_step(n, n / 5, duration_nanos=d) for n, d in enumerate(nanos)])
    refresh_rollups(pipeline.store)
    steps = pipeline.rows("FROM steps")
    windows = rolling(steps, ())
    for row in pipeline.rows("FROM rollup_latency UNION ALL BY NAME FROM rollup_jobs"):
        inside = known(windows[row["window_minutes"], row["window_end"].timestamp()], "duration_ms")
        for name, exact in percentiles(inside).items():
            assert row[name] in inside
            assert exact <= row[name] < exact * 1.01


def send_logs(pipeline, logs):
    pipeline.send(pipeline.sealer.seal(Origin("job", "run", "0"), TOPIC_STEPS, Payload(logs=logs)))
    refresh_rollups(pipeline.store)


def read_paces(pipeline):
    """Of the series, of the job, and of the list of runs."""
    refresh_rollups(pipeline.store)
    pace = "SELECT DISTINCT steps_per_second FROM {} WHERE phase = 'train'"
    tables = ("rollup_latency", "rollup_jobs", "internal.run_paces")
    return [pipeline.value(pace.format(table)) for table in tables]


def test_throughput_counts_gaps_and_pauses_but_not_other_phases(pipeline):
    train = make_loop(range(21), 0, 25, 75, pauses={5: 2075})
    evaluation = make_loop(range(30), 5, 1000, 0, phase="PHASE_INFER")
    pipeline.send_steps(train + evaluation)
    assert read_paces(pipeline) == [pytest.approx(20 / 4)] * 3
    gaps = "SELECT DISTINCT usual_gap_ms, max_gap_ms FROM rollup_latency WHERE phase = 'train'"
    assert pipeline.tuples(gaps) == [(75, 2075)]


def test_window_keeps_earlier_gaps_when_its_newest_step_has_none(pipeline):
    for steps in (make_loop(range(3), 0, 25, 75), make_loop([0], 59 * 60, 25, 75)):
        pipeline.send_steps(steps)
        refresh_rollups(pipeline.store)
    for table in ("rollup_latency", "rollup_jobs"):
        hour = f"SELECT known_gaps, mean_gap_ms FROM {table} WHERE steps = 4"
        assert pipeline.tuples(hour) == [(2, 75)]


@pytest.mark.parametrize("gap_every", [None, 3], ids=["no gaps", "steps overlap"])
def test_pace_goes_by_the_clock_where_gaps_are_unknown(pipeline, gap_every):
    steps = [make_step(n, n / 2, duration_nanos=10**9) for n in range(99)]
    for step in steps[::gap_every] if gap_every else []:
        step.gap_nanos = 0
    pipeline.send_steps(steps)
    assert read_paces(pipeline) == [None, None, pytest.approx(99 / 50)]


def test_samples_a_second_follow_steps_that_come_after_their_numbers(pipeline):
    steps = make_loop(range(10), 0, 50, 150)
    logs = [make_log(step, samples=8, tokens=100, loss=1) for step in steps for _ in range(2)]
    send_logs(pipeline, [*logs, make_log(make_step(None, 30), samples=1000)])
    rates = "SELECT name, per_second FROM rollup_metrics ORDER BY name"
    assert pipeline.tuples(rates) == [("loss", None), ("samples", None), ("tokens", None)]
    Retention(pipeline.store).run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC))
    pipeline.send_steps(steps)
    refresh_rollups(pipeline.store)
    assert pipeline.tuples(rates) == [("loss", None), ("samples", 16 * 5), ("tokens", 200 * 5)]


def test_last_number_is_the_latest_steps_and_extremes_stop_no_pass(pipeline):
    early, late = make_step(0, 0), make_step(1, 1)
    send_logs(pipeline, [make_log(late, loss=9, huge=1e308), make_log(late, loss=8, huge=1e308)])
    send_logs(pipeline, [make_log(late, loss=v, nan=math.nan) for v in (7, 1, 4)])
    send_logs(pipeline, [make_log(early, loss=math.nan)])
    assert pipeline.tuples("SELECT name, last::TEXT, max FROM rollup_metrics ORDER BY name") == [
        ("huge", "1e+308", 1e308),
        ("loss", "4.0", 9),
        ("nan", "nan", None),
    ]


def test_late_step_corrects_its_windows_and_touches_no_others(pipeline):
    minutes = [0, 10, 14, 15, 69, 70]
    pipeline.send_steps([make_step(m, m * 60, duration_nanos=10**6) for m in minutes])
    refresh_rollups(pipeline.store)
    with pipeline.store.transaction() as db:
        db.execute("UPDATE internal.rollup_latency SET max_ms = -1")
    pipeline.send_steps([make_step(11, 10 * 60 + 30, duration_nanos=9 * 10**6)])
    refresh_rollups(pipeline.store)
    assert pipeline.tuples(
        """SELECT window_minutes, (epoch_us(window_end) - $start) // 60000000 - 1, max_ms
           FROM rollup_latency WHERE max_ms <> -1 ORDER BY ALL""",
        start=START_MICROS,
    ) == [(1, 10, 9), (5, 10, 9), (5, 14, 9), (60, 10, 9), (60, 14, 9), (60, 15, 9), (60, 69, 9)]


def test_interrupted_pass_is_done_again(pipeline, monkeypatch):
    pipeline.send_steps([make_step(duration_nanos=10**6)])
    with monkeypatch.context() as broken:
        broken.setattr(latency, "insert_jobs", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            refresh_rollups(pipeline.store)
    assert pipeline.rows("FROM rollup_latency") == []
    refresh_rollups(pipeline.store)
    assert pipeline.value("SELECT count(*) FROM rollup_jobs") == 3


def test_times_scattered_over_centuries_hold_up_no_live_rollup(pipeline, monkeypatch):
    scattered = [make_step(started_at_micros=(2 * n + 1) * 10**12) for n in range(3000)]
    pipeline.send_steps(scattered, Origin("broken", "run", "0"))
    pipeline.send_steps([make_step()])
    transaction = Mock(wraps=pipeline.store.transaction)
    monkeypatch.setattr(pipeline.store, "transaction", transaction)
    rolled = (
        "SELECT job, count(*) FROM rollup_latency WHERE window_minutes = 1 GROUP BY 1 ORDER BY 1"
    )
    refresh_rollups(
        pipeline.store, datetime.fromtimestamp(START_MICROS / 1e6, UTC), PassLimits(seconds=0)
    )
    assert pipeline.tuples(rolled) == [("job", 1)]
    refresh_rollups(pipeline.store)
    assert pipeline.tuples(rolled) == [("broken", 3000), ("job", 1)]
    assert 2 <= transaction.call_count <= 3
    assert Retention(pipeline.store).run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC)) == {}


def test_large_fleets_minute_is_rolled_up_once_it_is_over(pipeline):
    for worker in "01":
        pipeline.send_steps([make_step(0, 1), make_step(1, 61)], Origin("job", "run", worker))
    start = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
    for seconds, minutes in ((30, 0), (62, 0), (66, 1), (126, 2)):
        refresh_rollups(
            pipeline.store, start + timedelta(seconds=seconds), PassLimits(open_series=1)
        )
        ends = "SELECT count(*) FROM rollup_jobs WHERE window_minutes = 1 AND window_end <= $now"
        assert pipeline.value(ends, now=start + timedelta(seconds=seconds + 5)) == minutes
