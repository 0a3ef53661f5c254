"""Payload bytes in, Arrow tables out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.debug import debug_tables
from stepwatch.consumer.flatten.metrics import metric_rows, utilization_rows
from stepwatch.consumer.flatten.nested import Level, bools, copy_rows, decode, labels, require
from stepwatch.consumer.flatten.operations import operation_rows
from stepwatch.consumer.flatten.peaks import peak_rows
from stepwatch.consumer.flatten.sites import site_rows
from stepwatch.consumer.flatten.steps import blank_to_null, memory_rows, step_keys, step_rows, times
from stepwatch.consumer.flatten.traces import trace_ids, trace_tables, without_traces
from stepwatch.consumer.flatten.tree import Tree
from stepwatch.wire.frames import remove_source
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN

_STATUSES = [None, "running", "finished", "failed", "stopped"]
_TEXTS = ("error", "traceback", "host", "command", "git_commit", "gpu_model")


@dataclass(frozen=True)
class Rows:
    """`traces`, `debug` and `readings` are by table name, and empty if the batch has none."""

    heartbeats: pa.Table
    steps: pa.Table
    memory: pa.Table
    operations: pa.Table
    drops: pa.Table
    sites: pa.Table
    traces: dict[str, pa.Table]
    debug: dict[str, pa.Table]
    readings: dict[str, pa.Table]
    # The keys of the steps and samples whose start is the time of a file.
    file_dated: list[pa.Table]

    def count_trace_bytes(self) -> int:
        return sum(table.nbytes for table in self.traces.values())

    def without_source(self) -> "Rows":
        """The debugger's listener has removed its own."""
        tracebacks = [
            text and remove_source(text) for text in self.heartbeats["traceback"].to_pylist()
        ]
        stacks = [[f | {"code": ""} for f in stack] for stack in self.sites["stack"].to_pylist()]
        return replace(
            self,
            heartbeats=_set_column(self.heartbeats, "traceback", tracebacks),
            sites=_set_column(self.sites, "stack", stacks),
        )

    @classmethod
    def join(cls, batches: Sequence["Rows"]) -> "Rows":
        """A trace that several batches hold is kept from the first."""
        traces: dict[str, pa.Table] = {}
        for batch in batches:
            new = batch.traces
            if new and traces:
                ids = new["internal.traces"]["trace_id"]
                repeated = pc.is_in(ids, traces["internal.traces"]["trace_id"])
                new = without_traces(new, ids.filter(repeated))
            traces = _join_by_name([traces, new])
        return cls(
            pa.concat_tables(batch.heartbeats for batch in batches),
            pa.concat_tables(batch.steps for batch in batches),
            pa.concat_tables(batch.memory for batch in batches),
            pa.concat_tables(batch.operations for batch in batches),
            pa.concat_tables(batch.drops for batch in batches),
            pa.concat_tables(batch.sites for batch in batches),
            traces,
            _join_by_name([batch.debug for batch in batches]),
            _join_by_name([batch.readings for batch in batches]),
            [keys for batch in batches for keys in batch.file_dated],
        )


def _set_column(table: pa.Table, name: str, values: Sequence[object]) -> pa.Table:
    field = table.schema.field(name)
    return table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))


def _join_by_name(batches: list[dict[str, pa.Table]]) -> dict[str, pa.Table]:
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {
        name: pa.concat_tables(batch[name] for batch in batches if name in batch) for name in names
    }


def flatten(origins: pa.Table, payloads: Sequence[bytes]) -> Rows:
    """`origins` has each payload's job, run and worker.

    Raises `BadPayloadsError` at the first check that any payload fails.
    """
    batch = decode(payloads)
    timed = Level.of(batch["steps"])
    keys = step_keys(timed, origins)
    steps, memory = [step_rows(timed, keys)], [memory_rows(timed, keys)]

    file_dated = []
    samples = Level.of(batch["samples"])
    if len(samples):
        keys = step_keys(samples, origins)
        memory.append(memory_rows(samples, keys))
        file_dated.append(keys.filter(samples["dated_by_file"]))

    tables = {}
    traces = Level.of(batch["traces"])
    if len(traces):
        traces, traced, keys, ids = _distinct(traces, origins)
        file_dated.append(keys.filter(traced["dated_by_file"]))
        tree = Tree(traces)
        steps.append(step_rows(traced, keys, tree.spans_ms()))
        memory += [memory_rows(traced, keys), peak_rows(tree, keys)]
        tables = trace_tables(tree, keys, ids)

    def own(rows: pa.Table) -> pa.Table:
        return copy_rows(rows) if tables else rows

    readings = {}
    if len(logs := Level.of(batch["logs"])):
        readings["metrics"] = own(metric_rows(logs, origins))
    if len(utilization := Level.of(batch["utilization"])):
        readings["utilization"] = own(utilization_rows(utilization, origins))

    return Rows(
        own(_heartbeats(batch["heartbeat"], origins)),
        own(pa.concat_tables(steps)),
        own(pa.concat_tables(memory)),
        own(operation_rows(Level.of(batch["operations"]), origins)),
        own(_drops(Level.of(batch["drops"]), origins)),
        own(site_rows(Level.of(batch["diagnoses"]), origins)),
        tables,
        debug_tables(batch["debug"], origins),
        readings,
        [own(keys) for keys in file_dated if keys.num_rows],
    )


def _distinct(traces: Level, origins: pa.Table) -> tuple[Level, Level, pa.Table, np.ndarray]:
    """The traces, their steps, keys and ids, with each trace once."""
    require(bools(traces["step"].is_valid()), traces.parent, "a trace names no step")
    steps = Level(traces["step"], traces.parent, traces.index)
    keys = step_keys(steps, origins)
    ids = trace_ids(traces, keys)
    first = np.sort(np.unique(ids, return_index=True)[1])
    if len(first) == len(ids):
        return traces, steps, keys, ids
    return _distinct(traces.take(first), origins)


def _drops(drops: Level, origins: pa.Table) -> pa.Table:
    return drops.table(
        origins, reported_at=times(drops, "at_micros"), **drops.columns("reason", "count")
    )


def _heartbeats(column: pa.StructArray, origins: pa.Table) -> pa.Table:
    rows = np.flatnonzero(bools(column.is_valid()))
    beats = Level(column.take(rows), rows, np.zeros_like(rows))
    status = beats.ints("status")
    require((status > 0) & (status < len(_STATUSES)), rows, "a heartbeat has an unknown status")
    return beats.table(
        origins,
        heartbeat_at=times(beats, "at_micros"),
        process_started_at=times(beats, "started_at_micros"),
        status=labels(_STATUSES, status),
        trains=pc.equal(beats["phase"], PHASE_TRAIN),
        tags=beats.mapping("tags"),
        **beats.columns("pid", "exit_code", "signal"),
        **{name: blank_to_null(beats[name]) for name in _TEXTS},
    )
