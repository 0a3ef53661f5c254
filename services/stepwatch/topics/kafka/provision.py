"""Finds the Kafka topics, makes those that are missing, and checks how they are set up."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from kafka import KafkaAdminClient, errors
from kafka.admin import ConfigResource

from stepwatch.errors import UnavailableError
from stepwatch.topics.kafka.cluster import REQUEST_MS, Cluster
from stepwatch.wire.envelope import PART_BYTES

log = logging.getLogger(__name__)

# A part, with room for its envelope's other fields, its key and Kafka's framing.
MESSAGE_BYTES = PART_BYTES + 100_000


def find_topics(
    cluster: Cluster,
    admin: KafkaAdminClient,
    names: Sequence[str],
    partitions: int | None = None,
    settings: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """Their metadata, after making those that are missing. It needs no right on the cluster."""
    topics: list[dict[str, Any]] = admin.describe_topics(list(names))
    if hidden := _failing(topics, errors.TopicAuthorizationFailedError):
        raise cluster.deny(f"describe the topics {', '.join(hidden)}")
    if missing := _failing(topics, errors.UnknownTopicOrPartitionError):
        _create(cluster, admin, missing, partitions or cluster.options.partitions, settings or {})
        admin.wait_for_topics(missing, timeout_ms=REQUEST_MS)
        topics = admin.describe_topics(list(names))
    for topic in topics:
        if topic["error_code"]:
            raise errors.for_code(topic["error_code"])(topic["name"])
    return topics


def have_topics(cluster: Cluster, names: Sequence[str]) -> bool:
    """Whether they all exist, and this user may see them. It makes none."""
    with closing(cluster.connect(KafkaAdminClient)) as admin, cluster.explained():
        topics = admin.describe_topics(list(names))
    absences = (errors.UnknownTopicOrPartitionError, errors.TopicAuthorizationFailedError)
    return not any(_failing(topics, error) for error in absences)


def _failing(topics: list[dict[str, Any]], error: Any) -> list[str]:
    return sorted(topic["name"] for topic in topics if topic["error_code"] == error.errno)


def _create(
    cluster: Cluster,
    admin: KafkaAdminClient,
    names: list[str],
    partitions: int,
    settings: Mapping[str, str],
) -> None:
    options = cluster.options
    lacks = f"Kafka at {cluster.brokers} lacks the topics {', '.join(names)}"
    if not options.create_topics:
        raise UnavailableError(
            f"{lacks}, and kafka_create_topics is false: ask an administrator to make them"
        )
    plan: dict[str, Any] = {
        "num_partitions": partitions,
        "configs": dict(settings),
        "replication_factor": options.replication or -1,
    }

    def ask(*, validate_only: bool) -> list[dict[str, Any]]:
        answer = admin.create_topics(
            dict.fromkeys(names, plan), validate_only=validate_only, raise_errors=False
        )
        return list(answer["topics"])

    # A dry run tells what the brokers' default is.
    replication = options.replication or max(
        topic.get("replication_factor", -1) for topic in ask(validate_only=True)
    )
    if replication >= 3:
        plan["configs"]["min.insync.replicas"] = "2"
    for topic in ask(validate_only=False):
        error = errors.for_code(topic["error_code"])
        if issubclass(error, errors.AuthorizationError):
            listed = ", ".join(names)
            raise cluster.deny(f"create the missing topics {listed}: ask an administrator to")
        if error not in (errors.NoError, errors.TopicAlreadyExistsError):
            reason = topic.get("error_message") or error.__name__
            raise UnavailableError(f"{lacks}, and would not make them: {reason}")


def warn_of_settings(admin: KafkaAdminClient, names: Sequence[str]) -> None:
    """Silent without the right to describe the topics' configuration."""
    wanted = ["cleanup.policy", "max.message.bytes"]
    try:
        found = admin.describe_configs(
            [ConfigResource("topic", name, wanted) for name in names], config_filter="all"
        )
    except errors.KafkaError:
        return
    for name, settings in found.get("topic", {}).items():
        values = {key: setting["value"] for key, setting in settings.items()}
        if "compact" in (policy := values.get("cleanup.policy", "")):
            log.warning(
                "%s has cleanup.policy=%s, which loses all but each worker's last message: "
                "set it to delete",
                name,
                policy,
            )
        if (limit := int(values.get("max.message.bytes", MESSAGE_BYTES))) < MESSAGE_BYTES:
            log.warning(
                "%s has max.message.bytes=%d, so large steps will be refused: set it to %d or more",
                name,
                limit,
                MESSAGE_BYTES,
            )
