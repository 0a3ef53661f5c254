-- No table has a primary key, which would double insert time and file size. Rows change by DELETE
-- and INSERT: after an UPDATE, any open reader blocks checkpoints.
-- Descriptions of the public tables are in stepwatch/store/comments.toml.

-- The next offset to read.
CREATE TABLE internal.offsets (
    topic VARCHAR NOT NULL,
    partition INTEGER NOT NULL,
    incarnation VARCHAR NOT NULL,
    next_offset BIGINT NOT NULL
);

-- The envelopes already stored, as inclusive ranges of sequence numbers.
CREATE TABLE internal.received (
    producer_id VARCHAR NOT NULL,
    first_sequence BIGINT NOT NULL,
    last_sequence BIGINT NOT NULL
);

-- Parts of envelopes whose other parts have not arrived.
CREATE TABLE internal.parts (
    producer_id VARCHAR NOT NULL,
    sequence BIGINT NOT NULL,
    part_count INTEGER NOT NULL,
    part_index INTEGER NOT NULL,
    topic VARCHAR NOT NULL,
    partition INTEGER NOT NULL,
    position BIGINT NOT NULL,
    received_at TIMESTAMPTZ NOT NULL,
    bytes BLOB NOT NULL
);

CREATE TABLE drops (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    reported_at TIMESTAMPTZ NOT NULL,
    reason VARCHAR NOT NULL,
    count BIGINT NOT NULL
);

CREATE TABLE gaps (
    topic VARCHAR NOT NULL,
    partition INTEGER NOT NULL,
    first_offset BIGINT NOT NULL,
    last_offset BIGINT,
    count BIGINT,
    reason VARCHAR NOT NULL,
    detail VARCHAR NOT NULL,
    noticed_at TIMESTAMPTZ NOT NULL
);

CREATE TABLE dead_letters (
    topic VARCHAR NOT NULL,
    partition INTEGER NOT NULL,
    position BIGINT NOT NULL,
    received_at TIMESTAMPTZ NOT NULL,
    reason VARCHAR NOT NULL,
    bytes BLOB NOT NULL
);
