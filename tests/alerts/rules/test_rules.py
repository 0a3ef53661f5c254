"""Steps in, alerts out: live, across restarts, and in a backtest."""

import random
import re
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.backtest import backtest
from stepwatch.alerts.rules.memory_limit import MemoryLimit
from stepwatch.errors import UsageError
from stepwatch.settings import load
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.envelope_pb2 import TOPIC_DEBUG_EVENTS, TOPIC_STEP_STATS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Heartbeat, Memory, Payload, Trace
from tests.support.pipeline import ORIGIN, START_MICROS, make_step, seal_steps
from tests.support.programs import ROOT

GIB, MIB = 1 << 30, 1 << 20
START = START_MICROS / 1e6
EPISODES = "SELECT rule, worker, state, fired_step, resolved_step FROM alerts ORDER BY ALL"


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


def feed(pipeline, numbers, size=None, ms=None, workers="0", run="run", every=50, **options):
    """One step a second on each worker, judged every so many."""
    for start in range(0, len(numbers), every):
        envelopes = []
        for worker in workers:
            steps = []
            for n in numbers[start : start + every]:
                peak = GIB + (size(n, worker) if size else 0) + random.Random(n).randrange(MIB)
                step = make_step(
                    n,
                    options.get("offset", 0) + n,
                    id=n + 1,
                    duration_nanos=round((ms(n, worker) if ms else 10) * 1e6),
                    memory=[Memory(allocator="host", peak_bytes=peak, limit_bytes=4 * GIB)],
                    traced=n in options.get("traced", ()),
                )
                steps.append(step)
            envelopes.append(seal_steps(pipeline.sealer, steps, Origin("job", run, worker)))
        pipeline.send(*envelopes)
        if options.get("restart"):
            pipeline.restart_alerts()
        pipeline.evaluate(at(options.get("offset", 0) + n))


def replayed(pipeline, rule=None, **settings):
    before = pipeline.rows("FROM alerts")
    table = backtest(pipeline.store, AlertSettings(**settings), None, rule)
    assert pipeline.rows("FROM alerts") == before
    assert table.column_names == [row[0] for row in pipeline.tuples("DESCRIBE alerts")]
    names = ("rule", "worker", "state", "fired_step", "resolved_step")
    return sorted(tuple(row[name] for name in names) for row in table.to_pylist())


def leak(n, worker):
    return max(n - 200, 0) * MIB if worker in "01" else 0


def test_growth_alert_explains_itself(pipeline):
    feed(pipeline, range(900), leak, workers="012")
    first, second = pipeline.rows("FROM alerts ORDER BY worker")
    assert [(a["worker"], a["state"], a["other_workers"]) for a in (first, second)] == [
        ("0", "firing", 1),
        ("1", "firing", 1),
    ]
    assert first["onset_step"] == pytest.approx(200, abs=40)
    assert first["bytes_per_step"] == pytest.approx(MIB, rel=0.05)
    assert first["bytes_per_hour"] == pytest.approx(3600 * MIB, rel=0.05)
    assert first["limit_earliest_at"] < at(200 + 3072) < first["limit_latest_at"]
    assert first["limit_at"].timestamp() - START == pytest.approx(200 + 3072, rel=0.05)
    for words in ("an hour", "limit of 4.0 GiB", "1 other worker", "Nothing that it has sent"):
        assert words in first["summary"]
    assert replayed(pipeline) == pipeline.tuples(EPISODES)


def test_episode_survives_restarts_and_resolves_once(pipeline):
    feed(pipeline, range(2500), lambda n, _: min(n, 700) * MIB, every=125, restart=True)
    [(rule, _, state, fired, resolved)] = pipeline.tuples(EPISODES)
    assert (rule, state) == ("memory_growth", "resolved")
    assert fired < 700 < resolved


def test_importing_a_series_again_adds_no_episode(pipeline):
    def two_leaks(n, _):
        return (min(n, 600) + max(n - 2400, 0)) * MIB

    feed(pipeline, range(3000), two_leaks, every=3000)
    episodes = pipeline.tuples(EPISODES)
    assert [row[2] for row in episodes] == ["firing", "resolved"]
    feed(pipeline, range(3000), two_leaks, every=3000, restart=True)
    assert pipeline.tuples(EPISODES) == episodes


def test_growing_op_is_named_with_its_source_line(pipeline):
    for n in range(0, 600, 50):
        sizes = {"cache/concat": n * MIB, "dense": 900 * MIB}
        ops = [{"node": k, "op_type": "ConcatV2", "allocated_bytes": v} for k, v in sizes.items()]
        trace = Trace(step=make_step(n, n, id=n + 1), ops=ops)
        pipeline.publisher.publish(
            [pipeline.sealer.seal(ORIGIN, TOPIC_STEP_STATS, Payload(traces=[trace]))]
        )
    frame = {"file": "model.py", "line": 12, "code": "cache = concat(cache, x)", "is_user": True}
    sources = Debug(
        stacks=[{"id": 1, "frames": [frame]}], op_sources=[{"node": "cache/concat", "stack_id": 1}]
    )
    pipeline.publisher.publish(
        [pipeline.sealer.seal(ORIGIN, TOPIC_DEBUG_EVENTS, Payload(debug=sources))]
    )
    feed(pipeline, range(600), lambda n, _: n * MIB, every=600)
    assert re.fullmatch(
        r"The op cache/concat \(ConcatV2\) allocates .* at model.py:12: cache = concat\(cache, x\)",
        pipeline.value("SELECT cause FROM alerts"),
    )


def test_traces_that_show_nothing_are_said_to(pipeline):
    for n in (50, 100, 150):
        trace = Trace(
            step=make_step(n, n, id=n + 1), ops=[{"node": "a", "allocated_bytes": GIB + n}]
        )
        pipeline.send(pipeline.sealer.seal(ORIGIN, TOPIC_STEP_STATS, Payload(traces=[trace])))
    pipeline.restart_alerts()
    feed(pipeline, range(600), lambda n, _: n * MIB, every=600)
    assert "do not show what grew" in pipeline.value("SELECT summary FROM alerts")


def test_memory_limit_waits_longer_to_resolve_each_time(pipeline):
    feed(pipeline, range(700), lambda n, _: (n in (10, 300)) * 2800 * MIB)
    expected = [("memory_limit", "0", "resolved", *steps) for steps in ((10, 110), (300, 500))]
    assert pipeline.tuples(EPISODES) == replayed(pipeline) == expected
    lenient = {"j*": {"memory_limit": {"fraction": 0.99}}}
    assert replayed(pipeline, jobs=lenient) == []


def test_memory_regression_compares_with_earlier_runs_only(pipeline):
    for offset, (run, extra) in enumerate([("a", 0), ("b", 100), ("c", 600), ("d", 0)]):
        feed(
            pipeline,
            range(30),
            lambda n, _, e=extra: (n >= 7) * e * MIB,
            run=run,
            offset=offset * 99,
        )
    [alert] = pipeline.rows("FROM alerts")
    assert (alert["rule"], alert["run"], alert["fired_step"]) == ("memory_regression", "c", 7)
    assert alert["summary"].endswith("was 1.1 GiB, in b.")
    assert replayed(pipeline) == pipeline.tuples(EPISODES)


@pytest.mark.parametrize("restart", [False, True])
def test_latency_regression_is_pending_then_fires_then_resolves(pipeline, restart):
    def ms(n, _):
        return 30 if 200 <= n < 400 or n % 10 == 0 else 10

    feed(pipeline, range(230), ms=ms, every=230)
    assert pipeline.tuples("SELECT state, onset_step FROM alerts") == [("pending", 200)]
    feed(pipeline, range(230, 300), ms=ms)
    feed(pipeline, range(300, 600), ms=ms, every=100, restart=restart)
    expected = [("latency_regression", "0", "resolved", 259, 459)]
    assert pipeline.tuples(EPISODES) == replayed(pipeline) == expected


def test_restart_while_pending_does_not_make_slow_steps_the_usual(pipeline):
    def ms(n, _):
        return 30 if n >= 200 else 10

    feed(pipeline, range(240), ms=ms, every=240)
    feed(pipeline, range(240, 340), ms=ms, every=100, restart=True)
    assert pipeline.tuples("SELECT rule, state FROM alerts") == [("latency_regression", "firing")]


def test_steps_that_lengthen_during_warm_up_are_no_regression(pipeline):
    feed(pipeline, range(400), ms=lambda n, _: 8 + min(n, 120), every=400)
    assert pipeline.rows("FROM alerts") == []


def test_brief_slowness_leaves_no_row(pipeline):
    feed(pipeline, range(300), ms=lambda n, _: 30 if 200 <= n < 240 else 10, every=10)
    assert pipeline.rows("FROM alerts") == []


def test_straggler_is_the_slow_worker_alone(pipeline):
    feed(pipeline, range(200), ms=lambda n, worker: 25 if worker == "2" else 10, workers="012")
    expected = [("straggler", "2", "firing", 59, None)]
    assert pipeline.tuples(EPISODES) == replayed(pipeline) == expected


def test_traced_steps_are_neither_a_regression_nor_a_straggler(pipeline):
    traced = range(100, 300)

    def ms(n, worker):
        return 90 if n in traced and worker == "0" else 10

    feed(pipeline, range(400), ms=ms, workers="01", traced=traced)
    assert pipeline.rows("FROM alerts") == replayed(pipeline) == []


def beat(pipeline, seconds, status="STATUS_RUNNING"):
    heartbeat = Heartbeat(at_micros=round((START + seconds) * 1e6), status=status)
    pipeline.send(pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, Payload(heartbeat=heartbeat)))


def test_command_finds_a_hang_by_the_workers_own_heartbeats(pipeline):
    feed(pipeline, range(10))
    for seconds, expected in ((500, []), (700, [("stalled", "0", "firing", 9, None)])):
        beat(pipeline, seconds)
        pipeline.evaluate(at(seconds))
        assert pipeline.tuples(EPISODES) == expected
    feed(pipeline, [10], offset=800)
    expected = [("stalled", "0", "resolved", 9, 10)]
    assert pipeline.tuples(EPISODES) == replayed(pipeline) == expected


@pytest.mark.parametrize(
    ("status", "words"), [("FINISHED", "has finished"), ("STOPPED", "stopped"), ("FAILED", "died")]
)
def test_alert_ends_with_its_worker_and_keeps_the_figures_it_fired_with(pipeline, status, words):
    beat(pipeline, 0)
    feed(pipeline, range(900), lambda n, _: min(n, 400 + n // 8) * MIB)
    assert pipeline.value("SELECT bytes_per_step FROM alerts") < 0.9 * MIB
    beat(pipeline, 900, f"STATUS_{status}")
    pipeline.evaluate(at(900))
    [alert] = pipeline.rows("FROM alerts WHERE rule = 'memory_growth'")
    assert (alert["state"], alert["resolved_at"], alert["limit_at"]) == ("resolved", at(900), None)
    assert alert["bytes_per_step"] == pytest.approx(MIB, rel=0.1)
    assert words in alert["summary"]
    assert "limit" not in alert["summary"]
    firing = pipeline.tuples("SELECT rule FROM alerts WHERE state = 'firing'")
    assert firing == [("worker_died",)] * (status == "FAILED")
    assert replayed(pipeline) == pipeline.tuples(EPISODES)


def test_imported_alert_is_resolved_a_day_after_its_last_rows(pipeline):
    feed(pipeline, range(5), lambda *_: 2900 * MIB)
    for days, state in ((0.5, "firing"), (1.5, "resolved")):
        pipeline.evaluate(max(at(5), datetime.now(UTC)) + timedelta(days))
        assert pipeline.value("SELECT state FROM alerts") == state


def test_gradual_slowdown_is_a_regression(pipeline):
    feed(pipeline, range(12_000), ms=lambda n, _: 90 + 0.042 * n, every=4000)
    [(rule, _, state, fired, _)] = pipeline.tuples(EPISODES)
    assert (rule, state) == ("latency_regression", "firing")
    assert 1100 < fired < 3000


def test_step_times_that_rise_in_each_epoch_fire_at_most_once(pipeline):
    feed(pipeline, range(16_000), ms=lambda n, _: 90 + 0.1 * (n % 3000), every=4000)
    assert [row[2] for row in pipeline.tuples(EPISODES)] == ["resolved"]


@pytest.mark.parametrize(
    ("tags", "workers", "fires"),
    [({"batch": "8", "commit": "b"}, "0", True), ({"batch": "64"}, "0", False), ({}, "01", False)],
)
def test_memory_regression_compares_only_runs_that_are_alike(pipeline, tags, workers, fires):
    first = {"batch": "8", "commit": "a"}
    for run, begin, extra, status in (("a", 0, 0, "FINISHED"), ("b", 99, 600, "RUNNING")):
        names = "0" if run == "a" else workers
        for worker in names:
            heartbeat = Heartbeat(
                at_micros=round((START + begin) * 1e6),
                status=f"STATUS_{status}",
                tags=first if run == "a" else first | tags,
            )
            origin = Origin("job", run, worker)
            pipeline.send(pipeline.sealer.seal(origin, TOPIC_STEPS, Payload(heartbeat=heartbeat)))
        feed(pipeline, range(9), lambda *_, e=extra: e * MIB, None, names, run, offset=begin)
    assert pipeline.tuples("SELECT rule FROM alerts") == [("memory_regression",)] * fires


def test_sql_rule_may_mention_now_in_a_comment_and_choose_its_severity(pipeline):
    sql = "SELECT 'job' AS job -- $now is not needed"
    pipeline.restart_alerts(sql=[{"name": "own", "sql": sql, "severity": "critical"}])
    pipeline.evaluate()
    assert pipeline.tuples("SELECT rule, severity FROM alerts") == [("own", "critical")]


def test_documented_settings_and_sql_rule(pipeline, tmp_path):
    [text] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/alerts.md").read_text(), re.DOTALL)
    (tmp_path / "stepwatch.toml").write_text(text)
    rules = load().alerts
    assert [rules.for_job(job).memory_limit.fraction for job in ("a", "notebook-1")] == [0.85, 0.98]
    settings = tomllib.loads(text)["alerts"]
    pipeline.restart_alerts(**settings)
    pipeline.send_steps(
        [
            make_step(n, n, phase=2, duration_nanos=(300 if n == 200 else 1) * 10**6)
            for n in range(1000)
        ]
    )
    assert replayed(pipeline, **settings) == [("slow_serving", "0", "resolved", None, None)]
    [row] = backtest(pipeline.store, rules, "job", "slow_serving").to_pylist()
    assert (row["pending_at"], row["fired_at"], row["resolved_at"]) == (at(249), at(399), at(549))

    states = []
    for seconds in (210, 320, 340, 600):
        pipeline.evaluate(at(seconds))
        states.append(pipeline.value("SELECT state FROM alerts"))
    assert states == ["pending", "pending", "firing", "resolved"]


def test_failing_rules_are_visible_and_stop_no_other(pipeline, monkeypatch):
    rules = [{"name": "typo", "sql": "FROM stpes"}, {"name": "fine", "sql": "SELECT job FROM runs"}]
    pipeline.restart_alerts(sql=rules)
    monkeypatch.setattr(MemoryLimit, "feed", lambda *_: 1 / 0)
    feed(pipeline, range(600), lambda n, _: n * MIB, every=300)
    firing = "SELECT rule, run FROM alerts WHERE state = 'firing' ORDER BY ALL"
    assert pipeline.tuples(firing) == [
        ("fine", ""),
        ("memory_growth", "run"),
        ("rule_failed", "memory_limit"),
        ("rule_failed", "typo"),
    ]
    assert "stpes" in pipeline.value("SELECT summary FROM alerts WHERE run = 'typo'")
    pipeline.restart_alerts(memory_growth={"enabled": False})
    pipeline.alerts.drop_removed_rules(at(700))
    pipeline.evaluate(at(700))
    assert pipeline.tuples(firing) == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[alerts.memory_limit]\nfraction = 90", "alerts.memory_limit.fraction"),
        ("[alerts.memroy_limit]", "no setting named alerts.memroy_limit"),
        ("[alerts.jobs.a]\nstalled.second = 1", "jobs.a.stalled.second"),
        ("[[alerts.sql]]\nname = 'stalled'\nsql = 'x'", "same name"),
    ],
)
def test_wrong_settings_are_named_at_start(tmp_path, text, reason):
    (tmp_path / "stepwatch.toml").write_text(text)
    with pytest.raises(UsageError, match=reason):
        load()
