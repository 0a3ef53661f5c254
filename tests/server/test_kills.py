"""Kills in quick succession on the embedded topics. Kafka's faults are in tests/faults."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from tests.support.pipeline import make_step, seal_steps, seal_trace
from tests.support.programs import DATA, wait_until

STATS = RunMetadata.FromString((DATA / "cnn_bfc-train-step1.pb").read_bytes()).step_stats
KILLS = 8


def publish_until(stop, transport):
    """Steps, traces, an envelope in parts and a bad one, over and over. Returns how often."""
    noise, sealer = random.Random(7), Sealer()
    large = type(STATS)()
    large.CopyFrom(STATS)
    large.dev_stats[0].node_stats[0].timeline_label = noise.randbytes(1 << 20).hex()
    rounds = 0
    with closing(transport.publisher()) as publisher:
        while not stop.wait(0.03) and rounds < 3000:
            origin = Origin("job", "run", str(rounds % 5))
            steps = [make_step(rounds * 10 + n, rounds, peak_bytes=1) for n in range(10)]
            publisher.publish(
                [
                    seal_trace(sealer, STATS if rounds % 20 else large, steps[0], origin=origin),
                    seal_steps(sealer, steps, origin),
                    seal_steps(sealer, [make_step(id=0)], origin),
                ]
            )
            rounds += 1
    return rounds


def count_steps(consumer):
    return consumer.rows("SELECT count(*) AS n FROM steps")[0]["n"]


@pytest.mark.long
def test_sigkill_at_random_moments_loses_and_repeats_nothing(site):
    noise, stop = random.Random(8), threading.Event()
    eager = {"STEPWATCH_ROLLUP_SECONDS": "0.1"}
    seen = {0}
    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(publish_until, stop, site.transport)
        try:
            for _ in range(KILLS):
                consumer = site.start("consumer", env=eager)
                if noise.random() < 0.7:
                    wait_until(lambda: count_steps(consumer) not in seen)  # noqa: B023
                    seen.add(count_steps(consumer))
                time.sleep(noise.uniform(0, 0.6))
                consumer.process.kill()
                consumer.process.wait()
        finally:
            stop.set()
        rounds = publishing.result()
    assert len(seen) > 2, "the kills must fall among the commits"

    site.run("consumer", "--drain")
    # Repeated steps would be merged away, but nothing would hide a repeated dead letter.
    assert site.sql(
        """SELECT (SELECT [count(*), count(DISTINCT step), count_if(traced)] FROM steps) AS steps,
                  (SELECT count(*) FROM node_stats) AS nodes,
                  (SELECT count(*) FROM dead_letters) AS dead,
                  (SELECT count(*) FROM internal.parts) AS parts,
                  (SELECT sum(steps) FROM rollup_latency WHERE window_minutes = 1) AS rolled_up"""
    ) == [
        {
            "steps": [10 * rounds, 10 * rounds, rounds],
            "nodes": 97 * rounds,
            "dead": rounds,
            "parts": 0,
            "rolled_up": 10 * rounds,
        }
    ]
