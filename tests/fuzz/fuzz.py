"""Feeds spoiled inputs to our own decoders. Anything but a result or a clean refusal is a failure.

python -m tests.fuzz.fuzz [--seed N] [--cases N]
"""

import argparse
import gzip
import json
import logging
import resource
import signal
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from random import Random

from fastapi import FastAPI
from fastapi.testclient import TestClient

from stepwatch.errors import BadInputError
from stepwatch.gateway.tfdbg import graphs, naming, sources, tensors, values
from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.queries.guard import Limits
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1 import tfdbg_pb2
from stepwatch.wire.v1.debug_pb2 import WatchedTensor
from stepwatch.wire.v1.envelope_pb2 import COMPRESSION_NONE, TOPIC_STEPS
from stepwatch.wire.v1.tensor_pb2 import TensorProto
from tests.fuzz import samples
from tests.fuzz.mutate import spoil_bytes, spoil_json, spoil_message
from tests.support.pipeline import Pipeline

MOST_BYTES = 3 << 30
MOST_CPU_SECONDS = 5
ROUND_CASES = 250


class TooSlow(BaseException):
    pass


@contextmanager
def capped(seconds, case):
    def give_up(*_):
        raise TooSlow

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except BaseException as error:
        error.add_note(f"in {case}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def make_file(random):
    metadata = spoil_message(random, samples.METADATA).SerializeToString()
    document = random.choice(samples.DOCUMENTS)
    content = random.choice(
        [
            metadata,
            spoil_message(random, samples.XSPACE).SerializeToString(),
            samples.make_event_file(metadata, 1),
            *[spoil_json(random, document)] * 4,
            spoil_bytes(random, json.dumps(document).encode()),
            *[spoil_bytes(random, samples.TABLE)] * 2,
            spoil_bytes(random, samples.METADATA_TEXT),
        ]
    )
    content = gzip.compress(content, mtime=0) if random.random() < 0.1 else content
    return spoil_bytes(random, content) if random.random() < 0.15 else content


def import_file(random, pipeline, name):
    path = pipeline.store.folder / "input"
    path.write_bytes(make_file(random))
    pieces = read_file(path, Labels("job", name))
    return [pipeline.sealer.seal(p.origin, p.topic, p.payload).SerializeToString() for p in pieces]


def make_message(random, pipeline, name):
    payload = spoil_message(random, samples.make_payload(random.randrange(1000)))
    envelope = pipeline.sealer.seal(Origin("job", name, "0"), TOPIC_STEPS, payload)
    match random.randrange(8):
        case 0:
            envelope = spoil_message(random, envelope)
        case 1:
            envelope.compression = COMPRESSION_NONE
            envelope.payload = spoil_bytes(random, payload.SerializeToString())
        case 2:
            return [spoil_bytes(random, envelope.SerializeToString())]
    return [envelope.SerializeToString()]


def read_debugger_event(random, pipeline, name):
    dims = {"dim": [{"size": 3}, {"size": 4}]}
    tensor = TensorProto(dtype=random.randrange(1, 24), tensor_shape=dims, tensor_content=bytes(48))
    row = WatchedTensor(debug_op=random.choice(["DebugIdentity", "DebugNumericSummary"]))
    tensors.describe(row, [spoil_message(random, tensor) for _ in range(random.choice([1, 2]))])
    graph = tfdbg_pb2.GraphDef(node=[{"name": "a", "op": "DebugIdentity", "input": ["b:1"]}])
    graphs.read_graph("cpu", spoil_message(random, graph).SerializeToString())
    sources.read_traceback(spoil_message(random, tfdbg_pb2.CallTraceback()), True)
    sources.read_source_files(spoil_message(random, tfdbg_pb2.DebuggedSourceFiles()), True)
    values.read_metadata(spoil_json(random, {"device": "cpu", "numChunks": 2, "chunkIndex": 1}))
    core = {"global_step": 1, "session_run_index": 2, "input_names": ["a"], "target_nodes": ["b"]}
    naming.read_core(spoil_json(random, core).decode())
    return []


def use_store(pipeline):
    """Whatever was accepted must not stop the work that follows it."""
    pipeline.drain()
    refresh_rollups(pipeline.store)
    pipeline.evaluate()
    failed = pipeline.rows("SELECT summary FROM alerts WHERE rule = 'rule_failed'")
    assert not failed, failed
    Retention(pipeline.store).run(Ages(0, 10**6), datetime(2026, 1, 1, tzinfo=UTC))
    app = FastAPI()
    pages = Pages(pipeline.store, Limits(60, 100_000), lambda: Ingest({}, 0, None))
    app.include_router(dashboard_routes(pages))
    client = TestClient(app)
    asked = [("/", {}), ("/alerts", {})]
    for key in pipeline.rows("SELECT job, run FROM runs WHERE job = 'job' ORDER BY run LIMIT 4"):
        asked += [("/run", key), ("/chart", {**key, "measure": "memory", "allocator": "host"})]
    for path, params in asked:
        answer = client.get(path, params=params)
        assert answer.status_code == 200, (path, params, answer.text[-600:])


def run_round(seed, outcomes):
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:
        for case in range(seed, seed + ROUND_CASES):
            for target in (import_file, make_message, read_debugger_event):
                with capped(MOST_CPU_SECONDS, f"{target.__name__}, case {case}"):
                    try:
                        pipeline.put_raw(*target(Random(case), pipeline, f"run{case % 4}"))
                        outcomes[f"{target.__name__}: went through"] += 1
                    except BadInputError:
                        outcomes[f"{target.__name__}: refused"] += 1
        with capped(20 * MOST_CPU_SECONDS, f"the store of the round from {seed}"):
            use_store(pipeline)
        outcomes["dead letters"] += pipeline.value("SELECT count(*) FROM dead_letters")
        outcomes["steps stored"] += pipeline.value("SELECT count(*) FROM steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=10_000, help="for each of the three targets")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    outcomes = Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.cases, ROUND_CASES):
        run_round(seed, outcomes)
    outcomes["peak MiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(json.dumps(outcomes, indent=1, sort_keys=True))


if __name__ == "__main__":
    main()
