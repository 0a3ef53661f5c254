"""Mirrors a store's progress to a consumer group, and notices a second store on that group.

Nobody joins the group, so partitions are never shared out, and its offsets are never read from.
Each commit carries a mark that changes with every beat. A mark that goes on changing is a live
consumer, whatever the clocks say.
"""

import json
import logging
import random
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition, errors

from stepwatch.errors import StepwatchError, UnavailableError
from stepwatch.topics.contract import Partition
from stepwatch.topics.kafka.cluster import Cluster

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2.0
# Kafka makes its offsets topic at the first use of any group, and leaders move.
_QUIET_SECONDS = 30.0


class _Mark(NamedTuple):
    since: float
    process: str
    store: str
    beat: int


class Group:
    """All of its calls to Kafka happen on a thread of its own."""

    def __init__(
        self,
        cluster: Cluster,
        name: str,
        marked: Partition,
        store: str,
        beat_seconds: float = 1,
        watch_seconds: float = 5,
    ) -> None:
        """Another store's mark is watched for `watch_seconds` before it counts as dead."""
        self._beat_seconds = beat_seconds
        self._watch_seconds = watch_seconds
        self._cluster = cluster
        self._name = name
        self._marked = TopicPartition(*marked)
        self._mark = _Mark(time.time(), uuid.uuid4().hex, store, 0)
        self._offsets: Mapping[Partition, int] = {}
        self._other: _Mark | None = None
        self._rival: _Mark | None = None
        self._settled = threading.Event()
        self._closing = threading.Event()
        self._warn_at: float | None = time.monotonic() + _QUIET_SECONDS
        self._thread = threading.Thread(target=self._run, name="stepwatch-group", daemon=True)
        self._thread.start()

    def claim(self) -> None:
        """Waits a few seconds at most, and only if another store did not say that it stopped."""
        self._settled.wait(self._watch_seconds + _CLOSE_SECONDS)
        self._refuse_if_second()

    def mirror(self, offsets: Mapping[Partition, int]) -> None:
        self._offsets = dict(offsets)
        self._refuse_if_second()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _refuse_if_second(self) -> None:
        if self._rival:
            raise StepwatchError(
                f"another live store, {self._rival.store}, reads these topics as the group "
                f"{self._name!r}: stop its consumer, or set another kafka_group to keep a second "
                "full copy, or another topic_prefix for other data"
            )

    def _run(self) -> None:
        while not self._closing.is_set() and not self._rival:
            try:
                with (
                    closing(self._cluster.connect(KafkaAdminClient)) as admin,
                    self._cluster.explained(f"read the group {self._name!r}"),
                ):
                    self._keep(admin)
            except Exception as error:  # Whatever goes wrong here, ingest goes on.
                self._settled.set()
                self._warn(error)
                self._closing.wait(self._beat_seconds)
        self._settled.set()

    def _warn(self, error: Exception) -> None:
        is_denied = isinstance(error.__cause__, errors.AuthorizationError)
        if self._warn_at is not None and (is_denied or time.monotonic() > self._warn_at):
            self._warn_at = None
            log.warning(
                "progress is not mirrored, and a second store would go unnoticed: %s", error
            )

    def _keep(self, admin: KafkaAdminClient) -> None:
        if not self._settled.is_set():
            self._watch(admin)
            self._settled.set()
        while not self._rival:
            # Jitter keeps two consumers from always reading at the same moment.
            if self._closing.wait(self._beat_seconds * random.SystemRandom().uniform(0.5, 1)):
                self._commit(admin, "")
                return
            other = self._read_other(admin)
            # Of two that are both running, the later one gives way.
            if other and self._is_alive(other) and other < self._mark:
                self._rival = other
            else:
                self._mark = self._mark._replace(beat=self._mark.beat + 1)
                self._commit(admin, json.dumps(self._mark._asdict()))

    def _watch(self, admin: KafkaAdminClient) -> None:
        deadline = time.monotonic() + self._watch_seconds
        # A mark from this very folder is a dead process's, since we hold the folder's lock.
        while (other := self._read_other(admin)) and other.store != self._mark.store:
            if self._is_alive(other):
                self._rival = other
                return
            if time.monotonic() >= deadline or self._closing.wait(self._beat_seconds / 4):
                return

    def _is_alive(self, other: _Mark) -> bool:
        before, self._other = self._other, other
        return before is not None and before.process == other.process and before != other

    def _read_other(self, admin: KafkaAdminClient) -> _Mark | None:
        committed = admin.list_group_offsets({self._name: [self._marked]})[self._name]
        try:
            fields = json.loads(committed[self._marked].metadata)
            mark = _Mark(**fields | {"since": float(fields["since"])})
        except (KeyError, TypeError, ValueError):
            return None
        return None if mark.process == self._mark.process else mark

    def _commit(self, admin: KafkaAdminClient, mark: str) -> None:
        offsets = {
            TopicPartition(*partition): OffsetAndMetadata(
                offset, mark if partition == self._marked else "", -1
            )
            for partition, offset in self._offsets.items()
        }
        for error in admin.alter_group_offsets(self._name, offsets).values():
            if error is errors.UnknownMemberIdError:
                raise UnavailableError(f"another program has joined the group {self._name!r}")
            if error is not errors.NoError:
                raise error(self._name)
        self._warn_at = time.monotonic() + _QUIET_SECONDS
