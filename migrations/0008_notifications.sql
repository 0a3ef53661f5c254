-- One row per firing group, from when it is first seen unsilenced until none of its alerts fires.
-- `fired_at` is by the producer's clock, the other times by ours. `told` names the receivers that
-- it was announced to.
CREATE TABLE internal.alert_groups (
    id VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    rule VARCHAR NOT NULL,
    fired_at TIMESTAMPTZ,
    seen_at TIMESTAMPTZ NOT NULL,
    refreshed_at TIMESTAMPTZ NOT NULL,
    told VARCHAR[] NOT NULL
);

-- One row per message and receiver. Within a group, a receiver gets them in order of `serial`.
CREATE TABLE internal.outbox (
    id VARCHAR NOT NULL,
    serial BIGINT NOT NULL,
    receiver VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    rule VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,
    body VARCHAR NOT NULL,
    queued_at TIMESTAMPTZ NOT NULL,
    next_attempt_at TIMESTAMPTZ,
    state VARCHAR NOT NULL,
    attempts BIGINT NOT NULL,
    sent_at TIMESTAMPTZ,
    last_error VARCHAR
);

CREATE VIEW notifications AS
SELECT
    id, receiver, job, run, rule, kind, state, attempts, queued_at, next_attempt_at, sent_at,
    last_error
FROM internal.outbox;
