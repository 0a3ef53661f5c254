-- Old rows move from a table in `internal` to Parquet files, which the view of the same name in
-- `archive` reads. The public names cover both.
CREATE SCHEMA archive;

-- The files that hold rows. A change here commits with the change of the view, and with the rows'
-- leaving or entering their table. Paths are relative to the archive's folder.
CREATE TABLE internal.archive_files (
    name VARCHAR NOT NULL,
    path VARCHAR NOT NULL,
    first_at TIMESTAMPTZ NOT NULL,
    last_at TIMESTAMPTZ NOT NULL,
    row_count BIGINT NOT NULL,
    size_bytes BIGINT NOT NULL
);

-- A file is named here before it is written. No other file is ever removed, so a new store cannot
-- wipe the archive of a lost one.
CREATE TABLE internal.written_files (path VARCHAR NOT NULL);

-- Where recent backups would resume. The embedded topics are not trimmed past it.
CREATE TABLE internal.backup_offsets (
    taken_at TIMESTAMPTZ NOT NULL,
    topic VARCHAR NOT NULL,
    partition INTEGER NOT NULL,
    incarnation VARCHAR NOT NULL,
    next_offset BIGINT NOT NULL
);

CREATE VIEW archive.steps AS FROM internal.steps WHERE false;
CREATE VIEW archive.step_memory AS FROM internal.step_memory WHERE false;
CREATE VIEW archive.operations AS FROM internal.operations WHERE false;
CREATE VIEW archive.debug_tensors AS FROM internal.debug_tensors WHERE false;
CREATE VIEW archive.rollup_latency AS FROM internal.rollup_latency WHERE false;
CREATE VIEW archive.rollup_memory AS FROM internal.rollup_memory WHERE false;
CREATE VIEW archive.rollup_jobs AS FROM internal.rollup_jobs WHERE false;
CREATE VIEW archive.rollup_ops AS FROM internal.rollup_ops WHERE false;
CREATE VIEW archive.rollup_operations AS FROM internal.rollup_operations WHERE false;
CREATE VIEW archive.traces AS FROM internal.traces WHERE false;
CREATE VIEW archive.nodes AS FROM internal.named_nodes WHERE false;
CREATE VIEW archive.devices AS FROM internal.named_devices WHERE false;
CREATE VIEW archive.node_memory AS FROM internal.named_node_memory WHERE false;
CREATE VIEW archive.node_allocations AS FROM internal.named_node_allocations WHERE false;
CREATE VIEW archive.node_outputs AS FROM internal.named_node_outputs WHERE false;
CREATE VIEW archive.node_references AS FROM internal.named_node_references WHERE false;
CREATE VIEW archive.profiled_ops AS FROM internal.named_profiled_ops WHERE false;

CREATE VIEW steps AS FROM internal.steps UNION ALL BY NAME FROM archive.steps;
CREATE VIEW step_memory AS FROM internal.step_memory UNION ALL BY NAME FROM archive.step_memory;
CREATE VIEW operations AS FROM internal.operations UNION ALL BY NAME FROM archive.operations;
CREATE VIEW debug_tensors AS
FROM internal.debug_tensors UNION ALL BY NAME FROM archive.debug_tensors;
CREATE VIEW internal.all_latency AS
FROM internal.rollup_latency UNION ALL BY NAME FROM archive.rollup_latency;
CREATE VIEW rollup_latency AS SELECT * EXCLUDE (histogram) FROM internal.all_latency;
CREATE VIEW rollup_memory AS
FROM internal.rollup_memory UNION ALL BY NAME FROM archive.rollup_memory;
CREATE VIEW rollup_jobs AS FROM internal.rollup_jobs UNION ALL BY NAME FROM archive.rollup_jobs;
CREATE VIEW rollup_ops AS FROM internal.rollup_ops UNION ALL BY NAME FROM archive.rollup_ops;
CREATE VIEW rollup_operations AS
FROM internal.rollup_operations UNION ALL BY NAME FROM archive.rollup_operations;
CREATE VIEW node_memory AS
FROM internal.named_node_memory UNION ALL BY NAME FROM archive.node_memory;
CREATE VIEW node_allocations AS
FROM internal.named_node_allocations UNION ALL BY NAME FROM archive.node_allocations;
CREATE VIEW node_outputs AS
FROM internal.named_node_outputs UNION ALL BY NAME FROM archive.node_outputs;
CREATE VIEW node_references AS
FROM internal.named_node_references UNION ALL BY NAME FROM archive.node_references;
CREATE VIEW internal.all_traces AS FROM internal.traces UNION ALL BY NAME FROM archive.traces;
CREATE VIEW internal.all_nodes AS FROM internal.named_nodes UNION ALL BY NAME FROM archive.nodes;

CREATE VIEW trace_devices AS
SELECT * EXCLUDE (op_device)
FROM (FROM internal.named_devices UNION ALL BY NAME FROM archive.devices);

-- How many microsecond marks lie in a stretch of nanoseconds. It must match flatten/traces.py.
CREATE MACRO internal.micros(start, nanos) AS
greatest(nanos, 0) // 1000 + (greatest(start, 0) % 1000 + greatest(nanos, 0) % 1000) // 1000;

CREATE VIEW node_stats AS
SELECT job, run, worker, phase, step, step_id, started_at, device, thread_name, trace_id,
       node_index, device_index, node_name, timeline_label, thread_id,
       xor(all_start_micros_xor, internal.micros(0, all_start_nanos))
           AS all_start_micros,
       xor(op_start_rel_micros_xor, internal.micros(all_start_nanos, op_start_rel_nanos))
           AS op_start_rel_micros,
       xor(op_end_rel_micros_xor, internal.micros(all_start_nanos, op_end_rel_nanos))
           AS op_end_rel_micros,
       xor(all_end_rel_micros_xor, internal.micros(all_start_nanos, all_end_rel_nanos))
           AS all_end_rel_micros,
       xor(scheduled_micros_xor, internal.micros(0, scheduled_nanos))
           AS scheduled_micros,
       all_start_nanos, op_start_rel_nanos, op_end_rel_nanos, all_end_rel_nanos, scheduled_nanos,
       temp_memory_size, persistent_memory_size, persistent_tensor_alloc_ids,
       device_temp_memory_size, device_persistent_memory_size, device_persistent_tensor_alloc_ids
FROM internal.all_nodes;

-- Old files have microseconds alone, and one message can mix both.
CREATE MACRO internal.nanoseconds(nanos, micros) AS
CASE
    WHEN nanos > 0 THEN nanos
    WHEN nanos = 0 AND micros BETWEEN 0 AND 9000000000000000 THEN micros * 1000
END;

CREATE VIEW ops AS
SELECT job, run, worker, phase, step, step_id, started_at,
       op_device AS device,
       lane,
       coalesce(op_node, node_name) AS node,
       op_type,
       nullif(internal.nanoseconds(all_start_nanos, all_start_micros_xor), 0) AS start_ns,
       internal.nanoseconds(all_end_rel_nanos, all_end_rel_micros_xor) AS duration_ns,
       allocated_bytes,
       trace_id,
       node_index
FROM internal.all_nodes
WHERE lane IS NOT NULL
UNION ALL BY NAME FROM internal.named_profiled_ops
UNION ALL BY NAME FROM archive.profiled_ops;
