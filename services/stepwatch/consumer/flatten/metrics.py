"""Logged numbers into rows of `metrics`, and devices' readings into rows of `utilization`."""

import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.nested import Level, bools, require
from stepwatch.consumer.flatten.steps import names, step_keys, times


def metric_rows(logs: Level, origins: pa.Table) -> pa.Table:
    """In the order in which they were logged."""
    require(bools(logs["step"].is_valid()), logs.parent, "a log names no step")
    keys = step_keys(Level(logs["step"], logs.parent, logs.index), origins)
    metrics = logs.below("metrics")
    return metrics.table(
        keys,
        name=names(metrics["name"], logs.parent[metrics.parent], "a metric"),
        value=metrics["value"],
    )


def utilization_rows(readings: Level, origins: pa.Table) -> pa.Table:
    percent = readings["percent"]
    require(
        bools(pc.and_(pc.is_finite(percent), pc.greater_equal(percent, 0))),
        readings.parent,
        "a utilization is negative or not finite",
    )
    return readings.table(
        origins,
        started_at=times(readings, "at_micros"),
        device=names(readings["device"], readings.parent, "a device"),
        percent=percent,
    )
