"""The short form of the fleet's faults: three kinds, and then a lake that is damaged."""

import random

import pytest
from deltalake import write_deltalake

from tests.faults.fleet import SHARDS, open_fleet
from tests.faults.fleet_kinds import delete_run, kill_before_commit, stop_object_store
from tests.faults.ledger import MismatchError

SEED = 8


def delete(condition):
    return lambda table, rows: table.delete(condition)


def update(**values):
    return lambda table, rows: table.update(values)


def repeat_a_row(table, rows):
    write_deltalake(table, rows.slice(0, 1), mode="append")


# A table, its damage, and what is then said by each check that must notice.
DAMAGE = [
    (
        "steps",
        delete("run = 'rare'"),
        {"stores": "steps: .* lost", "ledger": "steps of .*: 1 lost"},
    ),
    (
        "debug_tensors",
        repeat_a_row,
        {"stores": "debug_tensors: 1 extra", "ledger": "debug_tensors of .*: 1 extra"},
    ),
    ("dead_letters", repeat_a_row, {"stores": "1 extra", "ledger": "dead_letters: 1 extra"}),
    (
        "rollup_latency",
        update(p95_ms="p95_ms + 0.001"),
        {"stores": "rollup_latency: .* lost", "ledger": "rollup_latency .*: wrong"},
    ),
    (
        "alerts",
        delete("rule = 'straggler'"),
        {"stores": "alerts: .* lost", "alerts": "alerts of .*: 1 lost"},
    ),
    ("workers", update(host="'elsewhere'"), {"stores": "workers: .* lost"}),
    ("metrics", update(shard=f"(shard + 1) % {SHARDS}"), {"stores": "metrics: .* lost"}),
    ("gaps", delete(None), {"stores": "gaps: 1 lost"}),
]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_lake_equals_the_stores_and_the_ledger_after_the_faults_until_it_is_damaged(tmp_path):
    noise = random.Random(SEED)
    with open_fleet(tmp_path, SEED) as fleet:
        fleet.run_in_turn([delete_run, kill_before_commit, stop_object_store], noise)
        fleet.finish()
        assert fleet.ledger.sent["envelopes put on a wrong shard's topics"]
        assert fleet.ledger.sent["rows deleted with their run"]
        for consumer in fleet.consumers:
            fleet.kill(consumer)
        check_damage_is_noticed(fleet)


def check_damage_is_noticed(fleet):
    lake, copies = fleet.lake, fleet.copies
    checks = {
        "stores": copies.check_equal,
        "ledger": lambda: fleet.ledger.check(copies.query),
        "alerts": lambda: fleet.episodes.check(copies.query),
    }
    for name, damage, complaints in DAMAGE:
        whole = lake.read(name)
        damage(lake.open(name), whole)
        copies.copy_lake(lake.read_tables([name]))
        for check, complaint in complaints.items():
            with pytest.raises(MismatchError, match=complaint):
                checks[check]()
        copies.copy_lake({name: whole})
    copies.query("UPDATE stores.ops SET shard = 0")
    with pytest.raises(MismatchError, match="shards of the jobs in ops"):
        copies.check_placement(SHARDS)
