-- What is published to a lake, and what is still to be. All but the first stay empty without one.

-- One row. The store gets its id with its first lake or backup.
-- `url` is the last lake that was set, and changes are marked while `is_tracking`.
-- `is_whole` says that the lake has every row that no mark stands for.
CREATE TABLE internal.lake (
    store_id BIGINT, restored_at TIMESTAMPTZ, url VARCHAR, is_tracking BOOLEAN NOT NULL,
    is_whole BOOLEAN NOT NULL, published_at TIMESTAMPTZ);
INSERT INTO internal.lake VALUES (NULL, NULL, NULL, false, false, NULL);

-- The numbers of a table's last commit that was begun, and of the last that is known to be there.
-- Those in the `undo` range were made after the backup that this store was restored from.
CREATE TABLE internal.lake_tables (
    name VARCHAR NOT NULL, columns VARCHAR, begun BIGINT NOT NULL, confirmed BIGINT NOT NULL,
    undo_first BIGINT, undo_last BIGINT);

-- Marks: these rows have changed. A NULL stands for any value. With `removes`, some may be gone.
-- Writers append to the first table, and the publisher moves its marks to the second.
CREATE TABLE internal.lake_changes (
    source VARCHAR NOT NULL, job VARCHAR, run VARCHAR, worker VARCHAR, period BIGINT,
    removes BOOLEAN NOT NULL, first_at TIMESTAMPTZ, last_at TIMESTAMPTZ, row_count BIGINT);
CREATE TABLE internal.lake_pending (
    name VARCHAR NOT NULL, job VARCHAR, run VARCHAR, worker VARCHAR, period BIGINT,
    removes BOOLEAN NOT NULL, first_at TIMESTAMPTZ, last_at TIMESTAMPTZ, row_count BIGINT);

-- For the tables whose writers make no marks: each part as the publisher last saw it.
CREATE TABLE internal.lake_digests (
    name VARCHAR NOT NULL, job VARCHAR, run VARCHAR, period BIGINT,
    first_at TIMESTAMPTZ, last_at TIMESTAMPTZ, digest HUGEINT NOT NULL);
