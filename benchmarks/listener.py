"""The time that debugging adds to a step: our listener, beside one that does nothing."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np

import stepwatch
from stepwatch.wire import rpc
from stepwatch.wire.v1.tfdbg_pb2 import Event
from tests.support.debugging import watch_options
from tests.support.programs import free_port
from tests.support.site import Site

TENSORS, STEPS, ROUNDS, TARGET = 100, 100, 7, 1.5


def do_nothing(port):
    """It only tells values from the events that need a reply."""

    def send_events(events, _):
        return (b"" for data in events if not Event.FromString(data).HasField("summary"))

    handlers = {"SendEvents": grpc.stream_stream_rpc_method_handler(send_events)}
    service = grpc.method_handlers_generic_handler(rpc.LISTENER, handlers)
    server = grpc.server(ThreadPoolExecutor(8), [service], options=rpc.ANY_SIZE)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    print(flush=True)
    sys.stdin.read()


def measure(urls):
    """Mean milliseconds a step, so that work put off to another thread counts too."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    tf = tensorflow.compat.v1
    feed = np.random.default_rng(0).random(16)
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = hidden = tf.placeholder(tf.float32, [16])
        for _ in range(TENSORS):
            hidden = tf.maximum(hidden, inputs, name="watched")
        options = {
            name: url and watch_options(tf, session, url, node_name_regex_allowlist="watched")
            for name, url in urls.items()
        }
        rounds = {name: [] for name in urls}
        for _ in range(ROUNDS):
            for name in urls:
                session.run(hidden, {inputs: feed}, options[name])
                start = time.perf_counter()
                for _ in range(STEPS):
                    session.run(hidden, {inputs: feed}, options[name])
                rounds[name].append((time.perf_counter() - start) / STEPS * 1000)
    return {name: statistics.median(times) for name, times in rounds.items()}


def main():
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.listener", str(port)]
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Site(Path(folder))) as site,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idle,
    ):
        idle.stdout.readline()
        gateway = site.start("gateway")
        with stepwatch.init("relayed", url=gateway.url) as run:
            times = measure(
                {
                    "no debugger": None,
                    "idle listener": f"grpc://127.0.0.1:{port}",
                    "stepwatch": f"grpc://{gateway.grpc}/job/run",
                    "through the relay": run.debug_url(gateway.grpc),
                }
            )
        gateway.stop()
        [stored] = site.sql("SELECT count(*) AS rows FROM debug_tensors")
    assert stored["rows"] == 2 * TENSORS * (STEPS + 1) * ROUNDS, stored
    plain = times.pop("no debugger")
    ratios = {name: (ms - plain) / (times["idle listener"] - plain) for name, ms in times.items()}
    for name, ms in times.items():
        print(f"{name:>17}: {ms - plain:5.1f} ms added to a step, {ratios[name]:.2f} times")
    print(f"{TENSORS} tensors; medians of {ROUNDS} rounds; the target for stepwatch is {TARGET}")
    return 0 if ratios["stepwatch"] <= TARGET else 1


if __name__ == "__main__":
    sys.exit(do_nothing(sys.argv[1]) if sys.argv[1:] else main())
