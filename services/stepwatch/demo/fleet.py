"""Starts and stops what feeds the demo."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import resources

from stepwatch.client.delivery.http import GatewayPublisher
from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.phase import parse_phase

WORKERS = 4
LEAKING_WORKER = 2


def publish_recorded_steps(url: str, token: str | None) -> None:
    """One training step and one inference step of a small CNN, traced by TensorFlow."""
    sealer = Sealer()
    with closing(GatewayPublisher(url, token)) as publisher:
        for phase in ("train", "infer"):
            recording = resources.files(__package__) / "steps" / f"cnn_bfc-{phase}-step1.pb"
            with resources.as_file(recording) as path:
                pieces = list(read_file(path, Labels("cnn", "recorded", phase=parse_phase(phase))))
            publisher.publish([sealer.seal(p.origin, p.topic, p.payload) for p in pieces])


@contextmanager
def training(url: str, run: str, token: str | None) -> Iterator[None]:
    """The workers end when their input closes, so they never outlive this process."""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    if token is not None:
        environment["STEPWATCH_TOKEN"] = token
    workers = []
    try:
        for number in range(WORKERS):
            command = [sys.executable, "-m", "stepwatch.demo.trainer", url, run, str(number)]
            command += ["leak"] if number == LEAKING_WORKER else []
            workers.append(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, start_new_session=True
                )
            )
        yield
    finally:
        for worker in workers:
            assert worker.stdin is not None
            worker.stdin.close()
        for worker in workers:
            worker.wait()
