-- DuckDB reads and checkpoints 2,048 rows at once, whatever their size, so a few hundred large dead
-- letters took all of its memory. Each letter is now kept in pieces of 15,000 bytes. That is a
-- multiple of three, so the pieces can be joined as base64: there is no aggregate for blobs.

-- Reading the old rows can take twice their size. Opening the store sets its own limit again.
SET memory_limit = '2GiB';

CREATE SEQUENCE internal.letter_numbers;

CREATE TABLE internal.letter_pieces (
    letter BIGINT NOT NULL,
    piece INTEGER NOT NULL,
    topic VARCHAR NOT NULL,
    partition INTEGER NOT NULL,
    position BIGINT NOT NULL,
    received_at TIMESTAMPTZ NOT NULL,
    reason VARCHAR NOT NULL,
    -- Of the whole letter.
    size_bytes BIGINT NOT NULL,
    -- Envelopes are compressed already.
    bytes BLOB NOT NULL USING COMPRESSION uncompressed
);

-- The bytes are cut before `unnest`, which would copy a whole letter for each of its pieces.
INSERT INTO internal.letter_pieces BY NAME
SELECT * EXCLUDE (bytes), rowid - (SELECT max(rowid) FROM dead_letters) AS letter,
       octet_length(bytes) AS size_bytes,
       unnest([{'piece': n, 'bytes': bytes[n * 15000 + 1 : (n + 1) * 15000]}
               FOR n IN range(greatest((octet_length(bytes) + 14999) // 15000, 1))],
              recursive := true)
FROM dead_letters;

DROP TABLE dead_letters;

CREATE VIEW internal.letters AS
SELECT * EXCLUDE (piece, bytes) FROM internal.letter_pieces WHERE piece = 0;

CREATE VIEW internal.whole_letters AS
SELECT letter, topic, partition, position, received_at, reason,
       from_base64(string_agg(to_base64(bytes), '' ORDER BY piece)) AS bytes
FROM internal.letter_pieces GROUP BY ALL;

CREATE VIEW dead_letters AS SELECT * EXCLUDE (letter) FROM internal.whole_letters ORDER BY letter;
