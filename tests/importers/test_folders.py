import gzip
import json
import shutil

import pytest

from stepwatch.importers.files import read_file
from stepwatch.importers.folders import Selection
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.v1.xplane_pb2 import XSpace
from tests.support.programs import DATA

STEP = (DATA / "mlp_bfc-infer-step1.pb").read_bytes()
VIEWER_TRACE = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "/host:CPU"}}]


def kineto(start=17 * 10**14, steps=(5, 6), **header):
    events = []
    for index, number in enumerate(steps):
        span = {"ph": "X", "cat": "cpu_op", "ts": start + 1000 * index}
        if number is not None:
            events.append({**span, "name": f"ProfilerStep#{number}", "dur": 900})
        events += [{**span, "name": f"op{n}", "ts": span["ts"] + 9 * n, "dur": 2} for n in range(3)]
        args = {"Device Type": 1, "Device Id": 0, "Bytes": 1, "Total Allocated": 70}
        events.append({"ph": "i", "name": "[memory]", "ts": span["ts"], "args": args})
    return json.dumps({**header, "traceEvents": events}).encode()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def xplane():
    space = XSpace()
    plane = space.planes.add(name="/host:CPU")
    plane.event_metadata[1].name = "dense:MatMul"
    plane.lines.add().events.add(metadata_id=1, duration_ps=5000)
    return space.SerializeToString()


def test_tensorboard_log_is_one_run_and_a_later_import_adds_only_new_steps(tf1, site, tmp_path):
    import tensorflow as tf
    from tensorflow.python.client.timeline import Timeline

    log, metadata = tmp_path / "logs" / "monday", tf1.RunMetadata.FromString(STEP)
    (log / "checkpoints").mkdir(parents=True)
    with tf1.Graph().as_default() as graph, tf1.Session() as session:
        session.run(tf1.Variable(1.0).initializer)
        tf1.train.Saver().save(session, str(log / "checkpoints" / "model"), global_step=2)
        tf1.train.write_graph(graph, str(log), "graph.pbtxt")
        for folder, numbers in (("train", (1, 2)), ("validation", (1,)), ("metrics", ())):
            with tf1.summary.FileWriter(str(log / folder), graph) as writer:
                for number in numbers:
                    writer.add_run_metadata(metadata, f"step{number}")
    [growing] = (log / "train").iterdir()
    profiler = tf.profiler.experimental
    with profiler.Profile(str(log / "train")), profiler.Trace("train", step_num=9, _r=1):
        tf.sin(tf.ones(2))
    [recording] = (log / "train" / "plugins" / "profile").iterdir()
    viewer = gzip.compress(json.dumps({"traceEvents": VIEWER_TRACE}).encode())
    put(recording / "host.trace.json.gz", viewer)
    put(recording / "host.overview_page.pb", b"\n\x05\x01")
    put(recording / "host.memory_profile.json.gz", gzip.compress(b'{"numHosts": 1}'))
    put(
        log / "a_timeline.json",
        Timeline(metadata.step_stats).generate_chrome_trace_format().encode(),
    )
    put(log / "train" / "events.out.tfevents.1.just-opened", b"")
    whole = growing.read_bytes()
    query = "SELECT run, phase, step FROM steps ORDER BY ALL"

    growing.write_bytes(whole[:-50])
    said = site.run("import", tmp_path / "logs", "--job", "j").stderr
    assert "middle of a record" in said
    assert "No step stats in" in said
    assert "Imported 4 of 4" in said
    assert len(said.partition("Imported")[0].splitlines()) == 4

    growing.write_bytes(whole)
    site.run("import", log, "--job", "j")
    stored = [("infer", 1), ("train", 1), ("train", 2), ("train", 9)]
    assert site.sql(query) == [{"run": "monday", "phase": p, "step": n} for p, n in stored]


def test_bad_files_are_named_and_the_others_are_stored(site, tmp_path):
    put(tmp_path / "run" / "good.json", kineto())
    put(tmp_path / "run" / "cut.json", kineto()[:-20])
    put(tmp_path / "run" / "viewer.json", json.dumps(VIEWER_TRACE).encode())
    put(tmp_path / "run" / "notes.txt", b"dear diary")
    said = site.run("import", tmp_path / "run", "--job", "j", "--no-wait", status=1).stderr
    assert "cut.json: it is cut short" in said
    assert "viewer.json: it is the TensorFlow 2 profiler's" in said
    assert "notes.txt: it is not a" in said
    assert "Published 1 of 4" in said


def test_folder_without_any_step_fails(site, tmp_path):
    put(tmp_path / "run" / "events.out.tfevents.1.host", b"")
    said = site.run("import", tmp_path / "run", "--job", "j", status=1).stderr
    assert "No step stats in 1 event file(s)" in said


def test_ranks_become_workers_and_sliced_steps_are_stored_once(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("stepwatch.importers.traces.formats.SLICE_BYTES", 1)
    put(tmp_path / "run" / "a", kineto(distributedInfo={"rank": 0}))
    put(tmp_path / "run" / "b", kineto(distributedInfo={"rank": 1}))
    put(tmp_path / "run" / "b.copy", gzip.compress(kineto(distributedInfo={"rank": 1})))
    for _ in range(2):
        selection = Selection([tmp_path / "run"], Labels("job"))
        found = [piece for path in selection.files for piece in selection.read(path, print)]
        assert len(found) == 3 * 2 * 3
        pipeline.send(*(pipeline.sealer.seal(p.origin, p.topic, p.payload) for p in found))
        assert pipeline.tuples(
            """SELECT s.worker, s.step, duration_ms, peak_bytes, count(*)
               FROM steps s JOIN step_memory USING (step_id) JOIN ops USING (step_id)
               GROUP BY ALL ORDER BY ALL"""
        ) == [(worker, step, 0.9, 70, 3) for worker in "01" for step in (5, 6)]


@pytest.mark.parametrize(
    ("name", "worker", "number"),
    [
        ("step12.json", "0", 12),
        ("step12_rank-3.json", "3", 12),
        ("worker2.1606910596297.pt.trace.json", "2", None),
    ],
)
def test_name_stands_in_for_a_missing_rank_and_marker(tmp_path, name, worker, number):
    [piece] = read_file(put(tmp_path / name, kineto(steps=[None])), Labels("job"))
    step = piece.payload.traces[0].step
    assert piece.origin.worker == worker
    assert (step.number if step.HasField("number") else None) == number


def test_steps_off_the_wall_clock_keep_their_distance_and_end_at_the_files_time(tmp_path):
    path = put(tmp_path / "trace", kineto(start=50))
    starts = [p.payload.traces[0].step.started_at_micros for p in read_file(path, Labels("job"))]
    saved = path.stat().st_mtime_ns // 1000
    assert starts == [saved - 1000, saved]


def test_hosts_of_one_recording_become_workers(tmp_path):
    recording = tmp_path / "tuesday" / "plugins" / "profile" / "2026_01_01"
    first = put(recording / "node1.xplane.pb", xplane())
    [alone] = read_file(first, Labels("job"))
    assert (alone.origin.run, alone.origin.worker) == ("tuesday", "0")
    assert not alone.payload.traces[0].step.HasField("number")
    [beside] = read_file(shutil.copy(first, recording / "node2.xplane.pb"), Labels("job"))
    assert beside.origin.worker == "node2"
