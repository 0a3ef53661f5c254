import json
from contextlib import closing

from stepwatch.reports.attempts import find_attempts
from stepwatch.reports.runs import find_run
from tests.support.fleet_history import make_loop
from tests.support.history import START
from tests.support.pipeline import Pipeline
from tests.support.troubled_runs import beat, preempted, seal


def attempts(query, run, top=10):
    return [
        (
            *(each.number, each.run, each.status, each.first_step, each.last_step),
            *((at - START).total_seconds() for at in (each.started_at, each.last_seen_at)),
        )
        for each in find_attempts(query, find_run(query, run, "job"), top)
    ]


def test_restarts_under_the_same_name_and_a_new_one_are_listed_together(pipeline, query):
    for envelope in preempted(pipeline):
        pipeline.send(envelope)
    pipeline.send(seal(pipeline, "preempted-2", 0, heartbeat=beat(400, 401)))
    expected = [
        (1, "preempted", "lost", 0, 9, 0, 11),
        # Of a process that ended well and was replaced, only its steps are known.
        (2, "preempted", "ended", 5, 19, 101, 115.9),
        (3, "preempted", "failed", 20, 29, 200, 211),
        (4, "preempted-restart1", "finished", 25, 39, 300, 316),
    ]
    assert attempts(query, "preempted") == attempts(query, "preempted-restart1") == expected
    assert attempts(query, "preempted", top=2) == expected[2:]
    assert attempts(query, "preempted-2") == []


def test_attempt_that_died_before_its_first_step_counts(pipeline, query):
    pipeline.send(seal(pipeline, "run", 0, heartbeat=beat(0, 5, "FAILED", error="ImportError")))
    steps = make_loop(range(10), 61, 900, 100)
    pipeline.send(seal(pipeline, "run", 0, steps=steps, heartbeat=beat(60, 71)))
    assert attempts(query, "run") == [
        (1, "run", "failed", None, None, 0, 5),
        (2, "run", "running", 0, 9, 60, 71),
    ]


def test_new_workers_are_a_new_attempt_only_long_after_the_others_ended(pipeline, query):
    for worker, first, status in (("a", 0, "STOPPED"), ("b", 30, "STOPPED"), ("c", 900, "RUNNING")):
        assert worker != "c" or attempts(query, "run") == []
        steps = make_loop(range(10), first, 900, 100)
        pipeline.send(
            seal(pipeline, "run", worker, steps=steps, heartbeat=beat(first, first + 10, status))
        )
    assert attempts(query, "run") == [
        (1, "run", "stopped", 0, 9, 0, 40),
        (2, "run", "running", 0, 9, 900, 910),
    ]


def test_show_lists_the_attempts(site):
    with closing(Pipeline(site.data, site.transport)) as pipeline:
        for envelope in preempted(pipeline):
            pipeline.send(envelope)
    text = " ".join(
        site.run("show", "preempted", "--top", 3, env={"COLUMNS": "200"}).stdout.split()
    )
    assert "Attempts (the latest 3 of 4)" in text
    assert "20 to 29 failed ValueError: bad batch" in text
    shown = json.loads(site.run("show", "preempted", "--format", "json").stdout)["attempts"]
    assert [attempt["last_step"] for attempt in shown] == [9, 19, 29, 39]
