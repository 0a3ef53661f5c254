"""Step summaries, alerts and the tfdbg listener, while traces come too fast to be stored."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.fleet_load import STUCK_SECONDS, running_fleet
from benchmarks.recording import count_nodes, record_steps
from benchmarks.targets import report
from benchmarks.watching import describe, watch
from stepwatch.wire.envelope import Origin, Sealer
from tests.support.debugging import watch_options
from tests.support.pipeline import make_step, seal_trace

WORKERS, SECONDS = 1_000, 40
STEPS, COPIES = 100, 120
# One interval of the alert rules, so that no step misses more than one pass.
MOST_SECONDS = 10


def flood(site, steps):
    sealer = Sealer()
    with closing(site.transport.publisher()) as publisher:
        for copy in range(COPIES):
            origin, now = Origin("job", "flood", str(copy)), time.time_ns() // 1000
            timed = [(s, make_step(n, started_at_micros=now + n)) for n, s in enumerate(steps)]
            publisher.publish([seal_trace(sealer, *each, origin=origin) for each in timed])


def debug(server, gateway, stop):
    """For each step of a debugged session: the seconds that it took, and those until its tensor
    could be queried."""
    import tensorflow

    tf, times = tensorflow.compat.v1, []
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = tf.placeholder(tf.float32, [])
        watched = tf.square(inputs, name="watched")
        url = f"grpc://{gateway.grpc}/debugged/run"
        options = watch_options(tf, session, url, node_name_regex_allowlist="watched")
        while not stop.wait(0.5):
            began = time.monotonic()
            session.run(watched, {inputs: 1.0}, options)
            stepped = time.monotonic() - began
            while server.rows("SELECT count(*) AS n FROM debug_tensors")[0]["n"] <= len(times):
                assert time.monotonic() - began < STUCK_SECONDS, "a tensor was never stored"
                time.sleep(0.25)
            times.append((stepped, time.monotonic() - began))
    return times


def main():
    steps = record_steps(STEPS)
    nodes = COPIES * count_nodes(steps)
    with running_fleet(WORKERS, 1) as fleet, ThreadPoolExecutor(2) as pool:
        site, server, *_ = fleet
        gateway, stop = site.start("gateway"), threading.Event()
        flooding = pool.submit(flood, site, steps)
        debugging = pool.submit(debug, server, gateway, stop)
        try:
            _, delays, sizes, _, passes, _ = watch(*fleet, SECONDS)
        finally:
            stop.set()
        debugged_step, tensor_delay = map(max, zip(*debugging.result(), strict=True))
        [stored] = server.rows("SELECT count(*) AS n FROM node_stats")
        flooding.result()
    print(f"{stored['n']:,} of {nodes:,} nodes were stored by the end of the measuring")
    assert stored["n"] < nodes, "the flood ended too soon to show anything"
    describe("a summary, from publish to queryable", delays, "seconds")
    describe("the server's memory", sizes, "MiB")
    met = [
        report("slowest summary, seconds", max(delays), most=MOST_SECONDS),
        report("slowest alert pass, seconds", passes["alerts"], most=MOST_SECONDS),
        report("slowest debugged step, seconds", debugged_step, most=1),
        report("slowest debugged tensor, seconds", tensor_delay, most=MOST_SECONDS),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
