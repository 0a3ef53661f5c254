"""The real consumer and store in this process, behind the embedded topics."""

import itertools
import sqlite3
import threading
import time
from contextlib import closing
from datetime import UTC, datetime

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.live import LiveAlerts, start_here
from stepwatch.consumer.loop import Consumer
from stepwatch.store.database import Store
from stepwatch.topics.embedded import FILE_NAME
from stepwatch.topics.transport import Transport
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Log, Memory, Metric, Payload, Step, Trace

ORIGIN = Origin("job", "run", "0")
START_MICROS = 1_800_000_000_000_000
_ids = itertools.count(1)


def make_step(number=0, seconds=0.0, peak_bytes=None, **fields):
    if peak_bytes is not None:
        fields["memory"] = [Memory(allocator="host", peak_bytes=peak_bytes, method="test")]
    start = START_MICROS + round(seconds * 1e6)
    return Step(**{"id": next(_ids), "number": number, "started_at_micros": start, **fields})


def make_log(step, /, **numbers):
    return Log(step=step, metrics=[Metric(name=k, value=v) for k, v in numbers.items()])


def seal_steps(sealer, steps, origin=ORIGIN):
    return sealer.seal(origin, TOPIC_STEPS, Payload(steps=steps))


def seal_trace(sealer, stats, step=None, index=0, origin=ORIGIN):
    trace = Trace(step=step or make_step(), index=index, step_stats=stats)
    return sealer.seal(origin, TOPIC_STEP_STATS, Payload(traces=[trace]))


class Pipeline:
    def __init__(self, folder, transport=None):
        folder.mkdir(exist_ok=True)
        self.transport = transport or Transport(None, folder, "stepwatch")
        self.store = Store(folder)
        self.publisher = self.transport.publisher()
        self.sealer = Sealer()
        self.alerts = LiveAlerts(self.store, AlertSettings())

    def send(self, *envelopes):
        self.publisher.publish(envelopes)
        self.drain()

    def send_steps(self, steps, origin=ORIGIN):
        self.send(seal_steps(self.sealer, steps, origin))

    def send_trace(self, stats, step=None, index=0, origin=ORIGIN):
        self.send(seal_trace(self.sealer, stats, step, index, origin))

    def put_raw(self, *values, topic="stepwatch.steps"):
        """Messages as a foreign program would write them, past every check."""
        with closing(sqlite3.connect(self.transport.data / FILE_NAME)) as db, db:
            for value in values:
                db.execute(
                    "INSERT INTO messages SELECT name, next_offset, ? FROM topics WHERE name = ?",
                    (value, topic),
                )
                db.execute(
                    "UPDATE topics SET next_offset = next_offset + 1 WHERE name = ?", [topic]
                )

    def drain(self):
        """Each call is a new consumer, which knows only what the store tells it."""
        with closing(self.transport.reader()) as reader:
            Consumer(reader, self.store).drain()

    def serve(self, *envelopes):
        """Stores them as a running server does, which notes by its own clock that it heard them."""
        positions, stop = self.publisher.publish(envelopes), threading.Event()
        with closing(self.transport.reader()) as reader:
            consumer = Consumer(reader, self.store)
            thread = threading.Thread(target=consumer.run, args=[stop])
            thread.start()
            try:
                assert consumer.wait_for(positions, 30)
            finally:
                stop.set()
                thread.join()

    def restart_alerts(self, clock=time.monotonic, start=start_here, limits=None, **settings):
        self.alerts.close()
        self.alerts = LiveAlerts(self.store, AlertSettings(**settings), clock, start, limits)

    def evaluate(self, now=None):
        self.alerts.run(now or datetime.now(UTC))

    def rows(self, sql, **params):
        with self.store.cursor() as db:
            return db.sql(sql, params=params).to_arrow_table().to_pylist(maps_as_pydicts="strict")

    def tuples(self, sql, **params):
        return [tuple(row.values()) for row in self.rows(sql, **params)]

    def value(self, sql, **params):
        [(value,)] = self.tuples(sql, **params)
        return value

    def close(self):
        self.alerts.close()
        self.publisher.close()
        self.store.close()
