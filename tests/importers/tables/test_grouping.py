import random

import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.grouping import MOST_ALLOCATORS, MOST_SERIES
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.steps import make_payloads
from stepwatch.wire.times import YEAR_2000_MICROS
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN

NOON = 1_797_163_200_000_000
# From the importer that held whole tables in memory.
TIMED_IDS = [2623671122126531005, 1108117458033732799, 4368393541340492691]
UNTIMED_IDS = [1554298699101817520, 3425318641106878764]


def reading(step=None, second=None, allocator="host", peak=1, nanos=None, worker="0", since=NOON):
    micros = None if second is None else since + round(second * 1e6)
    names = ("job", "run", worker, PHASE_TRAIN)
    return Reading(0, *names, step, micros, allocator, peak, None, None, nanos, None, None)


def payloads(readings):
    numbered = (each._replace(line=line) for line, each in enumerate(readings, 2))
    return [payload for _, payload in make_payloads(numbered)]


def steps(readings):
    return [step for payload in payloads(readings) for step in payload.steps]


def samples(readings):
    return [sample for payload in payloads(readings) for sample in payload.samples]


def peaks(messages):
    return [{memory.allocator: memory.peak_bytes for memory in each.memory} for each in messages]


def test_ids_are_those_that_earlier_imports_stored():
    timed = [reading(7, 0), reading(7, 0, peak=2), reading(8, 1)]
    assert [step.id for step in steps(timed)] == TIMED_IDS
    assert [step.id for step in steps([reading(7), reading(7)])] == UNTIMED_IDS


@pytest.mark.parametrize("has_times", [False, True])
def test_allocators_listed_one_after_another_give_the_same_steps(has_times):
    # A restart repeats the numbers, and there are more steps than are held in memory at once.
    rows = [
        reading(n % 6_000, n + lag if has_times else None, allocator, n)
        for n in range(12_000)
        for allocator, lag in (("host", 0), ("cuda:0", 0.5))
    ]
    apart = steps(rows[::2] + rows[1::2])
    assert peaks(apart) == [{"host": n, "cuda:0": n} for n in range(12_000)]
    assert apart == steps(rows)


def test_order_of_rows_with_times_does_not_matter_and_repeats_add_nothing():
    rows = [reading(n % 50, n, peak=n, worker=str(n % 3)) for n in range(300)]
    shuffled = random.Random(1).sample(rows * 2, 600)
    assert {step.id: step for step in steps(shuffled)} == {step.id: step for step in steps(rows)}
    assert len(steps(shuffled)) == 300


def test_late_allocator_finds_its_step_among_many_with_one_number():
    rows = [reading(0, 60 * n, peak=n) for n in range(40)]
    late = [reading(0, 60 * 30 + 5, "cuda:0"), reading(0, 60 * 35 + 11, "cuda:0")]
    found = peaks(steps(rows + late))
    assert (found[30], found[35], found[36]) == (
        {"host": 30, "cuda:0": 1},
        {"host": 35},
        {"cuda:0": 1},
    )


def test_equal_samples_in_one_second_are_both_kept_and_ids_survive_growth():
    rows = [reading(None, second, card) for second in (0, 0, 1) for card in ("cuda:0", "cuda:1")]
    grown = samples(rows)
    assert peaks(grown) == [{"cuda:0": 1, "cuda:1": 1}] * 3
    assert len({sample.id for sample in grown}) == 3
    assert not any(sample.HasField("number") for sample in grown)
    assert [sample.id for sample in samples(rows[:3])] == [sample.id for sample in grown[:2]]
    assert steps(rows) == []


def test_durations_with_no_number_are_steps_of_their_own():
    rows = [reading(None, 0, nanos=5), reading(None, 0, None, None, 6), reading(None, 0, nanos=5)]
    found = steps(rows)
    assert [(s.HasField("number"), s.duration_nanos) for s in found] == [
        (False, n) for n in (5, 6, 5)
    ]
    assert len({step.id for step in found}) == 3


def test_only_times_since_the_start_are_marked_as_elapsed():
    def method(row):
        return samples([row])[0].memory[0].method

    assert method(reading(second=0, since=YEAR_2000_MICROS)) == "imported_elapsed"
    assert method(reading(second=0)) == method(reading()) == "imported"


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (lambda: [reading(1), reading(2, 0)], "line 2: the time is missing"),
        (lambda: [reading(None, 0), reading()], "line 3: the time is missing"),
        (
            lambda: (reading(1, worker=str(n)) for n in range(10**9)),
            f"line {MOST_SERIES + 2}: .*over 100,000 combinations",
        ),
        (
            lambda: (reading(1, allocator=str(n)) for n in range(10**9)),
            f"line {MOST_ALLOCATORS + 2}: step 1 has over 1,000 allocators",
        ),
    ],
)
def test_refusal_names_its_line(rows, reason):
    with pytest.raises(BadInputError, match=reason):
        payloads(rows())


def test_bad_last_row_comes_before_the_first_payload():
    def rows():
        yield from (reading(n, n) for n in range(10_001))
        raise BadInputError("the last line")

    with pytest.raises(BadInputError, match="the last line"):
        next(make_payloads(rows()))
