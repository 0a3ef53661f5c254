"""The faults. Each shows that it really struck, and returns once its cause is gone.

The one help that the product gets is a supervisor's: a service that was killed is started again.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import duckdb

from stepwatch.alerts.process.handle import MODULE as RULES_MODULE
from stepwatch.store.database import FILE_NAME
from tests.faults.cluster import NODES
from tests.faults.workload import make_junk
from tests.support.processes import find_children, has_ended, kill_all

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
    """Its own processes must end with it."""
    children = find_children(rig.consumer.process.pid, "stepwatch")
    rig.kill(rig.consumer)
    rig.wait(lambda: all(map(has_ended, children)))
    rig.consumer = rig.restart("consumer", rig.consumer)


def kill_rules(rig, noise):
    """The consumer must count the failure, and start another process by itself."""
    failures = rig.count_failures("alerts")
    kill_all(rig.wait(lambda: find_children(rig.consumer.process.pid, RULES_MODULE)))
    rig.wait(lambda: rig.count_failures("alerts") > failures)


def kill_queries(rig, noise):
    """Every query process, again and again, until a query that was running has failed for it."""
    with ThreadPoolExecutor(1) as pool:

        def has_struck():
            asking = pool.submit(
                rig.ask, rig.consumer, "POST", "/v1/query", json={"sql": SLOW_QUERY}
            )
            while not asking.done():
                # Not a wait for anything: it draws the moment of the kill.
                time.sleep(noise.uniform(0.1, 1))
                kill_all(find_children(rig.consumer.process.pid, "stepwatch.queries"))
            answer = asking.result()
            assert answer.status_code != 200, answer.text
            return "stopped at the limit" not in answer.text

        rig.wait(has_struck)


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
        answer = rig.send_query(rig.consumer, GREEDY_QUERY)
        if "stopped at the limit" not in answer.text:
            break
    assert (answer.status_code, "memory limit" in answer.text) == (400, True), answer.text


def exhaust_time(rig, noise):
    answer = rig.send_query(rig.consumer, SLOW_QUERY)
    assert (answer.status_code, "stopped at the limit" in answer.text) == (400, True), answer.text


def send_junk(rig, noise):
    junk = [(name, value) for key, name in rig.topics.items() for value in make_junk(key, noise)]
    for position, (_, value) in zip(rig.cluster.put_raw(junk), junk, strict=True):
        rig.ledger.expect_letter(position, value or b"")


def _watch_refusals(rig):
    before = rig.ledger.sent["attempts without an acknowledgement"]
    return lambda: rig.ledger.sent["attempts without an acknowledgement"] > before


# These strike while alerts are open, and the alerts are checked too.
AMID_ALERTS = (kill_consumer, kill_rules, kill_queries)

# How many of each there are in 200.
SHARES = {
    "kafka": {
        kill_consumer: 28,
        kill_rules: 14,
        kill_queries: 8,
        kill_gateway: 22,
        kill_migration: 6,
        lose_leader: 5,
        lose_cluster: 3,
        fill_disk: 14,
        exhaust_memory: 16,
        exhaust_time: 4,
        send_junk: 20,
    },
    "embedded": {
        kill_consumer: 18,
        kill_rules: 10,
        kill_queries: 6,
        kill_gateway: 12,
        kill_migration: 4,
        fill_disk: 10,
    },
}
