-- `duration_ns` leaves out the ops nested in an op, so that it can be summed. To draw them inside
-- it takes its whole length and its thread. `total_ns` is NULL where nothing is known to nest.
ALTER TABLE internal.profiled_ops ADD COLUMN total_ns BIGINT;
ALTER TABLE internal.profiled_ops ADD COLUMN thread INTEGER;

CREATE OR REPLACE VIEW internal.named_profiled_ops AS
SELECT t.* EXCLUDE (trace_id, started_at), r.started_at, r.* EXCLUDE (started_at)
FROM internal.profiled_ops r JOIN internal.traces t USING (trace_id, started_at);
CREATE OR REPLACE VIEW archive.profiled_ops AS FROM internal.named_profiled_ops WHERE false;

-- The folder may have moved since this view named its files. The store lists them again on opening.
CREATE OR REPLACE VIEW archive.nodes AS FROM internal.named_nodes WHERE false;
CREATE VIEW internal.all_ops AS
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
CREATE OR REPLACE VIEW ops AS SELECT * EXCLUDE (total_ns, thread) FROM internal.all_ops;
