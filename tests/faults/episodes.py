"""Steps that raise and end known alerts, and those alerts as an undisturbed store has them."""

import random
import time
from contextlib import closing
from itertools import chain

from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import STATUS_FINISHED, Heartbeat, Memory, Payload, Step
from tests.faults.ledger import compare
from tests.faults.workload import seal, summarize
from tests.support.pipeline import Pipeline

GIB, MIB = 1 << 30, 1 << 20
STEPS, CHUNK_STEPS = 1000, 100
# For each run, a step's extra MiB and its milliseconds.
RUNS = {
    "leaks": lambda n: (min(n, 300), 10),
    "nears-limit": lambda n: (2800 * (n in (250, 560)), 10),
    "slows": lambda n: (0, 30 if 180 <= n < 620 else 10),
}
RULES = ["latency_regression", "memory_growth", "memory_limit", "memory_limit"]
# A user's rule, which the query processes run. It fires for a job's first step, and stays.
SQL_RULE = """
[[alerts.sql]]
name = "begun"
sql = "SELECT job FROM runs WHERE run = 'leaks'"
"""
# Only the lake has the column `shard`.
_BUILT_IN = """
    SELECT rule, state, to_json(a)::VARCHAR
    FROM (SELECT COLUMNS(lambda name: name NOT IN ('job', 'shard'))
          FROM alerts WHERE job = '{}' AND rule <> 'begun') AS a"""
_USERS = "SELECT state FROM alerts WHERE job = '{}' AND rule = 'begun'"


class Episodes:
    """Every job gets the same steps at the same times, so its alerts must be the same too."""

    EXPECTED = tuple((rule, "resolved") for rule in RULES)

    def __init__(self, folder):
        self._start_micros = (int(time.time()) - 2 * STEPS) * 1_000_000
        self._sealer = wire.Sealer()
        self.jobs, self._latest = [], []
        with closing(Pipeline(folder)) as undisturbed:
            for chunk in self._make_chunks("undisturbed"):
                undisturbed.send(*(wire.parse(parcel.body) for parcel in chunk))
                undisturbed.evaluate()
            self._expected = undisturbed.tuples(_BUILT_IN.format("undisturbed"))
        assert sorted(row[:2] for row in self._expected) == sorted(self.EXPECTED), self._expected

    def begin_jobs(self, *jobs):
        """Their parcels, in chunks. Some alert is open after each of the third to the seventh."""
        self.jobs += jobs
        self._latest = jobs
        return [list(chain(*chunks)) for chunks in zip(*map(self._make_chunks, jobs), strict=True)]

    def are_users_alerts_raised(self, query):
        return all(query(_USERS.format(job)) for job in self._latest)

    def check(self, query, last_only=False):
        for job in self._latest if last_only else self.jobs:
            compare(f"alerts of {job}", query(_BUILT_IN.format(job)), self._expected)
            compare(f"SQL rule's alerts of {job}", query(_USERS.format(job)), [("firing",)])

    def _make_chunks(self, job):
        return [
            [self._make_parcel(wire.Origin(job, run), first, RUNS[run]) for run in RUNS]
            for first in range(0, STEPS, CHUNK_STEPS)
        ]

    def _make_parcel(self, origin, first, course):
        steps = [self._make_step(n, *course(n)) for n in range(first, first + CHUNK_STEPS)]
        keys = [(origin.run, origin.worker, s.started_at_micros, s.number) for s in steps]
        topic, payload, rows = summarize(steps, keys)
        return seal(self._sealer, origin, topic, payload, rows)

    def _make_step(self, number, extra_mib, millis):
        size = GIB + extra_mib * MIB + random.Random(number).randrange(MIB)
        memory = Memory(allocator="host", peak_bytes=size, held_bytes=size, limit_bytes=4 * GIB)
        return Step(
            id=number + STEPS,
            number=number % STEPS,
            started_at_micros=self._start_micros + number * 1_000_000,
            duration_nanos=millis * 1_000_000,
            memory=[memory],
        )


class WholeJobEpisodes(Episodes):
    """Adds the rules that go wrong if a run's workers, or a job's runs, are on different shards.

    The first chunk is an earlier run. It must be stored before the others are sent.
    """

    EXPECTED = (
        *Episodes.EXPECTED,
        *[("memory_regression", "firing")] * 2,
        ("latency_regression", "resolved"),
        ("straggler", "resolved"),
    )

    def _make_chunks(self, job):
        def steady(_):
            return 0, 10

        chunks = super()._make_chunks(job)
        for index, chunk in enumerate(chunks):
            for worker, course in enumerate([steady, steady, RUNS["slows"]]):
                origin = wire.Origin(job, "straggles", str(worker))
                chunk.append(self._make_parcel(origin, index * CHUNK_STEPS, course))
        earlier = wire.Origin(job, "earlier")
        steps = self._make_parcel(earlier, -2 * CHUNK_STEPS, steady)
        end = Heartbeat(at_micros=self._start_micros - 1_000_000, status=STATUS_FINISHED)
        ending = seal(self._sealer, earlier, TOPIC_STEPS, Payload(heartbeat=end), {"steps": []})
        return [[steps, ending], *chunks]
