"""A data folder that no server holds, opened for the length of one command."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import pyarrow as pa

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.backtest import backtest
from stepwatch.alerts.silence_scopes import accept_silence
from stepwatch.alerts.silences import Silence
from stepwatch.consumer.dead_letters import Replayed, reasons_at, replay
from stepwatch.consumer.loop import Consumer
from stepwatch.consumer.membership import read_place
from stepwatch.consumer.shard_reader import open_reader
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.queries.guard import Limits, Result, run_fixed_query, run_query
from stepwatch.queries.pool import find_pool, set_capacity
from stepwatch.queries.stream import Stream
from stepwatch.server.schedule import Schedule
from stepwatch.settings import Settings
from stepwatch.store.backup import stream_backup
from stepwatch.store.database import FILE_NAME, Store
from stepwatch.topics.contract import Position, Publisher, topic_names
from stepwatch.topics.transport import Transport
from stepwatch.web.api.status import Status, collect_status
from stepwatch.wire.params import as_sent
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS

# DuckDB keeps what it writes in memory, up to its limit, though a command will not read it again.
# Steps are stored, rolled up and evaluated in pieces that fit in this. Traces need more.
_STEPS_MEMORY_MB = 128


class LocalAccess:
    """The caller holds the folder's lock. Only `drain` ever reads Kafka, or notifies anyone."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._transport = Transport.of(settings)
        self._limits = Limits.of(settings)
        self._opened = ExitStack()
        self._memory_mb = settings.store_memory_mb
        self._drained = False

    @cached_property
    def _store(self) -> Store:
        store = Store(self._settings.data, self._memory_mb)
        set_capacity(store, self._limits)
        return self._opened.enter_context(closing(store))

    @cached_property
    def _schedule(self) -> Schedule:
        schedule = Schedule(self._store, self._settings)
        self._opened.callback(schedule.lake.close)
        return schedule

    def publisher(self) -> Publisher:
        return self._transport.publisher()

    def query(self, sql: str, params: Mapping[str, Any]) -> Result:
        self._freshen()
        return run_fixed_query(self._store, sql, as_sent(params), self._limits)

    def run_sql(self, sql: str) -> Result:
        self._prepare_for_sql()
        return run_query(self._store, sql, {}, self._limits)

    @contextmanager
    def stream(self, sql: str, params: Mapping[str, Any]) -> Iterator[pa.RecordBatchReader]:
        self._prepare_for_sql()
        with closing(Stream(self._store, sql, as_sent(params), self._limits)) as stream:
            yield pa.RecordBatchReader.from_batches(stream.schema, stream)

    def wait(self, positions: Sequence[Position]) -> list[str]:
        if self._settings.kafka is not None:
            raise UnavailableError(
                f"Kafka has the data, but no consumer holds {self._settings.data} to store it: "
                "run `stepwatch consumer`, name one with --url, or pass --no-wait"
            )
        steps_topic = topic_names(self._settings.topic_prefix)[TOPIC_STEPS]
        are_steps = all(partition.topic == steps_topic for partition, _ in positions)
        if are_steps and not self._drained and not self._settings.was_given("store_memory_mb"):
            self._catch_up_on_steps()
        else:
            self._catch_up()
        return reasons_at(self._store, positions)

    def deletion_days(self) -> Mapping[str, float | None]:
        return self._schedule.deletion_days()

    def drain(self) -> None:
        self._schedule.lake.follow_setting()
        self._catch_up()
        self._schedule.notify_now()
        try:
            self._schedule.publish_now()
        finally:
            self._schedule.retain_now()

    def backtest(self, job: str | None, rule: str | None, rules: AlertSettings | None) -> Result:
        self._freshen()
        return Result(backtest(self._store, rules or self._settings.alerts, job, rule), False)

    def save_silence(self, silence: Silence) -> Silence:
        return accept_silence(self._store, silence, self._settings.alerts)

    def archive(self, detail_days: float | None, steps_days: float | None) -> dict[str, int]:
        self._freshen()
        return self._schedule.retain_now(detail_days, steps_days)

    def delete_run(self, job: str, run: str) -> None:
        self._freshen()
        self._schedule.delete_run(job, run)

    def replay(self, ids: Sequence[str] | None) -> Replayed:
        self._freshen()
        with closing(self.publisher()) as publisher:
            return replay(self._store, publisher, ids)

    def backup(self) -> Generator[bytes, None, None]:
        if not (self._settings.data / FILE_NAME).exists():
            raise BadInputError(f"there is no store in {self._settings.data} to back up")
        self._freshen()
        return stream_backup(self._store)

    def status(self) -> Status:
        now = datetime.now(UTC)
        if not (self._settings.data / FILE_NAME).exists():
            return Status(now, None, None, f"there is no store in {self._settings.data}")
        return collect_status(self._store, None, self._settings.metrics_jobs, now)

    def refresh(self) -> None:
        """Open the store, and store what waits in the embedded topics now.

        Call it from one thread at a time. Once it has returned, several may query at once.
        """
        if self._settings.kafka is None and not read_place(self._store):
            self._catch_up()
        else:
            _ = self._store

    def _prepare_for_sql(self) -> None:
        # The query process starts while the store opens.
        find_pool(self._limits).warm_up()
        self._freshen()

    def _freshen(self) -> None:
        if not self._drained:
            self.refresh()

    def _catch_up(self) -> None:
        with open_reader(self._transport, self._store) as reader:
            settings = self._settings
            Consumer(reader, self._store, settings.lost_seconds, settings.debug_source_text).drain()
        self._schedule.run_now()
        self._schedule.save_alerts()
        self._drained = True

    def _catch_up_on_steps(self) -> None:
        """In little memory, so that a long table takes no more than a short one."""
        self._reopen_with(_STEPS_MEMORY_MB)
        try:
            self._catch_up()
        except UnavailableError:
            # Other data may be waiting that needs more. What was committed is not done again.
            self._reopen_with(self._settings.store_memory_mb)
            self._catch_up()

    def _reopen_with(self, memory_mb: int) -> None:
        self._opened.close()
        self._memory_mb = memory_mb
        for name in ("_store", "_schedule"):
            vars(self).pop(name, None)

    def close(self) -> None:
        self._opened.close()
