"""Reads the topics into the store, exactly once."""

import logging
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from duckdb import DuckDBPyConnection

from stepwatch.consumer import offsets, parts
from stepwatch.consumer.dead_letters import store_dead_letters
from stepwatch.consumer.gaps import record_gaps
from stepwatch.consumer.ingest import ingest
from stepwatch.consumer.write.workers import mark_lost, note_progress
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.store.database import Store, is_conflict
from stepwatch.topics.contract import Extent, Message, OffsetLostError, Partition, Position, Reader
from stepwatch.topics.offline import describe_offline, keep_online

log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.2
_REFRESH_SECONDS = 5.0
_RETRY_SECONDS = 1.0
# A commit costs about the same for one message as for a thousand, so a trickle is gathered, and a
# steady stream for longer: until ingest is idle for half of the time. Shards gather for longer
# still, so that together they commit no more often than one store would.
_COMMIT_SECONDS, _LONGEST_COMMIT_SECONDS = 0.2, 2.0
# Compressed, as on the topics. A poll this large suggests that more is waiting.
_BACKLOG_BYTES = 1 << 20
_GATHER_BYTES = 12 << 20
_GATHER_MESSAGES = 20_000
_CLOCK_JUMP_SECONDS = 5


class Consumer:
    """One thread calls `run` or `drain`. Any thread may call the other methods."""

    def __init__(
        self,
        reader: Reader,
        store: Store,
        lost_seconds: float = 60,
        keeps_source: bool = True,
        shards: int = 1,
    ) -> None:
        """Raises `StepwatchError` if another live store reads the topics under the same name."""
        reader.claim(f"{socket.gethostname()}:{store.folder.resolve()}")
        self._lost_after = timedelta(seconds=lost_seconds)
        self._keeps_source = keeps_source
        self._shards = shards
        self._reader = reader
        self._store = store
        self._extents: dict[Partition, Extent] = {}
        self._offsets: dict[Partition, int] = {}
        self._cut_at: Mapping[Partition, int] = {}
        # Read, but past the end of the last batch. They begin the next.
        self._left_over: list[Message] = []
        self._progress = threading.Condition()
        self._extents_asked_at = self._extents_as_of = 0.0
        self._listening_since = datetime.now(UTC)
        self._clock_offset = time.time() - time.monotonic()
        # Where the topics ended at each look that is not yet stored.
        self._looks: deque[tuple[float, list[tuple[Partition, int]]]] = deque(maxlen=20_000)
        self._last_extents: dict[Partition, Extent] = {}
        self._stored_as_of = time.monotonic()
        self._busy_seconds = 0.0
        self._is_server = False
        self.problem: str | None = None

    def run(self, stop: threading.Event) -> None:
        """Rides out outages of the topics and of the store. Any other error ends it."""
        self._is_server = True
        while not stop.is_set():
            began = time.monotonic()
            try:
                self._advance()
            except UnavailableError as error:
                self._extents = {}
                if is_conflict(error):
                    # Late data met a move to the archive, which is about to commit.
                    stop.wait(_COMMIT_SECONDS)
                    continue
                if self.problem is None:
                    log.error("ingest has stopped, and will keep trying: %s", error)
                self.problem = str(error)
                stop.wait(_RETRY_SECONDS)
                continue
            if (offline := describe_offline(self._extents)) != self.problem:
                if offline:
                    log.error("%s", offline)
                else:
                    log.info("ingest has resumed")
                self.problem, self._listening_since = offline, datetime.now(UTC)
            if self._has_read(keep_online(self._extents)) and not self._left_over:
                pace = max(2 * self._busy_seconds, _COMMIT_SECONDS) * self._shards
                stop.wait(began + min(pace, _LONGEST_COMMIT_SECONDS) - time.monotonic())

    def drain(self) -> None:
        """Store what the topics hold now. Raises `UnavailableError` instead of waiting."""
        try:
            self._drain()
        except UnavailableError:
            # The reader may be past messages that were not stored, so the next call must seek.
            self._extents = {}
            raise

    def _drain(self) -> None:
        self._refresh()
        goal, at_first = keep_online(self._extents), describe_offline(self._extents)
        while any(
            self._offsets[partition] < min(extent.end, goal[partition].end)
            for partition, extent in keep_online(self._extents).items()
            if partition in goal
        ):
            self._advance()
        if offline := describe_offline(self._extents) or at_first:
            raise UnavailableError(offline)
        self._tidy()
        self._trim()

    def wait_for(self, positions: Iterable[Position], seconds: float) -> bool:
        """Whether the messages at these positions were dealt with in time."""
        wanted = list(positions)
        with self._progress:
            topics = {partition.topic for partition in self._offsets}
            for partition, _ in wanted:
                if topics and partition.topic not in topics:
                    raise BadInputError(f"this consumer does not read the topic {partition.topic}")
            return self._progress.wait_for(
                lambda: all(self._offsets.get(p, 0) > offset for p, offset in wanted), seconds
            )

    def catch_up(self, seconds: float) -> bool:
        """Whether everything that the topics hold now was dealt with in time."""
        asked_at = self._extents_asked_at = time.monotonic()
        with self._progress:
            if not self._progress.wait_for(lambda: self._has_seen_all(asked_at), seconds):
                return False
            ends = [Position(p, extent.end - 1) for p, extent in self._last_extents.items()]
        return self.wait_for(ends, asked_at + seconds - time.monotonic())

    def measure_lag(self) -> tuple[dict[str, int], float]:
        """Messages waiting on each topic, and the seconds within which all of them were sent."""
        lag: Counter[str] = Counter()
        with self._progress:
            for partition, extent in keep_online(self._last_extents).items():
                lag[partition.topic] += max(extent.end - self._offsets[partition], 0)
            return dict(lag), time.monotonic() - self._stored_as_of

    def _note_progress(self) -> None:
        """The caller holds `_progress`."""
        while self._looks and all(self._offsets.get(p, end) >= end for p, end in self._looks[0][1]):
            self._stored_as_of = self._looks.popleft()[0]
        self._progress.notify_all()

    def _has_seen_all(self, since: float) -> bool:
        return self._extents_as_of >= since and not describe_offline(self._last_extents)

    def _has_read(self, extents: Mapping[Partition, Extent]) -> bool:
        return all(self._offsets[p] >= extent.end for p, extent in extents.items())

    def _advance(self) -> None:
        due = max(time.monotonic() - _REFRESH_SECONDS, self._extents_asked_at)
        if not self._extents or self._extents_as_of < due:
            self._tidy()
            self._refresh()
            self._trim()
        try:
            messages = self._gather()
        except OffsetLostError as error:
            self._extents, self._cut_at = {}, error.cut_at
            self._refresh()
            return
        began = time.monotonic()
        if messages:
            self._left_over = messages[self._commit(messages) :]
        # One slow commit is a checkpoint, not load. A pause to match would double its delay.
        most_seconds = 2 * max(self._busy_seconds, _COMMIT_SECONDS)
        self._busy_seconds = min(time.monotonic() - began, most_seconds)
        self._pass_holes()
        self._reader.mirror(self._offsets)

    def _gather(self) -> list[Message]:
        """A backlog of traces is taken in large batches, which cost far less for each node."""
        messages = list(self._left_over)
        size = sum(len(message.value) for message in messages)
        while size < _GATHER_BYTES and len(messages) < _GATHER_MESSAGES:
            polled = self._reader.poll(0 if messages else _WAIT_SECONDS)
            added = sum(len(message.value) for message in polled)
            messages += polled
            size += added
            if added < _BACKLOG_BYTES:
                break
        return messages

    def _pass_holes(self) -> None:
        """Offsets that hold no message are progress too, or a partition's end is never reached."""
        unfinished = {position.partition for position, _ in self._left_over}
        reached = {
            partition: offset
            for partition, offset in self._reader.tell().items()
            if offset > self._offsets[partition] and partition not in unfinished
        }
        if reached:
            with self._writing() as db:
                offsets.save(db, reached, self._extents)
            with self._progress:
                self._offsets.update(reached)
                self._note_progress()

    def _refresh(self) -> None:
        """Notice new partitions, new topics and lost offsets, and seek to what the store says."""
        as_of = time.monotonic()
        extents = self._reader.extents()
        changed = _incarnations(extents) != _incarnations(self._extents) or any(
            not extent.start <= self._offsets[p] <= extent.end for p, extent in extents.items()
        )
        resumed = self._offsets
        if changed:
            with self._writing() as db:
                resumed, gaps = offsets.resume(db, extents, self._cut_at)
                record_gaps(db, gaps, datetime.now(UTC))
                offsets.save(db, resumed, extents)
            self._cut_at, self._left_over = {}, []
            self._reader.seek(resumed)
            self._reader.mirror(resumed)
        with self._progress:
            self._extents, self._offsets, self._extents_as_of = extents, resumed, as_of
            self._last_extents = extents
            if changed:
                self._looks.clear()
            if not describe_offline(extents):
                self._looks.append((as_of, [(p, extent.end) for p, extent in extents.items()]))
            self._note_progress()

    def _tidy(self) -> None:
        """Act on silence, but only once all that the topics held at the last look is stored."""
        before, self._clock_offset = self._clock_offset, time.time() - time.monotonic()
        if abs(self._clock_offset - before) > _CLOCK_JUMP_SECONDS:
            # The clock was set, or the machine slept. Neither is a worker's silence.
            self._listening_since = datetime.now(UTC)
        if self._extents and self._has_read(self._extents):
            as_of = datetime.now(UTC) - timedelta(seconds=time.monotonic() - self._extents_as_of)
            with self._writing() as db:
                store_dead_letters(db, parts.take_overdue(db, as_of), as_of)
                since = self._listening_since if self._is_server else None
                mark_lost(db, as_of - self._lost_after, since)
                note_progress(db, as_of, self._listening_since)

    def _trim(self) -> None:
        with self._writing() as db:
            needed = offsets.find_needed(db, self._extents)
        self._reader.trim(needed)

    def _commit(self, messages: list[Message]) -> int:
        with self._store.kinds_lock, self._writing() as db:
            count = ingest(db, messages, datetime.now(UTC), self._is_server, self._keeps_source)
            reached = {position.partition: position.offset + 1 for position, _ in messages[:count]}
            offsets.save(db, reached, self._extents)
        with self._progress:
            self._offsets.update(reached)
            self._note_progress()
        return count

    @contextmanager
    def _writing(self) -> Iterator[DuckDBPyConnection]:
        try:
            with self._store.transaction() as db:
                yield db
        except UnavailableError as error:
            if not is_conflict(error):
                self._store.reopen()
            raise


def _incarnations(extents: Mapping[Partition, Extent]) -> dict[Partition, str]:
    return {partition: extent.incarnation for partition, extent in extents.items()}
