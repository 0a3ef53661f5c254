import json
from contextlib import suppress

import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from tests.support.programs import DATA

OPS = """SELECT device, lane, node, op_type, duration_ns // 1000 FROM ops
         WHERE run = $run ORDER BY ALL"""


def chrome_trace(stats, **options):
    from tensorflow.python.client.timeline import Timeline

    return json.loads(Timeline(stats).generate_chrome_trace_format(**options))


def pieces(path, document):
    path.write_text(json.dumps(document))
    return list(read_file(path, Labels("job", path.stem)))


def store(pipeline, found):
    pipeline.send(*(pipeline.sealer.seal(p.origin, p.topic, p.payload) for p in found))


def gpu_timeline():
    kernel, copy = ("dense", "MatMul", 20, 50), ("edge_3_x", "MEMCPYHtoD", 10, 4)
    devices = {
        "/job:localhost/replica:0/task:0/gpu:0": [("_SOURCE", "NoOp", 0, 1), (*kernel[:2], 5, 2)],
        "/gpu:0/stream:all": [kernel],
        "/gpu:0/stream:7": [kernel],
        "/gpu:0/stream:8": [copy],
        "/gpu:0/memcpy": [copy],
    }
    events = []
    for pid, (device, rows) in enumerate(devices.items()):
        names = {"name": f"{device} Compute"}
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": names})
        for name, op, start, duration in rows:
            span = {"ph": "X", "cat": "Op", "pid": pid, "ts": 16 * 10**14 + start, "dur": duration}
            events.append({**span, "name": op, "args": {"name": name, "op": op}})
    return events


def test_timeline_gives_the_ops_of_its_step_stats_and_no_memory(tf1, pipeline, tmp_path):
    source = DATA / "mlp_bfc-infer-step1.pb"
    stats = tf1.RunMetadata.FromString(source.read_bytes()).step_stats
    store(pipeline, pieces(tmp_path / "drawn12.json", chrome_trace(stats, show_memory=True)))
    store(pipeline, read_file(source, Labels("job", "source")))
    drawn, expected = (pipeline.tuples(OPS, run=run) for run in ("drawn12", "source"))
    assert [row[:4] for row in drawn] == [row[:4] for row in expected] != []
    assert [row[4] for row in drawn] == pytest.approx([row[4] for row in expected], abs=1)
    assert pipeline.value("SELECT step FROM steps WHERE run = 'drawn12'") == 12
    assert pipeline.tuples("SELECT DISTINCT run FROM step_memory") == [("source",)]


@pytest.mark.parametrize("slice_bytes", [1, 1 << 20])
def test_gpu_work_counts_once_however_the_step_is_sliced(
    pipeline, tmp_path, monkeypatch, slice_bytes
):
    monkeypatch.setattr("stepwatch.importers.traces.formats.SLICE_BYTES", slice_bytes)
    found = pieces(tmp_path / "gpu.json", gpu_timeline())
    assert len(found) == (4 if slice_bytes == 1 else 1)
    store(pipeline, found)
    assert pipeline.tuples(OPS, run="gpu") == [
        ("GPU:0", "copy", "x", "MEMCPYHtoD", 4),
        ("GPU:0", "host", "dense", "MatMul", 2),
        ("GPU:0", "kernel", "dense", "MatMul", 50),
    ]
    assert pipeline.value("SELECT count(*) FROM node_stats") == 6
    assert pipeline.value("SELECT duration_ms FROM steps") == 0.07


def test_merged_runs_are_steps_but_a_called_function_is_not(tf1, tmp_path):
    events = []
    with tf1.Graph().as_default(), tf1.Session() as session:
        x = tf1.placeholder(tf1.float32, [2])
        function = tf1.function(lambda x: tf1.sin(x), experimental_attributes={"_noinline": True})
        y = function(function(x))
        for _ in range(3):
            options, metadata = tf1.RunOptions(trace_level="SOFTWARE_TRACE"), tf1.RunMetadata()
            session.run(y, {x: [1, 2]}, options, metadata)
            events += chrome_trace(metadata.step_stats)["traceEvents"]
    assert sum(event["args"]["name"] == "_SOURCE" for event in events if event["ph"] == "X") > 3
    steps = [p.payload.traces[0].step for p in pieces(tmp_path / "3_runs.json", events)]
    assert len({step.id for step in steps}) == len(steps) == 3
    assert not any(step.HasField("number") for step in steps)


@pytest.mark.parametrize(
    ("process", "cause"),
    [
        ("/host:CPU", "TensorFlow 2 profiler"),
        ("Op scheduling threads: /job:localhost/replica:0/task:0/device:cpu:0", "tfprof"),
        ("Allocators", "names no device for the pid 0"),
    ],
)
def test_look_alike_is_refused_by_name(tmp_path, process, cause):
    named = {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": process}}
    with pytest.raises(BadInputError, match=cause):
        pieces(tmp_path / "file", {"traceEvents": [named, gpu_timeline()[1], {}]})


def test_timeline_of_an_untraced_step_says_so(tf1, tmp_path):
    with pytest.raises(BadInputError, match="trace_level"):
        pieces(tmp_path / "file", chrome_trace(tf1.RunMetadata().step_stats))


@pytest.mark.parametrize("odd", [None, -1, 8 * 10**15, -(7 * 10**15), 2**64, "\ud800", [], {}])
def test_odd_value_in_any_field_is_read_or_refused(tmp_path, odd):
    events = gpu_timeline()
    for fields in [*events[:5], *(event["args"] for event in events[:5])]:
        for key, value in list(fields.items()):
            fields[key] = odd
            with suppress(BadInputError):
                assert pieces(tmp_path / "file", events)
            fields[key] = value
