"""The saved state: a restart reads little and changes no alert, and a bad cache does no harm."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts import arrivals, points, state_file
from stepwatch.alerts.arrivals import ReadLimits
from stepwatch.alerts.evaluator import Evaluator
from stepwatch.alerts.live import SAVE_EVERY_SECONDS, LiveAlerts
from stepwatch.alerts.state_file import FILE_NAME, StateFile
from stepwatch.server.schedule import Schedule
from stepwatch.settings import load
from stepwatch.wire.envelope import Origin
from tests.alerts.rules.test_rules import EPISODES, MIB, START, at, feed, replayed
from tests.support.pipeline import Pipeline, make_step

MARKED = "SELECT count(*) FROM internal.waiting_workers"


@pytest.fixture
def steps_read(monkeypatch):
    """The step numbers that passes have read from the store."""
    numbers = set()

    def spy(*arguments, **options):
        for batch in points.read_batches(*arguments, **options):
            numbers.update(batch.memory.rows[:, 1].tolist())
            yield batch

    monkeypatch.setattr(arrivals, "read_batches", spy)
    return numbers


def cache(pipeline):
    return pipeline.store.folder / FILE_NAME


def troubled(pipeline, numbers):
    """Worker 0 leaks and stops, 1 nears its limit twice, and 2 is slow for a while."""

    def size(n, worker):
        return {"0": min(n, 500), "1": (n in (420, 850)) * 2800, "2": 0}[worker] * MIB

    def ms(n, worker):
        return 30 if worker == "2" and 380 <= n < 700 else 10

    feed(pipeline, numbers, size, ms, workers="012", every=200)


@pytest.mark.parametrize(("saved", "killed"), [(400, 400), (200, 600), (400, 1000), (0, 900)])
def test_alerts_after_a_kill_are_those_of_no_restart(pipeline, tmp_path, saved, killed):
    with closing(Pipeline(tmp_path / "unbroken")) as unbroken:
        troubled(unbroken, range(1600))
        expected = unbroken.rows("FROM alerts ORDER BY ALL")
    assert [alert["state"] for alert in expected] == ["resolved"] * 5

    feed(pipeline, range(1), run="bystander")
    troubled(pipeline, range(saved))
    pipeline.alerts.save()
    troubled(pipeline, range(saved, killed))
    pipeline.restart_alerts()
    troubled(pipeline, range(killed, 1600))
    assert pipeline.rows("FROM alerts ORDER BY ALL") == expected


def test_open_alerts_go_on_and_resolve_once_though_all_state_is_lost(pipeline):
    troubled(pipeline, range(600))
    fired = pipeline.tuples("SELECT rule, worker, fired_step FROM alerts ORDER BY ALL")
    pipeline.restart_alerts()
    troubled(pipeline, range(600, 1600))
    after = pipeline.tuples(EPISODES)
    assert [(rule, worker, step) for rule, worker, _, step, _ in after if step < 600] == fired
    assert [row[2] for row in after] == ["resolved"] * 5


def test_straggler_resolves_though_the_replay_would_not_have_fired(pipeline):
    def ms(n, worker):
        return 30 if worker == "1" and 20 <= n < 200 else 10

    feed(pipeline, range(20), workers="01")
    pipeline.alerts.save()
    feed(pipeline, range(20, 200), ms=ms, workers="01", every=180)
    assert pipeline.tuples(EPISODES) == [("straggler", "1", "firing", 79, None)]
    with pipeline.store.transaction() as db:
        db.execute("DELETE FROM internal.steps WHERE step BETWEEN 20 AND 199")
    pipeline.restart_alerts()
    feed(pipeline, range(200, 300), ms=ms, workers="01")
    assert pipeline.tuples(EPISODES) == [("straggler", "1", "resolved", 79, 219)]


def test_restart_reads_only_the_steps_since_the_periodic_save(pipeline, steps_read):
    seconds = [0]
    pipeline.alerts = LiveAlerts(pipeline.store, AlertSettings(), lambda: seconds[0])
    feed(pipeline, range(100))
    assert not cache(pipeline).exists()
    seconds[0] = SAVE_EVERY_SECONDS
    feed(pipeline, range(100, 200))
    steps_read.clear()
    feed(pipeline, range(200, 210), restart=True)
    assert steps_read == set(range(150, 210))


def test_slow_save_comes_less_often(pipeline, monkeypatch):
    seconds, saved_at = [0], []

    def write_slowly(file, pieces):
        saved_at.append(seconds[0])
        seconds[0] += 10

    monkeypatch.setattr(StateFile, "write", write_slowly)
    pipeline.alerts = LiveAlerts(pipeline.store, AlertSettings(), lambda: seconds[0])
    for step, seconds[0] in enumerate((120, 300, 620, 630)):
        feed(pipeline, [step])
    assert saved_at == [120, 630]


def test_server_saves_when_it_stops(pipeline):
    pipeline.send_steps([make_step(peak_bytes=MIB)])
    schedule = Schedule(pipeline.store, load())
    with schedule.running():
        schedule.run_now()
        empty_bytes = cache(pipeline).stat().st_size
    assert cache(pipeline).stat().st_size > empty_bytes


@pytest.mark.parametrize("fault", ["cut", "unended", "flipped", "code", "settings", "store"])
def test_unusable_cache_is_dropped_and_history_read(
    pipeline, tmp_path, monkeypatch, steps_read, fault
):
    feed(pipeline, range(100))
    pipeline.alerts.save()
    content = cache(pipeline).read_bytes()
    if fault == "code":
        monkeypatch.setattr(state_file, "code_digest", lambda: "other")
    elif fault == "store":
        with closing(Pipeline(tmp_path / "other")) as other:
            feed(other, range(100))
            other.alerts.save()
            content = cache(other).read_bytes()
    damaged = {
        "cut": content[:500],
        "unended": content[:-12],
        "flipped": content[:900] + bytes([content[900] ^ 1]) + content[901:],
    }
    cache(pipeline).write_bytes(damaged.get(fault, content))
    pipeline.restart_alerts(**({"straggler": {"ratio": 2}} if fault == "settings" else {}))
    steps_read.clear()
    feed(pipeline, range(100, 110))
    assert steps_read == set(range(110))
    assert not cache(pipeline).exists()


@pytest.mark.parametrize("resumed", [100, 250], ids=["steps come again", "steps are lost"])
def test_cache_ahead_of_a_restored_backup_hides_no_alert(tmp_path, resumed):
    def size(n, _):
        return (n >= 150) * 2800 * MIB

    with closing(Pipeline(tmp_path / "live")) as live:
        feed(live, range(100), size)
    shutil.copytree(tmp_path / "live", tmp_path / "backup")
    with closing(Pipeline(tmp_path / "live")) as live:
        feed(live, range(100, 200), size)
        live.alerts.save()
    shutil.copy(cache(live), tmp_path / "backup")
    with closing(Pipeline(tmp_path / "backup")) as restored:
        feed(restored, range(resumed, 300), size)
        fired = restored.tuples("SELECT fired_step FROM alerts WHERE rule = 'memory_limit'")
    assert fired == [(max(resumed, 150),)]


def test_loading_builds_only_state(tmp_path):
    class Stranger:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    file = StateFile(tmp_path, AlertSettings(), "store")
    file.write([np.eye(3, dtype=np.float32)[:, 1:], np.float64(START)])
    array, number = file.read()
    assert (array.tolist(), array.dtype, number) == ([[0, 0], [1, 0], [0, 1]], np.float32, START)
    for piece in (Stranger(), np.array([None]), arrivals.Arrivals, LiveAlerts.run):
        file.write([1, piece])
        assert file.read() == []
    assert not (tmp_path / "made").exists()


def test_failed_save_keeps_the_earlier_file(tmp_path, caplog):
    def filling_disk():
        yield 2
        raise OSError("No space left on device")

    file = StateFile(tmp_path, AlertSettings(), "store")
    file.write([1])
    file.write(filling_disk())
    assert file.read() == [1]
    assert [path.name for path in tmp_path.glob("alerts.*")] == [FILE_NAME]
    assert "No space left" in caplog.text


def test_unknown_series_wait_their_turn_and_followed_ones_do_not(pipeline, monkeypatch):
    pipeline.restart_alerts(limits=ReadLimits(adopted_at_once=1, adopting_seconds=0))
    feed(pipeline, range(5), workers="9")
    for worker in "0123":
        pipeline.send_steps([make_step(0, 7, MIB)], Origin("a", worker, worker))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "evaluate", lambda _: None)
        feed(pipeline, range(5, 10), lambda *_: 2800 * MIB, workers="89")

    assert pipeline.alerts.run_pass(at(10)) == pipeline.value(MARKED) == 4
    assert pipeline.tuples("SELECT worker FROM alerts") == [("9",)]
    pipeline.evaluate(at(10))
    assert pipeline.value(MARKED) == 0
    assert pipeline.tuples(EPISODES) == [("memory_limit", w, "firing", 5, None) for w in "89"]


def test_history_and_news_are_read_in_bounded_pieces_with_the_same_alerts(
    pipeline, tmp_path, monkeypatch
):
    with closing(Pipeline(tmp_path / "whole")) as whole:
        troubled(whole, range(1600))
        expected = whole.tuples(EPISODES)
    limits = ReadLimits(rows_at_once=200)
    pipeline.restart_alerts(limits=limits)
    sizes, feed_rules = [], Evaluator.feed

    def spy(evaluator, db, now, episodes, batch, *rest):
        sizes.append(len(batch.memory.rows) + len(batch.durations.rows))
        feed_rules(evaluator, db, now, episodes, batch, *rest)

    monkeypatch.setattr(Evaluator, "feed", spy)
    troubled(pipeline, range(1600))
    assert pipeline.tuples(EPISODES) == expected
    pipeline.restart_alerts(limits=limits)
    troubled(pipeline, range(1600, 1601))
    assert pipeline.tuples(EPISODES) == expected
    assert 150 < max(sizes) <= 206
    assert replayed(pipeline) == expected


def test_only_the_latest_of_a_long_history_is_read_back(pipeline, steps_read):
    feed(pipeline, range(1000), every=1000)
    steps_read.clear()
    pipeline.restart_alerts(limits=ReadLimits(history_rows=100))
    feed(pipeline, [1000])
    assert steps_read == set(range(900, 1001))
