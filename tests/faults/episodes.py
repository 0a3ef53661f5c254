"""Steps that raise and end known alerts, and those alerts as an undisturbed store has them."""

import random
import time
from contextlib import closing

from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.payload_pb2 import Memory, Step
from tests.faults.ledger import compare
from tests.faults.workload import Parcel, summarize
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
_BUILT_IN = """
    SELECT rule, state, to_json(a)::VARCHAR
    FROM (SELECT * EXCLUDE (job) FROM alerts WHERE job = '{}' AND rule <> 'begun') AS a"""
_USERS = "SELECT state FROM alerts WHERE job = '{}' AND rule = 'begun'"


class Episodes:
    """Every job gets the same steps at the same times, so its alerts must be the same too."""

    def __init__(self, folder):
        self._start_micros = (int(time.time()) - 2 * STEPS) * 1_000_000
        self._sealer = wire.Sealer()
        self._jobs = []
        with closing(Pipeline(folder)) as undisturbed:
            for chunk in self._make_chunks("undisturbed"):
                undisturbed.send(*(wire.parse(parcel.body) for parcel in chunk))
                undisturbed.evaluate()
            self._expected = undisturbed.tuples(_BUILT_IN.format("undisturbed"))
        assert sorted(row[:2] for row in self._expected) == [(rule, "resolved") for rule in RULES]

    def begin_job(self):
        """Its parcels, in chunks. Some alert is open after each of the third to the seventh."""
        self._jobs.append(f"alerts-{len(self._jobs) + 1}")
        return self._make_chunks(self._jobs[-1])

    def are_users_alerts_raised(self, query):
        return all(query(_USERS.format(job)) for job in self._jobs[-1:])

    def check(self, query, last_only=False):
        for job in self._jobs[-1:] if last_only else self._jobs:
            compare(f"alerts of {job}", query(_BUILT_IN.format(job)), self._expected)
            compare(f"SQL rule's alerts of {job}", query(_USERS.format(job)), [("firing",)])

    def _make_chunks(self, job):
        return [
            [self._make_parcel(job, run, range(first, first + CHUNK_STEPS)) for run in RUNS]
            for first in range(0, STEPS, CHUNK_STEPS)
        ]

    def _make_parcel(self, job, run, numbers):
        steps = [self._make_step(n, *RUNS[run](n)) for n in numbers]
        keys = [(run, "0", step.started_at_micros, step.number) for step in steps]
        topic, payload, rows = summarize(steps, keys)
        envelope = self._sealer.seal(wire.Origin(job, run, "0"), topic, payload)
        return Parcel(job, envelope.SerializeToString(), rows, in_parts=False)

    def _make_step(self, number, extra_mib, millis):
        size = GIB + extra_mib * MIB + random.Random(number).randrange(MIB)
        memory = Memory(allocator="host", peak_bytes=size, held_bytes=size, limit_bytes=4 * GIB)
        return Step(
            id=number + 1,
            number=number,
            started_at_micros=self._start_micros + number * 1_000_000,
            duration_nanos=millis * 1_000_000,
            memory=[memory],
        )
