"""Asks each leader what its partitions hold, so that one that is down holds up no other."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from kafka import KafkaConsumer, TopicPartition, errors

from stepwatch.topics.kafka.cluster import REQUEST_MS

_NO_LEADER = -1
# Ingest waits for these. A dead broker stays the leader until the cluster notices, and one that
# only this host cannot reach stays it for good.
_ANSWER_SECONDS = 3.0
_SUSPECT_SECONDS = 0.3
_RETRY_SECONDS = 0.1

Bounds = dict[TopicPartition, tuple[int, int]]


class Leaders:
    def __init__(self) -> None:
        self._suspects: set[int] = set()

    def ask_bounds(self, consumer: KafkaConsumer, leaders: Mapping[TopicPartition, int]) -> Bounds:
        """The start and end of each partition whose leader answers.

        If none does, it waits longer for them all, and then raises kafka-python's error.
        """
        led: dict[int, list[TopicPartition]] = defaultdict(list)
        for key, leader in leaders.items():
            led[leader].append(key)
        bounds: Bounds = {}
        if len(led) > 1:
            for leader in led.keys() - {_NO_LEADER}:
                seconds = _SUSPECT_SECONDS if leader in self._suspects else _ANSWER_SECONDS
                try:
                    bounds |= _ask_bounds(consumer, led[leader], seconds)
                    self._suspects.discard(leader)
                except errors.RetriableError:
                    self._suspects.add(leader)
        if not bounds:
            self._suspects.clear()
        return bounds or _ask_bounds(consumer, list(leaders), REQUEST_MS / 1000)


def _ask_bounds(consumer: KafkaConsumer, keys: list[TopicPartition], seconds: float) -> Bounds:
    starts = _list_offsets(consumer.beginning_offsets, keys, seconds)
    ends = _list_offsets(consumer.end_offsets, keys, seconds)
    return {key: (starts[key], ends[key]) for key in keys}


def _list_offsets(
    ask: Callable[..., Any], keys: list[TopicPartition], seconds: float
) -> dict[TopicPartition, int]:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return dict(ask(keys, seconds * 1000))
        except KeyError as error:
            # That is how kafka-python says it knows no leader. It has asked for metadata by now.
            if time.monotonic() > deadline:
                raise errors.LeaderNotAvailableError(str(error)) from error
            time.sleep(_RETRY_SECONDS)
