"""The record of stored envelopes, when a store gets only some of a sealer's."""

from stepwatch.wire.envelope import Origin, Sealer
from tests.support.pipeline import make_step, seal_steps

RANGES = "SELECT first_sequence, last_sequence FROM internal.received ORDER BY ALL"


def test_store_with_some_of_a_sealers_runs_keeps_one_range_for_each(pipeline):
    origins = [Origin("a", "1"), Origin("b", "1"), Origin("a", "2"), Origin("a", "2", "other")]
    sealer = Sealer()
    sent = [seal_steps(sealer, [make_step()], origin) for origin in origins * 20]
    pipeline.send(*(envelope for envelope in sent if envelope.job == "a"))
    assert pipeline.tuples(RANGES) == [(1, 20), (1, 40)]


def test_holes_of_a_foreign_producer_are_not_rewritten_and_can_be_filled(pipeline):
    def send(*sequences):
        envelopes = [seal_steps(Sealer(), [make_step(sequence % 1000)]) for sequence in sequences]
        for envelope, sequence in zip(envelopes, sequences, strict=True):
            envelope.producer_id, envelope.sequence = "foreign", sequence
        pipeline.send(*envelopes)

    rows = "SELECT rowid, first_sequence FROM internal.received WHERE first_sequence < 9"
    send(1, 3, 5, 7, 9)
    before = pipeline.tuples(rows)
    send(10, 12, 2**63 - 1)
    assert pipeline.tuples(rows) == before
    send(4)
    send(1, 3, 4, 5, 10, 2**63 - 1)
    assert pipeline.tuples(RANGES) == [(1, 1), (3, 5), (7, 7), (9, 10), (12, 12), (2**63 - 1,) * 2]
    assert pipeline.value("SELECT count(*) FROM steps") == 9
