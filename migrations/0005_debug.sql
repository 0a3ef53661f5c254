CREATE TABLE internal.debug_tensors (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR,
    step BIGINT,
    step_id BIGINT,
    started_at TIMESTAMPTZ NOT NULL,
    watched_at TIMESTAMPTZ NOT NULL,
    device VARCHAR,
    node VARCHAR NOT NULL,
    output_slot INTEGER NOT NULL,
    debug_op VARCHAR NOT NULL,
    dtype VARCHAR,
    shape BIGINT[],
    element_count BIGINT,
    size_bytes BIGINT,
    nan_count BIGINT,
    inf_count BIGINT,
    min DOUBLE,
    max DOUBLE,
    mean DOUBLE,
    numbers DOUBLE[],
    texts VARCHAR[],
    note VARCHAR
);

CREATE TABLE graph_nodes (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    device VARCHAR NOT NULL,
    node VARCHAR NOT NULL,
    op_type VARCHAR NOT NULL,
    inputs VARCHAR[] NOT NULL
);

-- Stacks and source texts are stored once for all runs, under a hash of their content.
CREATE TABLE internal.stacks (
    stack_id BIGINT NOT NULL,
    frames STRUCT(file VARCHAR, line INTEGER, function VARCHAR, code VARCHAR, is_user BOOLEAN)[]
);

CREATE TABLE internal.source_texts (
    text_id BIGINT NOT NULL,
    lines VARCHAR[] NOT NULL
);

CREATE TABLE internal.calls (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,
    call_key VARCHAR NOT NULL,
    graph_version BIGINT NOT NULL,
    stack_id BIGINT NOT NULL
);

CREATE TABLE internal.op_stacks (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    node VARCHAR NOT NULL,
    stack_id BIGINT NOT NULL
);

CREATE TABLE internal.files (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    host VARCHAR NOT NULL,
    file VARCHAR NOT NULL,
    modified_at TIMESTAMPTZ,
    size_bytes BIGINT NOT NULL,
    text_id BIGINT
);

CREATE VIEW source_files AS
SELECT files.* EXCLUDE (text_id), array_to_string(lines, chr(10)) AS text
FROM internal.files LEFT JOIN internal.source_texts USING (text_id);

CREATE VIEW internal.source_lines AS
SELECT job, run, file, generate_subscripts(lines, 1) AS line, trim(unnest(lines)) AS code
FROM internal.files JOIN internal.source_texts USING (text_id);

CREATE VIEW tracebacks AS
SELECT * EXCLUDE (frame), frame.file, frame.line, frame.function,
       nullif(frame.code, '') AS code, frame.is_user
FROM (
    SELECT job, run, worker, kind, nullif(call_key, '') AS call_key,
           nullif(graph_version, 0) AS graph_version, stack_id,
           generate_subscripts(frames, 1) - 1 AS depth, unnest(frames) AS frame
    FROM internal.calls JOIN internal.stacks USING (stack_id)
);

-- TensorFlow sends an op's frames without their text, so that comes from the file.
CREATE VIEW op_sources AS
SELECT job, run, node, file, line, function, coalesce(nullif(sent, ''), code) AS code, stack
FROM (
    SELECT job, run, node, stack, own.file, own.line, own.function, own.code AS sent
    FROM internal.op_stacks
    JOIN (SELECT stack_id, frames AS stack, list_filter(frames, lambda f: f.is_user)[-1] AS own
          FROM internal.stacks) USING (stack_id)
)
LEFT JOIN internal.source_lines USING (job, run, file, line);
