import itertools
import pickle

import numpy as np
import pytest

from benchmarks.growth import (
    RECORDINGS,
    draw_family,
    is_recording_right,
    is_right,
    judge,
    read_recordings,
)
from benchmarks.growth_families import FAMILIES
from benchmarks.memory_shapes import LEAKS, PATTERNS, draw_run, make_run
from stepwatch.alerts.growth.detector import Detector, feed

KIB, MIB, GIB = 2**10, 2**20, 2**30
YEAR = 365 * 86400
SECONDS, STEP, PEAK, HELD, LIMIT = range(5)
STEPS = np.arange(2000.0)


def as_rows(helds, limit=np.nan):
    """Half a second a step, with peaks 10 MiB above what is held."""
    steps = np.arange(float(len(helds)))
    return np.column_stack(np.broadcast_arrays(steps / 2, steps, helds + 10 * MIB, helds, limit))


def noise(count=2000):
    return np.random.default_rng(0).normal(0, MIB, count)


def feed_one(rows, detector=None, is_history=False):
    return [look for _, look in feed([detector or Detector()], rows, [0, len(rows)], is_history)]


def find_changes(looks):
    return [next(run) for _, run in itertools.groupby(looks, key=lambda look: look.state)]


def find_firings(looks):
    return [look for look in find_changes(looks) if look.state == "firing"]


@pytest.mark.parametrize("recording", read_recordings(RECORDINGS), ids=lambda each: each[1].name)
def test_recording_is_judged_right(recording):
    assert is_recording_right(*recording)


@pytest.mark.parametrize(
    "family", [each for each in FAMILIES if each.answer != "unknown"], ids=lambda each: each.name
)
def test_family_is_mostly_judged_right(family):
    runs = draw_family(family, range(5))
    assert sum(is_right(family.answer, run, judge(run)) for run in runs) >= 4


@pytest.mark.parametrize("pattern", PATTERNS)
def test_harmless_pattern_does_not_fire(pattern):
    for seed in range(5):
        assert not judge(make_run(np.random.default_rng(seed), None, [pattern])).fired


@pytest.mark.parametrize("under", [None, *PATTERNS[1:5]])
@pytest.mark.parametrize("leak", LEAKS)
def test_leak_fires_once_with_its_rate(leak, under):
    run = make_run(np.random.default_rng(1), leak, [under] if under else [])
    verdict = judge(run)
    assert is_right("caught", run, verdict)
    assert verdict.last.bytes_per_step == pytest.approx(run.bytes_per_step, rel=0.15)


@pytest.mark.parametrize("period", [15, 50, 81, 116, 150])
def test_sawtooth_fires_only_with_a_leak_under_it(period):
    sawtooth = 4 * GIB + GIB * (STEPS % period) / period + noise()
    assert not find_firings(feed_one(as_rows(sawtooth)))
    [firing] = find_firings(feed_one(as_rows(sawtooth + MIB / 4 * STEPS)))
    assert firing.growth.bytes_per_step == pytest.approx(MIB / 4, rel=0.15)


def test_nearer_limit_needs_less_evidence():
    helds = 4 * GIB + 10 * MIB * STEPS[:400] + noise(400)
    limits = 4.3 * GIB, 5 * GIB, 100 * GIB
    near, middling, far = (find_firings(feed_one(as_rows(helds, each)))[0].step for each in limits)
    assert near < 20 < middling < 60 < far


def test_steep_leak_in_an_old_calm_series_fires_at_once():
    leaked = 100 * MIB * np.maximum(np.arange(50_040) - 50_000, 0)
    [firing] = find_firings(feed_one(as_rows(4 * GIB + leaked + noise(50_040), 8 * GIB)))
    assert 50_000 < firing.step <= 50_020


def test_growth_explains_itself():
    rows = as_rows(4 * GIB + MIB * np.maximum(STEPS - 700, 0) + noise(), 16 * GIB)
    rows[99::100, PEAK] += GIB
    look = feed_one(rows)[-1]
    growth, grown = look.growth, (look.step - 700) * MIB
    assert growth.measure == "held"
    assert growth.onset_step == pytest.approx(700, abs=25)
    assert growth.onset_seconds == pytest.approx(350, abs=13)
    assert not growth.steps_have_restarted
    assert growth.bytes_per_step == pytest.approx(MIB, rel=0.02)
    assert growth.bytes_per_second == pytest.approx(2 * MIB, rel=0.02)
    assert growth.grown_bytes == pytest.approx(grown, rel=0.03)
    assert growth.level_bytes == pytest.approx(5 * GIB + 10 * MIB + grown, rel=0.01)
    assert growth.limit_bytes == 16 * GIB
    assert growth.approach_ratio == pytest.approx(1, abs=0.1)
    assert growth.slowest_share < MIB / growth.bytes_per_step < growth.fastest_share


@pytest.mark.parametrize(("column", "sign"), [(PEAK, 1), (LIMIT, -1)])
def test_room_shrinks_faster_when_the_peak_outgrows_held_memory_or_the_limit_falls(column, sign):
    rows = as_rows(4 * GIB + 4.8 * MIB * STEPS + noise(), 64 * GIB)
    rows[:, column] += sign * 1.2 * MIB * STEPS
    growth = feed_one(rows)[-1].growth
    assert growth.bytes_per_step == pytest.approx(4.8 * MIB, rel=0.02)
    assert growth.approach_ratio == pytest.approx(1.25, rel=0.02)


def test_first_step_spike_is_not_the_level():
    rows = as_rows(4 * GIB + MIB * STEPS[:300])
    rows[0, PEAK] += 2 * GIB
    assert feed_one(rows)[-1].growth.level_bytes == pytest.approx(4 * GIB + 310 * MIB, rel=0.01)


def test_trivial_creep_is_not_even_pending():
    assert feed_one(as_rows(20 * MIB + 400 * STEPS)) == []


def test_resolves_when_growth_levels_off():
    changes = find_changes(feed_one(as_rows(GIB + MIB * np.minimum(STEPS, 600) + noise())))
    assert [look.state for look in changes[-2:]] == ["firing", "quiet"]
    assert 600 < changes[-1].step < 900
    assert changes[-1].growth is None


def test_cycle_resolves_at_its_first_drop_and_fires_again_only_for_a_leak():
    steps = np.arange(6000.0)
    cycle = GIB + MIB * (steps % 500) + noise(6000)
    *_, firing, resolved = find_changes(feed_one(as_rows(cycle)))
    assert (firing.state, resolved.state) == ("firing", "quiet")
    assert firing.step < 500 <= resolved.step < 540
    leaking = find_firings(feed_one(as_rows(cycle + MIB * np.maximum(steps - 3000, 0))))
    assert 3000 < leaking[1].step < 4000


@pytest.mark.parametrize(
    "leaked",
    [100 * MIB * (STEPS // 200), MIB * np.minimum(STEPS, 400) + MIB / 4 * STEPS],
    ids=["stairs", "slowing"],
)
def test_lasting_leak_does_not_flap(leaked):
    looks = feed_one(as_rows(GIB + leaked + noise()))
    assert len(find_firings(looks)) == 1
    assert looks[-1].state == "firing"


@pytest.mark.parametrize("epoch", [220, 300, 380])
def test_leak_that_is_partly_freed_fires_once(epoch):
    epochs, within = np.divmod(np.arange(8 * epoch), epoch)
    looks = feed_one(as_rows(4 * GIB + MIB * (0.4 * epoch * epochs + within) + noise(8 * epoch)))
    assert len(find_firings(looks)) == 1
    assert looks[-1].state == "firing"


def test_resolves_when_a_partial_fall_is_not_made_up():
    changes = find_changes(
        feed_one(as_rows(GIB + MIB * np.where(STEPS < 400, STEPS, 250) + noise()))
    )
    assert [look.state for look in changes[-2:]] == ["firing", "quiet"]
    assert changes[-1].step < 900


def test_three_changes_of_level_are_not_a_line():
    levels = np.searchsorted([250, 500, 750], STEPS)
    assert not find_firings(feed_one(as_rows(4 * GIB + 100 * MIB * levels + noise())))


def test_leak_that_reached_the_limit_is_reported_again_after_a_restart():
    rows = as_rows(GIB + 10 * MIB * (STEPS[:600] % 300) + noise(600), 4 * GIB)
    rows[:, STEP] %= 300
    first, second = find_firings(feed_one(rows))
    assert first.seconds < 150 < second.seconds < 250


@pytest.mark.parametrize("seed", range(6))
def test_changes_do_not_depend_on_how_calls_are_cut(seed):
    random = np.random.default_rng(seed)
    rows = draw_run(seed, leaks=True).rows
    rows[:, 1:][random.random((len(rows), 4)) < 0.02] = np.nan
    detector, looks = Detector(), []
    for part in np.split(rows, np.sort(random.integers(0, len(rows), 200))):
        looks += feed_one(part, detector)
        detector = pickle.loads(pickle.dumps(detector))
    assert find_firings(looks)
    assert find_changes(looks) == find_changes(feed_one(rows))


def test_each_series_of_a_call_gets_its_own_rows():
    calm, leaking = as_rows(GIB + noise()), as_rows(GIB + MIB * STEPS + noise())
    rows = np.concatenate((calm, leaking, calm[:5]))
    found = feed([Detector() for _ in range(5)], rows, [0, 2000, 2000, 4000, 4005, 4005])
    assert found == [(2, look) for look in feed_one(leaking)] != []


@pytest.mark.parametrize(("rate", "state"), [(MIB, "firing"), (0, "quiet")])
def test_open_alert_is_kept_or_resolved_after_history(rate, state):
    rows, detector = as_rows(GIB + rate * STEPS + noise()), Detector(is_firing=True)
    assert feed_one(rows[:1000], detector, is_history=True) == []
    assert [look.state for look in feed_one(rows[1000:1010], detector)] == [state]


def test_open_alert_is_kept_between_irregular_bursts():
    leaked = 100 * MIB * np.searchsorted([100, 150, 700], STEPS)
    rows, detector = as_rows(GIB + leaked + noise()), Detector(is_firing=True)
    feed_one(rows[:900], detector, is_history=True)
    assert {look.state for look in feed_one(rows[900:1000], detector)} == {"firing"}


def test_leak_is_found_after_step_numbers_stop_advancing():
    rows = as_rows(GIB + MIB * np.maximum(STEPS - 1000, 0) + noise())
    rows[:, STEP] = np.minimum(STEPS, 500)
    [firing] = find_firings(feed_one(rows))
    assert firing.growth.bytes_per_second == pytest.approx(2 * MIB, rel=0.15)


@pytest.mark.parametrize(("unknown", "measure"), [(PEAK, "held"), (HELD, "peak")])
def test_either_measure_is_enough(unknown, measure):
    rows = as_rows(GIB + MIB * STEPS)
    rows[:, unknown] = np.nan
    look = feed_one(rows)[-1]
    assert look.growth.measure == measure
    assert look.growth.level_bytes == pytest.approx(GIB + look.step * MIB, rel=0.01)


def test_unknown_sizes_are_quiet():
    assert feed_one(np.full((2000, 5), np.nan)) == []
    assert feed_one(as_rows(np.where(STEPS < 500, np.nan, GIB + noise()))) == []


@pytest.mark.parametrize(
    ("steps", "bytes_per_step"),
    [
        (STEPS * np.nan, None),
        (STEPS * 0, None),
        (STEPS % 100, MIB),
        (STEPS // 2, 2 * MIB),
        (STEPS // 20, 20 * MIB),
        (STEPS * 10, MIB / 10),
        (STEPS + 1 - 2 * (STEPS % 2), MIB),
    ],
    ids=[
        "unknown",
        "constant",
        "per epoch",
        "repeated",
        "often repeated",
        "sparse",
        "out of order",
    ],
)
def test_rate_follows_the_step_numbers(steps, bytes_per_step):
    rows = as_rows(GIB + MIB * STEPS)
    rows[:, STEP] = steps
    growth = feed_one(rows)[-1].growth
    assert growth.bytes_per_step == (bytes_per_step and pytest.approx(bytes_per_step, rel=0.02))
    assert growth.bytes_per_second == pytest.approx(2 * MIB, rel=0.02)


def test_growth_says_when_step_numbers_have_restarted():
    rows = as_rows(GIB + MIB * STEPS)
    rows[:, STEP] %= 60
    assert feed_one(rows)[-1].growth.steps_have_restarted


@pytest.mark.parametrize("has_steps", [True, False])
def test_times_that_stand_still_give_no_rate_per_second(has_steps):
    rows = as_rows(GIB + MIB * STEPS)
    rows[:, SECONDS], rows[:, STEP] = 7, STEPS if has_steps else np.nan
    assert feed_one(rows)[-1].growth.bytes_per_second is None


@pytest.mark.parametrize("error", [YEAR, -YEAR])
def test_one_wrong_date_blinds_nothing(error):
    for at in [*range(20), 100, 127, 128]:
        rows = as_rows(GIB + MIB * STEPS[:300])
        rows[:, STEP] = np.nan
        rows[at, SECONDS] += error
        [firing] = find_firings(feed_one(rows))
        assert 0 < firing.seconds < 120
        assert 0 <= firing.growth.onset_seconds < 20
        assert firing.growth.bytes_per_second == pytest.approx(2 * MIB, rel=0.05)


@pytest.mark.parametrize(
    ("count", "rate", "remark"),
    [
        (0, 0, "too_short"),
        (50, 0, "too_short"),
        (10, 50 * MIB, "rises_but_too_short"),
        (150, MIB, "rises_but_too_short"),
        (500, 0, None),
    ],
)
def test_remark_says_why_a_series_could_not_be_judged(count, rate, remark):
    detector = Detector()
    feed_one(as_rows(GIB + rate * STEPS[:count] + noise(count)), detector)
    assert detector.remark() == remark


def test_state_is_bounded():
    detector = Detector()
    feed_one(as_rows(GIB + noise(1_000_000)), detector, is_history=True)
    assert len(pickle.dumps(detector)) < 8 * KIB
