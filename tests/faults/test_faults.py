"""The short form of the fault suite: each kind once."""

import random
from contextlib import closing

import pytest

from stepwatch.store.database import Store
from tests.faults.kinds import SHARES, kill_consumer
from tests.faults.ledger import MismatchError
from tests.faults.rig import open_rig

SEED = 8
PIECES = "internal.letter_pieces"
LAST = f"(SELECT max(letter) FROM {PIECES})"
COPY_LETTER = f"""
    INSERT INTO {PIECES} SELECT * REPLACE (letter + 1 AS letter, {{}} AS position)
    FROM {PIECES} WHERE letter = {LAST}"""
DAMAGE = {
    "DELETE FROM internal.steps WHERE rowid = (SELECT min(rowid) FROM internal.steps)": (
        "steps of .*: 1 lost"
    ),
    "INSERT INTO internal.debug_tensors FROM debug_tensors LIMIT 1": "debug_tensors .*: 1 extra",
    f"DELETE FROM {PIECES} WHERE letter = {LAST}": "dead_letters: 1 lost",
    COPY_LETTER.format("position"): "dead_letters: 1 extra",
    COPY_LETTER.format(-1): "dead_letters: 1 never sent",
    "INSERT INTO internal.rollup_latency FROM internal.rollup_latency LIMIT 1": (
        "rollup_latency .*: 1 extra"
    ),
    "UPDATE internal.rollup_latency SET p95_ms = p95_ms + 0.001": "rollup_latency .*: wrong",
    "UPDATE internal.rollup_memory SET min_held_bytes = NULL": "rollup_memory .*: wrong",
    "UPDATE internal.rollup_jobs SET workers = workers + 1": "rollup_jobs .*: wrong",
    "UPDATE internal.rollup_ops SET calls = calls * 2": "rollup_ops .*: wrong",
    "DELETE FROM internal.rollup_operations": "rollup_operations .* lost",
    "DELETE FROM alerts WHERE rule = 'memory_growth'": "alerts of alerts-1: 1 lost",
    "INSERT INTO alerts FROM alerts WHERE rule = 'memory_limit'": "alerts of alerts-1: 2 extra",
    "UPDATE alerts SET resolved_step = resolved_step + 1": "alerts of alerts-1: 4 lost",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["embedded", pytest.param("kafka", marks=pytest.mark.long)])
def test_what_was_acknowledged_is_stored_once_after_each_fault(tmp_path, transport):
    noise = random.Random(SEED)
    with open_rig(tmp_path, transport, SEED) as rig:
        for fault in SHARES[transport]:
            rig.run(fault, noise)
        rig.finish()
        assert all(rig.ledger.totals().values())


@pytest.mark.long
def test_ledger_notices_a_lost_row_a_doubled_row_and_a_wrong_rollup_or_alert(tmp_path):
    with open_rig(tmp_path, "embedded", SEED) as rig:
        rig.run(kill_consumer, random.Random(SEED))
        rig.kill(rig.consumer)
        with closing(Store(rig.site.data)) as store, store.cursor() as db:

            def query(sql):
                return db.execute(sql).fetchall()

            def check():
                rig.ledger.check(query)
                rig.episodes.check(query)

            check()
            for damage, complaint in DAMAGE.items():
                db.begin()
                db.execute(damage)
                with pytest.raises(MismatchError, match=complaint):
                    check()
                db.rollback()
