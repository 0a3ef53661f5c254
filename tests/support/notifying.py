"""A store whose alerts a test writes, and delivery passes over it."""

from datetime import UTC, datetime, timedelta

from stepwatch.alert_settings import AlertSettings, Receiver
from stepwatch.alerts.notify.outbox import notify
from stepwatch.store.database import Store
from tests.support.empty_store import ensure_store
from tests.support.programs import wait_until

HOUR = 3600
DAY = 24 * HOUR
SITE = "https://www.example.com/sw"


class Desk:
    """A store, its receivers, and a clock that reads in seconds from the start of the test."""

    def __init__(self, folder):
        self.store = Store(ensure_store(folder))
        self.start = datetime.now(UTC).replace(microsecond=0)
        self.receivers = []

    def at(self, seconds):
        return self.start + timedelta(seconds=seconds)

    def add(self, url, type="webhook", **fields):
        self.receivers.append(Receiver(type=type, url=url, **fields))

    def execute(self, sql, *params):
        with self.store.cursor() as db:
            db.execute(sql, params)

    def insert(self, table, **row):
        marks = ", ".join("?" * len(row))
        self.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", *row.values())

    def seen(self, seconds, job="job", **fields):
        times = {"started_at": self.at(seconds), "last_seen_at": self.at(seconds)}
        self.insert("internal.workers", job=job, run="run", worker="0", **times | fields)

    def fire(self, worker="0", seconds=0, **fields):
        row = {"job": "job", "run": "run", "rule": "memory_growth", "summary": "It grows."}
        row |= {"state": "firing", "pending_at": self.at(seconds), "fired_at": self.at(seconds)}
        self.insert("alerts", worker=worker, **row | fields)

    def resolve(self, seconds, worker="*"):
        self.execute(
            "UPDATE alerts SET state = 'resolved', resolved_at = ? "
            "WHERE state = 'firing' AND worker GLOB ?",
            self.at(seconds),
            worker,
        )

    def set_severity(self, severity, worker="*"):
        self.execute("UPDATE alerts SET severity = ? WHERE worker GLOB ?", severity, worker)

    def silence(self, until, **globs):
        names = dict.fromkeys(["job", "run", "worker", "rule"], "*") | globs
        self.insert("silences", id="s", created_at=self.start, ends_at=self.at(until), **names)

    def begin_pass(self, seconds):
        notify(self.store, AlertSettings(notify=self.receivers), self.at(seconds), SITE)

    def passes(self, *times):
        """On a busy machine a send can outlast its pass, so each waits for its outcomes."""
        for seconds in times:
            wait_until(lambda seconds=seconds: self._settled(seconds))

    def _settled(self, seconds):
        self.begin_pass(seconds)
        heads = {}
        for row in reversed(self.notifications()):
            if row["state"] == "queued":
                heads[row["receiver"], row["job"], row["rule"]] = row["next_attempt_at"]
        return all(due > self.at(seconds) for due in heads.values())

    def notifications(self):
        with self.store.cursor() as db:
            return db.sql("FROM notifications ORDER BY queued_at").to_arrow_table().to_pylist()

    def restart(self):
        self.store.close()
        self.store = Store(self.store.folder)

    def close(self):
        self.store.close()
