"""Ids for the topics of a broker that has none of its own: Kafka before 2.8, or older Redpanda.

An id is a random text, committed as the metadata of an offset in a group that nobody joins. Kafka
deletes a topic's committed offsets with the topic, so one that is made again gets a new id. An id
that is lost for another reason is safe too: the store reads that topic again from its start.
"""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition, errors

from stepwatch.topics.kafka.cluster import REQUEST_MS, Cluster

# Committed offsets expire, by default after seven days.
_RENEW_SECONDS = 3600
_RETRY_SECONDS = 0.25


class TopicIds:
    """It connects when it is first asked."""

    def __init__(self, cluster: Cluster, group: str) -> None:
        self._cluster = cluster
        self._group = group
        self._admin: Any = None
        self._known: dict[str, str] = {}
        self._renew_at = 0.0

    def find(self, names: Sequence[str]) -> dict[str, str]:
        """The ids of existing topics, by name. Raises `UnavailableError`.

        While the group is away, the last ids stand. A change is then noticed late, which is safe.
        """
        deadline = time.monotonic() + REQUEST_MS / 1000
        with self._cluster.explained(f"read the group {self._group!r}, needed before Kafka 2.8"):
            while True:
                try:
                    self._known = self._ask([TopicPartition(name, 0) for name in names])
                    return self._known
                except (errors.RetriableError, errors.UnknownBrokerIdError):
                    # The client would go on asking the same coordinator.
                    self.close()
                    if self._known.keys() == set(names):
                        return self._known
                    # Kafka makes its offsets topic at the first use of any group.
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        if self._admin:
            self._admin.close()
        self._admin = None

    def _ask(self, keys: list[TopicPartition]) -> dict[str, str]:
        admin = self._admin = self._admin or self._cluster.connect(KafkaAdminClient)
        found = admin.list_group_offsets({self._group: keys})[self._group]
        stored = {key: at.metadata for key, at in found.items() if at.metadata}
        ids = {key: stored.get(key) or f"marked-{uuid.uuid4().hex}" for key in keys}
        if ids != stored or time.monotonic() > self._renew_at:
            offsets = {key: OffsetAndMetadata(0, text, -1) for key, text in ids.items()}
            for error in admin.alter_group_offsets(self._group, offsets).values():
                if error is not errors.NoError:
                    raise error(self._group)
            self._renew_at = time.monotonic() + _RENEW_SECONDS
        return {key.topic: text for key, text in ids.items()}
