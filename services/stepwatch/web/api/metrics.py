"""The status as Prometheus metrics.

A job's name is the label `job_name`, because Prometheus keeps `job` for what it scrapes. Whatever
is counted in the store is a gauge, since retention and deleting a run lower it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stepwatch.web.api.counts import Counts, RunningJob
from stepwatch.web.api.status import Running, Status

# Each metric's help, then its labels. A name that ends in `_total` is a counter.
METRICS: dict[str, tuple[str, ...]] = {
    "store_up": ("Whether the store answered this scrape.",),
    "ingest_up": ("Whether the consumer can reach the topics and the store.",),
    "ingest_lag_messages": ("Messages published and not yet stored.", "topic"),
    "ingest_behind_seconds": ("All that was published before this long ago is stored.",),
    "start_timestamp_seconds": ("When the consumer started.",),
    "task_failing": ("Whether a scheduled job's last pass failed.", "task"),
    "task_failures_total": ("Passes that failed.", "task"),
    "task_interval_seconds": ("The time between passes.", "task"),
    "task_last_duration_seconds": ("How long the last pass took.", "task"),
    "task_last_success_timestamp_seconds": ("When a pass last ended well.", "task"),
    "dead_letters": ("Refused messages that the store keeps.",),
    "recent_dead_letters": ("Messages refused in the last 15 minutes.",),
    "recent_drops": ("Records that producers reported dropping in the last 15 minutes.",),
    "gaps": ("Stretches of the topics that were gone before they were read.",),
    "recent_gaps": ("Gaps found in the last 15 minutes.",),
    "gap_messages": ("Messages missing in the gaps whose size is known.",),
    "notifications_queued": ("Messages waiting to be delivered.",),
    "notifications_retrying": ("Waiting messages that have failed at least once.",),
    "notifications_failed": ("Messages of the last week that were given up on.",),
    "notification_wait_seconds": ("The age of the oldest waiting message.",),
    "store_size_bytes": ("The DuckDB file and its log.",),
    "archive_size_bytes": ("The Parquet files.",),
    "runs": ("Runs in the store.", "status"),
    "alerts": ("Open alerts.", "rule", "state"),
    "jobs_left_out": ("Running jobs beyond the metrics_jobs setting.",),
    "job_firing_alerts": ("Firing alerts of a job's running runs.", "job_name"),
    "job_memory_time_to_limit_seconds": ("The nearest forecast of a firing alert.", "job_name"),
    "job_memory_peak_bytes": ("The highest peak of the last 5 minutes.", "job_name", "allocator"),
    "job_memory_limit_ratio": ("That peak as a share of its limit.", "job_name", "allocator"),
    "job_step_p50_seconds": ("Median step time in the latest 5 minutes.", "job_name", "phase"),
    "job_step_p95_seconds": ("The 95th percentile of step time.", "job_name", "phase"),
    "job_step_p99_seconds": ("The 99th percentile of step time.", "job_name", "phase"),
    "lake_behind_seconds": ("With a lake: all that was stored this long ago is in it.",),
    "shards": ("In a shard: the number of shards in force.",),
    "shard_waiting": ("In a shard: whether it waits for another to start.",),
    "passed_on_messages_total": ("In a shard: messages passed on to other shards.",),
}
_OPTIONAL = ("lake_behind_seconds", "shards", "shard_waiting", "passed_on_messages_total")


@dataclass(frozen=True)
class Reading:
    name: str
    value: float | None
    labels: tuple[str, ...] = ()


def list_readings(status: Status) -> list[Reading]:
    """What is unknown is left out, never zero."""
    readings = [Reading("store_up", int(status.counts is not None))]
    if status.running:
        readings += _of_process(status.running)
        lag = status.running.measure_lake_lag(status.taken_at)
        readings.append(Reading("lake_behind_seconds", lag))
    if status.counts:
        readings += _of_store(status.counts)
    return [reading for reading in readings if reading.value is not None]


def _of_process(running: Running) -> Iterator[Reading]:
    yield Reading("start_timestamp_seconds", running.started_at.timestamp())
    yield Reading("ingest_up", int(running.ingest.problem is None))
    yield Reading("ingest_behind_seconds", running.ingest.behind_seconds)
    for topic, lag in sorted(running.ingest.lag_messages.items()):
        yield Reading("ingest_lag_messages", lag, (topic,))
    if sharding := running.sharding:
        yield Reading("shards", sharding.shards)
        yield Reading("shard_waiting", int(sharding.wait is not None))
        yield Reading("passed_on_messages_total", sharding.passed_on_messages)
    for task in running.tasks:
        labels = (task.name,)
        yield Reading("task_failing", int(task.problem is not None), labels)
        yield Reading("task_failures_total", task.failures, labels)
        yield Reading("task_interval_seconds", task.interval_seconds, labels)
        yield Reading("task_last_duration_seconds", task.duration_seconds, labels)
        if task.succeeded_at:
            yield Reading(
                "task_last_success_timestamp_seconds", task.succeeded_at.timestamp(), labels
            )


def _of_store(counts: Counts) -> Iterator[Reading]:
    totals = counts.totals
    yield Reading("store_size_bytes", counts.store_bytes)
    yield Reading("archive_size_bytes", totals.archive_bytes)
    yield Reading("dead_letters", totals.dead_letters)
    yield Reading("recent_dead_letters", totals.recent_dead_letters)
    yield Reading("recent_drops", totals.recent_drops)
    yield Reading("gaps", totals.gaps)
    yield Reading("recent_gaps", totals.recent_gaps)
    yield Reading("gap_messages", totals.gap_messages)
    yield Reading("notifications_queued", totals.notifications_queued)
    yield Reading("notifications_retrying", totals.notifications_retrying)
    yield Reading("notifications_failed", totals.notifications_failed)
    yield Reading("notification_wait_seconds", totals.notification_wait_seconds)
    for status, count in counts.runs.items():
        yield Reading("runs", count, (status,))
    for rule, states in counts.alerts.items():
        for state, count in states.items():
            yield Reading("alerts", count, (rule, state))
    yield Reading("jobs_left_out", counts.jobs_left_out)
    for name, job in counts.jobs.items():
        yield from _of_job(name, job)


def _of_job(name: str, job: RunningJob) -> Iterator[Reading]:
    yield Reading("job_firing_alerts", job.firing_alerts, (name,))
    yield Reading("job_memory_time_to_limit_seconds", job.seconds_to_limit, (name,))
    for allocator, memory in job.memory.items():
        yield Reading("job_memory_peak_bytes", memory.peak_bytes, (name, allocator))
        yield Reading("job_memory_limit_ratio", memory.limit_ratio, (name, allocator))
    for phase, latency in job.latency.items():
        yield Reading("job_step_p50_seconds", latency.p50_seconds, (name, phase))
        yield Reading("job_step_p95_seconds", latency.p95_seconds, (name, phase))
        yield Reading("job_step_p99_seconds", latency.p99_seconds, (name, phase))


class StatusCollector(Collector):
    def __init__(self, report: Callable[[], Status]) -> None:
        self._report = report

    def collect(self) -> Iterable[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"stepwatch_{name}", text, labels=labels
            )
            for name, (text, *labels) in METRICS.items()
        }
        for reading in list_readings(self._report()):
            assert reading.value is not None
            families[reading.name].add_metric(reading.labels, reading.value)
        return [each for name, each in families.items() if each.samples or name not in _OPTIONAL]
