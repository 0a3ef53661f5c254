import threading
import time
import weakref

import pytest

import stepwatch

STEPS = "SELECT phase, step FROM steps ORDER BY step_id"


def slowly(count, seconds):
    for number in range(count):
        time.sleep(seconds)
        yield number


def test_steps_and_gaps_add_up_to_the_loop(stored):
    ends = []
    with stepwatch.init("job") as run:
        for _ in run.iterate(slowly(5, 0.03)):
            time.sleep(0.01)
        ends.append(time.time())
    rows = stored("SELECT epoch(started_at), duration_ms, gap_ms FROM steps ORDER BY step")
    assert rows[0][2] is None
    assert all(duration >= 10 and gap >= 30 for _, duration, gap in rows[1:])
    whole = sum(duration + (gap or 0) for _, duration, gap in rows) / 1000
    assert 0.17 <= whole <= ends[0] - rows[0][0]


def test_steps_that_overlap_have_no_gap(stored):
    def other():
        with run.step("infer"):
            pass

    with stepwatch.init("job") as run:
        for number in range(3):
            with run.step():
                if number == 1:
                    thread = threading.Thread(target=other)
                    thread.start()
                    thread.join()
    assert stored("SELECT phase, gap_ms IS NULL FROM steps ORDER BY step_id") == [
        ("train", True),
        ("train", False),
        ("infer", True),
        ("train", False),
    ]


def test_loop_has_a_length_and_counts_on_from_its_start(stored):
    with stepwatch.init("job") as run:
        loop = run.iterate("ab", start=40)
        assert (len(loop), list(loop), list(loop)) == (2, ["a", "b"], ["a", "b"])
        assert list(run.iterate(iter("c"))) == ["c"]
    assert stored(STEPS) == [("train", number) for number in range(40, 45)]


def test_break_and_exception_end_the_step(stored):
    def fail():
        for _ in run.iterate(range(9)):
            raise KeyError

    with stepwatch.init("job") as run:
        for _ in run.iterate(range(9)):
            break
        with pytest.raises(KeyError):
            fail()
        with run.step():
            pass
    assert stored("SELECT step, gap_ms IS NULL FROM steps ORDER BY step") == [
        (0, True),
        (1, False),
        (2, False),
    ]


def test_evaluation_inside_a_pass_is_not_part_of_its_step(stored):
    with stepwatch.init("job") as run:
        for number in run.iterate(range(2)):
            if number == 0:
                for _ in run.iterate(range(2), phase="eval"):
                    run.log(loss=2)
                run.log(accuracy=0.5)
    assert stored(STEPS) == [("train", 0), ("infer", 0), ("infer", 1), ("train", 1)]
    assert stored("SELECT count(gap_ms) FROM steps") == [(3,)]
    assert stored("SELECT name, phase, step FROM metrics ORDER BY ALL") == [
        ("accuracy", "train", 0),
        ("loss", "infer", 0),
        ("loss", "infer", 1),
    ]


def test_loop_over_epochs_adds_no_steps(stored):
    with stepwatch.init("job") as run:
        for _ in run.iterate(range(2)):
            for _ in run.iterate(range(2)):
                pass
    assert stored(STEPS) == [("train", number) for number in range(4)]


def test_loop_keeps_no_batch(stored):
    class Batch:
        pass

    with stepwatch.init("job") as run:
        for batch in run.iterate(Batch() for _ in range(2)):
            alive = weakref.ref(batch)
            del batch
            assert alive() is None
