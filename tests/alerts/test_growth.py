import itertools
import pickle

import numpy as np
import pytest

from benchmarks.growth import RECORDINGS, is_right, judge_growth, read_recordings
from benchmarks.memory_shapes import LEAKS, PATTERNS, draw_run, make_run
from stepwatch.alerts.growth.history import History, summarise
from stepwatch.alerts.growth.tracker import GrowthTracker

KIB, MIB, GIB = 2**10, 2**20, 2**30
STEPS = np.arange(2000.0)


def as_columns(sizes, steps=None):
    """Half a second a point, with peaks 10 MiB above what is held."""
    counted = np.arange(float(len(sizes)))
    return [counted if steps is None else steps, counted / 2, sizes + 10 * MIB, sizes.copy()]


def wobble(count=2000):
    return np.random.default_rng(0).normal(0, MIB, count)


def feed(columns, tracker=None):
    return (tracker or GrowthTracker()).feed(*columns)


def find_changes(looks):
    return [next(run) for _, run in itertools.groupby(looks, key=lambda look: look.state)]


def find_firings(looks):
    return [look for look in find_changes(looks) if look.state == "firing"]


@pytest.mark.parametrize("run", read_recordings(RECORDINGS), ids=lambda run: run.name)
def test_recording_is_judged_right(run):
    assert is_right(run, judge_growth(run))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_harmless_pattern_never_fires(pattern):
    for seed in range(5):
        assert not judge_growth(make_run(np.random.default_rng(seed), None, [pattern])).fired


@pytest.mark.parametrize("under", [None, *PATTERNS[:5]])
@pytest.mark.parametrize("leak", LEAKS)
def test_leak_fires_once_with_its_rate(leak, under):
    run = make_run(np.random.default_rng(1), leak, [under] if under else [])
    verdict = judge_growth(run)
    assert is_right(run, verdict)
    assert verdict.last_rate == pytest.approx(run.bytes_per_step, rel=0.15)


@pytest.mark.parametrize("period", [15, 50, 81, 116, 150])
def test_sawtooth_fires_only_with_a_leak_under_it(period):
    teeth = 4 * GIB + GIB * (STEPS % period) / period + wobble()
    assert not find_firings(feed(as_columns(teeth)))
    [firing] = find_firings(feed(as_columns(teeth + MIB / 4 * STEPS)))
    assert firing.growth.bytes_per_step == pytest.approx(MIB / 4, rel=0.15)


def test_leak_smaller_than_one_tooth_fires_within_300_steps_though_drops_are_irregular():
    drops = np.cumsum([0, 70, 55, 90, 40, 85, 60])
    phases = STEPS[:400] - drops[drops.searchsorted(STEPS[:400], "right") - 1]
    teeth = 4 * GIB + 10 * MIB * phases + wobble(400)
    assert not find_firings(feed(as_columns(teeth)))
    [firing] = find_firings(feed(as_columns(teeth + MIB / 4 * STEPS[:400])))
    assert firing.step <= 300
    assert firing.growth.bytes_per_step == pytest.approx(MIB / 4, rel=0.15)


@pytest.mark.parametrize("rises", [(610, 830), (480, 700), (530, 640)])
def test_two_rises_on_a_cache_never_fire(rises):
    cache = 1.1 * GIB * (1 - np.exp(-STEPS / 140))
    levels = 280 * MIB * np.searchsorted(rises, STEPS)
    assert not find_firings(feed(as_columns(4 * GIB + cache + levels + 8 * wobble())))


def test_first_rate_leaves_out_a_cache_that_is_still_filling():
    cache = GIB * (1 - np.exp(-STEPS / 200))
    [firing] = find_firings(feed(as_columns(4 * GIB + cache + MIB / 4 * STEPS + 4 * wobble())))
    assert firing.growth.bytes_per_step == pytest.approx(MIB / 4, rel=0.15)


def test_fast_leak_in_a_small_process_fires_within_300_steps():
    [firing] = find_firings(feed(as_columns(41 * MIB + 128 * KIB * STEPS)))
    assert firing.step <= 300


def test_growth_explains_itself():
    columns = as_columns(4 * GIB + MIB * np.maximum(STEPS - 700, 0) + wobble())
    columns[2][99::100] += GIB
    growth = feed(columns)[-1].growth
    assert growth.onset_step == pytest.approx(700, abs=15)
    assert growth.onset_seconds == pytest.approx(350, abs=8)
    assert growth.bytes_per_step == pytest.approx(MIB, rel=0.02)
    assert growth.bytes_per_second == pytest.approx(2 * MIB, rel=0.02)
    assert growth.grown_bytes == pytest.approx(1300 * MIB, rel=0.03)
    assert growth.level_bytes == pytest.approx(5 * GIB + 1310 * MIB, rel=0.01)
    assert growth.slowest_share < MIB / growth.bytes_per_step < growth.fastest_share


def test_first_step_spike_is_not_the_level():
    columns = as_columns(4 * GIB + MIB * STEPS[:300])
    columns[2][0] += 2 * GIB
    assert feed(columns)[-1].growth.level_bytes == pytest.approx(4 * GIB + 310 * MIB, rel=0.01)


def test_trivial_creep_is_not_even_suspected():
    assert feed(as_columns(20 * MIB + 400 * STEPS)) == []


def test_resolves_when_growth_stops():
    changes = find_changes(feed(as_columns(GIB + MIB * np.minimum(STEPS, 600) + wobble())))
    assert [look.state for look in changes[-2:]] == ["firing", "quiet"]
    assert 600 < changes[-1].step < 900
    assert changes[-1].growth is None


@pytest.mark.parametrize(
    "leaked",
    [
        100 * MIB * (STEPS // 200),
        MIB * np.minimum(STEPS, 400) + MIB / 15 * STEPS,
        MIB * (STEPS % 700),
    ],
    ids=["stairs", "slowing", "restarting"],
)
def test_lasting_leak_does_not_flap(leaked):
    looks = feed(as_columns(GIB + leaked + wobble()))
    assert len(find_firings(looks)) == 1
    assert looks[-1].state == "firing"


@pytest.mark.parametrize("seed", range(8))
def test_changes_do_not_depend_on_how_calls_are_cut(seed):
    columns = np.array(draw_run(seed, leaks=True).columns)
    random = np.random.default_rng(seed)
    columns[random.random(columns.shape) < 0.02] = np.nan
    cuts = np.sort(random.integers(0, columns.shape[1], 200))
    tracker = GrowthTracker()
    looks = [look for part in np.split(columns, cuts, axis=1) for look in feed(part, tracker)]
    assert find_changes(looks) == find_changes(feed(columns))


def test_primed_tracker_judges_as_a_fed_one_does():
    columns = np.array(as_columns(GIB + MIB * np.maximum(STEPS - 1200, 0) + wobble()))
    tracker = GrowthTracker()
    tracker.prime(*columns[:, :1237])
    assert feed(columns[:, 1237:], tracker) == feed(columns)


@pytest.mark.parametrize(("rate", "states"), [(MIB, ["firing"]), (0, ["quiet"])])
def test_open_alert_is_kept_or_resolved_after_a_restart(rate, states):
    columns = np.array(as_columns(GIB + rate * STEPS + wobble()))
    tracker = GrowthTracker(firing=True)
    tracker.prime(*columns[:, :1000])
    assert [look.state for look in feed(columns[:, 1000:], tracker)] == states


@pytest.mark.parametrize(("unknown", "measure"), [(2, "held"), (3, "peak")])
def test_either_measure_is_enough(unknown, measure):
    columns = as_columns(GIB + MIB * STEPS)
    columns[unknown][:] = np.nan
    growth = feed(columns)[-1].growth
    assert growth.measure == measure
    assert growth.level_bytes == pytest.approx(GIB + 2000 * MIB, rel=0.01)


def test_unknown_sizes_are_quiet():
    assert feed(np.full((4, 2000), np.nan)) == []
    late = np.where(STEPS < 500, np.nan, GIB + wobble())
    assert feed(as_columns(late)) == []


@pytest.mark.parametrize(
    ("steps", "points_per_step"),
    [(STEPS * np.nan, 1), (STEPS * 0, 1), (STEPS % 100, 1), (STEPS // 2, 2), (STEPS * 10, 0.1)],
    ids=["unknown", "constant", "per epoch", "repeated", "sparse"],
)
def test_rate_follows_the_step_numbers(steps, points_per_step):
    growth = feed(as_columns(GIB + MIB * STEPS, steps))[-1].growth
    assert growth.bytes_per_step == pytest.approx(MIB * points_per_step, rel=0.02)


def test_times_that_stand_still_give_no_rate_per_second():
    columns = as_columns(GIB + MIB * STEPS)
    columns[1][:] = 7
    assert feed(columns)[-1].growth.bytes_per_second is None


def test_state_is_bounded():
    tracker = GrowthTracker()
    tracker.prime(*as_columns(GIB + wobble(1_000_000)))
    assert len(pickle.dumps(tracker)) < 8 * KIB


def test_packing_a_history_loses_nothing():
    random, plain, packed = np.random.default_rng(0), History(), History()
    for buckets in (1, 2, 1, 11, 70, 300, 1, 20_000, 3):
        new = summarise(random.normal(0, GIB, (6, 5 * buckets)))
        for history in (plain, packed):
            history.extend(new)
            history.pass_on_teeth()
        packed.pack()
        for ours, theirs in zip(packed.scales, plain.scales, strict=True):
            assert ours.garbage == theirs.garbage
            np.testing.assert_array_equal(ours.times, theirs.times, strict=True)
            np.testing.assert_array_equal(ours.sizes, theirs.sizes, strict=True)
        packed.pack()


def draw_varied():
    """Every pattern and leak. Some have gaps, one restarts, and one's steps thin out."""
    random = np.random.default_rng(0)
    runs = [make_run(random, None, [pattern]) for pattern in PATTERNS]
    runs += [make_run(random, leak, []) for leak in LEAKS]
    fleet = [np.array(run.columns)[:, :2000] for run in runs]
    for columns in fleet[::3]:
        columns[random.random(columns.shape) < 0.02] = np.nan
    fleet[1][0] %= 700
    return [*fleet, np.array(as_columns(GIB + wobble(), STEPS + 9 * np.maximum(STEPS - 900, 0)))]


def draw_creeping():
    """Leaks so slow that only the coarse scales show them, bare and under teeth."""
    steps = np.arange(9000.0)
    sizes = [
        GIB + rate * steps + tooth * (steps % 50) for rate in (1500, 2000) for tooth in (0, MIB)
    ]
    return [np.array(as_columns(each)) for each in sizes]


@pytest.mark.parametrize(
    ("draw", "cut"),
    [(draw_varied, 10), (draw_varied, 37), (draw_varied, 500), (draw_creeping, 170)],
)
def test_series_that_rest_together_are_judged_as_each_is_alone(draw, cut, monkeypatch):
    fleet, stacked, stack = draw(), [], History.stack
    monkeypatch.setattr(History, "stack", lambda alike: stacked.append(len(alike)) or stack(alike))
    together, alone = ([GrowthTracker() for _ in fleet] for _ in range(2))
    found = []
    for start in range(0, fleet[0].shape[1], cut):
        pieces = [columns[:, start : start + cut] for columns in fleet]
        for tracker, piece in zip(together, pieces, strict=True):
            tracker.hold(*piece)
        GrowthTracker.rest_together(together)
        for ours, theirs, piece in zip(together, alone, pieces, strict=True):
            found += (looks := ours.judge())
            assert looks == theirs.feed(*piece)
            assert ours.count_points_to_look() == theirs.count_points_to_look()
    for ours, theirs in zip(together, alone, strict=True):
        assert ours._history.scales[-1].garbage == theirs._history.scales[-1].garbage
    assert find_firings(found)
    assert max(stacked) > len(fleet) / 3
