"""The faults. Each shows that it really struck, and returns once its cause is gone.

The one help that the product gets is a supervisor's: a process that was killed is started again.
"""

import time

import duckdb

from stepwatch.store.database import FILE_NAME
from tests.faults.cluster import NODES
from tests.faults.workload import make_junk

# Halfway, with the steps and the offsets deleted, it leaves a mark and waits while `hold` exists.
MIGRATION = """
    CREATE TABLE internal.old_steps AS FROM internal.steps;
    CREATE TABLE internal.old_offsets AS FROM internal.offsets;
    DELETE FROM internal.steps;
    DELETE FROM internal.offsets;
    COPY (SELECT 1) TO '{mark}';
    CREATE TEMP TABLE waited AS SELECT sleep_ms(length(file) * 1000) FROM glob('{hold}');
    INSERT INTO internal.steps FROM internal.old_steps;
    INSERT INTO internal.offsets FROM internal.old_offsets;
    DROP TABLE internal.old_steps;
    DROP TABLE internal.old_offsets;"""
LAST_MIGRATION = "SELECT max(version) FROM internal.migrations"
# About a gigabyte if nothing stopped it, against a limit of 256 MiB.
GREEDY_QUERY = "SELECT len(list(md5(i::VARCHAR) || repeat('x', 1000))) FROM range(1000000) AS t(i)"
SLOW_QUERY = "SELECT max(hash(i)) FROM range(1000000000000) AS t(i)"


def kill_consumer(rig, noise):
    rig.kill(rig.consumer)
    rig.consumer = rig.restart("consumer", rig.consumer)


def kill_gateway(rig, noise):
    index = noise.randrange(len(rig.gateways))
    rig.kill(rig.gateways[index])
    rig.gateways[index] = rig.restart("gateway", rig.gateways[index])


def kill_migration(rig, noise):
    [(last,)] = rig.query(LAST_MIGRATION)
    mark, hold = rig.release / f"mark-{last}", rig.release / "hold"
    hold.touch()
    rig.kill(rig.consumer)
    sql = MIGRATION.format(mark=mark, hold=hold)
    (rig.release / "migrations" / f"{last + 1:04}_rewrite.sql").write_text(sql)
    migrating = rig.restart("consumer", rig.consumer)
    rig.wait(lambda: mark.exists() or migrating.process.poll() is not None)
    rig.kill(migrating)
    with duckdb.connect(rig.site.data / FILE_NAME, read_only=True) as db:
        assert db.execute(LAST_MIGRATION).fetchall() == [(last,)], "the kill came too late"
    hold.unlink()
    rig.consumer = rig.restart("consumer", migrating)


def lose_leader(rig, noise):
    """The broker stays down until the check is over."""
    rig.cluster.kill(noise.choice(rig.cluster.leaders(list(rig.topics.values()))))


def lose_cluster(rig, noise):
    """It stays down until the consumer has said so and a gateway has refused a publisher."""
    refused = _watch_refusals(rig)
    rig.cluster.kill(*NODES)
    rig.wait(lambda: "Kafka" in (rig.find_problem(rig.consumer) or "") and refused())
    rig.cluster.start()


def fill_disk(rig, noise):
    """The embedded topics share the disk, so there the gateways must refuse as well."""
    services = [rig.consumer] if rig.cluster else [rig.consumer, *rig.gateways]
    refused = _watch_refusals(rig)
    with rig.disk.full([service.process for service in services]) as fill:

        def has_struck():
            fill()
            problem = rig.find_problem(rig.consumer) or ""
            said = any(words in problem for words in ("No space", "too large", "disk"))
            return said and (rig.cluster or refused())

        rig.wait(has_struck)
        # The fault's length, over which the consumer tries to reopen the store.
        time.sleep(noise.uniform(0, 1.5))


def exhaust_memory(rig, noise):
    # On a busy machine, the time can run out before the memory does.
    for _ in range(5):
        answer = rig.send_query(GREEDY_QUERY)
        if "stopped at the limit" not in answer.text:
            break
    assert (answer.status_code, "Out of Memory" in answer.text) == (400, True), answer.text


def exhaust_time(rig, noise):
    answer = rig.send_query(SLOW_QUERY)
    assert (answer.status_code, "stopped at the limit" in answer.text) == (400, True), answer.text


def send_junk(rig, noise):
    junk = [(name, value) for key, name in rig.topics.items() for value in make_junk(key, noise)]
    for position, (_, value) in zip(rig.cluster.put_raw(junk), junk, strict=True):
        rig.ledger.expect_letter(position, value or b"")


def _watch_refusals(rig):
    before = rig.ledger.sent["attempts without an acknowledgement"]
    return lambda: rig.ledger.sent["attempts without an acknowledgement"] > before


# How many of each there are in 200.
SHARES = {
    "kafka": {
        kill_consumer: 36,
        kill_gateway: 28,
        kill_migration: 6,
        lose_leader: 5,
        lose_cluster: 3,
        fill_disk: 14,
        exhaust_memory: 16,
        exhaust_time: 4,
        send_junk: 28,
    },
    "embedded": {kill_consumer: 24, kill_gateway: 20, kill_migration: 4, fill_disk: 12},
}
