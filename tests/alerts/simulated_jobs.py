"""Step times of made-up jobs, and the alerts that they raise. Times are in milliseconds."""

import random
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.contract import Batch, Points, Series
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.evaluator import Evaluator
from stepwatch.wire.envelope import Origin
from tests.support.pipeline import START_MICROS, make_step


class Step(NamedTuple):
    number: int
    start: float
    duration: float
    gap: float | None
    sync_wait: float | None = None


def loop(count, step, gap, noise=0.05, seed=0):
    """A worker that waits for nobody."""
    chance, steps, now = random.Random(seed), [], 0
    for n in range(count):
        before, inside = (ms(n) * chance.lognormvariate(0, noise) for ms in (gap, step))
        steps.append(Step(n, now + before, inside, before if n else None))
        now += before + inside
    return steps


def synchronous(ranks, load=None, work=None, early=None, meet="in the step", count=200):
    """Each rank loads for 1 ms between steps and works for 10, plus what the functions add.

    `early` ranks first wait for every rank to start, as DDP's broadcast of buffers can make them.
    """
    chance, ready, workers = random.Random(0), [0] * ranks, [[] for _ in range(ranks)]

    def draw(ms, extra, n):
        return [
            (ms + (extra(n, rank) if extra else 0)) * chance.lognormvariate(0, 0.05)
            for rank in range(ranks)
        ]

    for n in range(count):
        starts = [at + ms for at, ms in zip(ready, draw(1, load, n), strict=True)]
        begins = [max(starts) if rank in (early or ()) else at for rank, at in enumerate(starts)]
        done = [at + ms for at, ms in zip(begins, draw(10, work, n), strict=True)]
        ready = [max(done) + 1] * ranks
        for rank, steps in enumerate(workers):
            end = ready[rank] if meet == "in the step" else done[rank]
            gap = starts[rank] - steps[-1].start - steps[-1].duration if n else None
            steps.append(Step(n, starts[rank], end - starts[rank], gap, end - done[rank]))
    return workers


def without(workers, *fields):
    return [[step._replace(**dict.fromkeys(fields)) for step in steps] for steps in workers]


def find_alerts(rule, workers, phase="train"):
    """Those that fired, from the rule alone and with no store."""
    series = [Series("job", "run", str(rank), phase, None, True) for rank in range(len(workers))]
    rows = [
        ((START_MICROS / 1000 + s.start) / 1000, s.number, s.duration, s.gap, s.sync_wait)
        for steps in workers
        for s in steps
    ]
    offsets = list(accumulate(map(len, workers), initial=0))
    batch = Batch(Points([], [0], np.empty((0, 5))), Points(series, offsets, np.array(rows, float)))
    evaluator, episodes = Evaluator([rule], AlertSettings()), Episodes([rule])
    evaluator.feed(None, datetime.now(UTC), episodes, batch)
    assert not evaluator.failures
    alerts = [*episodes._closed, *episodes.open[rule.name].values()]
    return sorted((alert for alert in alerts if alert.fired_at), key=lambda alert: alert.worker)


def send(pipeline, worker, steps):
    def nanos(ms):
        return None if ms is None else round(ms * 1e6)

    messages = [
        make_step(
            step.number,
            step.start / 1000,
            duration_nanos=nanos(step.duration),
            gap_nanos=nanos(step.gap),
            sync_wait_nanos=nanos(step.sync_wait),
        )
        for step in steps
    ]
    pipeline.send_steps(messages, Origin("job", "run", str(worker)))
