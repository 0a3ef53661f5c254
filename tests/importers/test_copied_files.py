import json
import os
import pickle

import pytest

from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.importers.snapshots.test_memory_snapshot import block, segment
from tests.importers.test_folders import kineto, xplane

NODE = {"node_name": "add", "all_start_micros": 5, "all_end_rel_micros": 2}
TIMELINE = [
    {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "/cpu:0 Compute"}},
    {"ph": "X", "cat": "Op", "name": "Add", "pid": 1, "ts": 5, "dur": 2},
]
FILES = {
    "kineto": kineto(start=50),
    "xplane": xplane(),
    "timeline": json.dumps({"traceEvents": TIMELINE}).encode(),
    "stats": StepStats(dev_stats=[{"device": "/cpu:0", "node_stats": [NODE]}]).SerializeToString(),
    "snapshot": pickle.dumps([segment(block(512))], 4),
}
MONDAY, FRIDAY = 1_700_000_000, 1_700_400_000


def pieces(folder, name, saved_at):
    path = folder / name
    path.write_bytes(FILES[name])
    os.utime(path, (saved_at, saved_at))
    return list(read_file(path, Labels("job", name)))


def send(pipeline, pieces):
    pipeline.send(*(pipeline.sealer.seal(p.origin, p.topic, p.payload) for p in pieces))


def stored(pipeline):
    tables = ("steps", "step_memory", "ops", "node_stats", "memory_sites")
    return {table: pipeline.tuples(f"FROM {table} ORDER BY ALL") for table in tables}


@pytest.mark.parametrize("first_is_marked", [True, False], ids=["now", "by a release"])
def test_copy_with_another_time_adds_nothing(pipeline, tmp_path, first_is_marked):
    first = [piece for name in FILES for piece in pieces(tmp_path, name, MONDAY)]
    for piece in [] if first_is_marked else first:
        for step in [*piece.payload.samples, *(trace.step for trace in piece.payload.traces)]:
            step.dated_by_file = False
    send(pipeline, first)
    before = stored(pipeline)
    assert len(before["steps"]) == 5
    assert len(before["memory_sites"]) == 1
    send(pipeline, [piece for name in FILES for piece in pieces(tmp_path, name, FRIDAY)])
    assert stored(pipeline) == before


def test_file_and_its_copy_that_arrive_together_are_stored_once(pipeline, tmp_path):
    send(pipeline, [p for at in (FRIDAY, MONDAY) for n in FILES for p in pieces(tmp_path, n, at)])
    counts = {table: len(rows) for table, rows in stored(pipeline).items()}
    assert counts == {"steps": 5, "step_memory": 3, "ops": 9, "node_stats": 2, "memory_sites": 1}


def test_copy_completes_a_step_whose_import_was_cut_short(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("stepwatch.importers.traces.formats.SLICE_BYTES", 1)
    send(pipeline, pieces(tmp_path, "kineto", MONDAY)[:1])
    send(pipeline, pieces(tmp_path, "kineto", FRIDAY))
    assert pipeline.tuples(
        "SELECT step, count(*) FROM ops JOIN steps USING (step, started_at) GROUP BY 1 ORDER BY 1"
    ) == [(5, 3), (6, 3)]
