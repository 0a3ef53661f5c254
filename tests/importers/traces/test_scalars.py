import shlex

import numpy as np
import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import NoStepsError, UnclearTagsError
from stepwatch.importers.files import read_file
from stepwatch.importers.folders import Selection
from stepwatch.importers.tables.options import TableLabels, parse_choices
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN
from tests.support.programs import DATA

MIB, GIB = 1 << 20, 1 << 30
NOON = 1_700_000_000
LIGHTNING = "DeviceStatsMonitor.on_train_batch_end/"


@pytest.fixture
def log(tf1, tmp_path):
    """Writes `(step, {tag: value})` rows a second apart, as PyTorch's SummaryWriter does."""

    def write(*rows, name="run/events.out.tfevents.1700000000.host.7.0", start=NOON, trace=False):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        events = [tf1.Event(wall_time=start, file_version="brain.Event:2")]
        for second, (step, scalars) in enumerate(rows):
            for place, (tag, value) in enumerate(scalars.items()):
                summary = {"value": [{"tag": tag, "simple_value": value}]}
                at = start + second + place / 1000
                events.append(tf1.Event(wall_time=at, step=step, summary=summary))
        if trace:
            metadata = (DATA / "mlp_bfc-infer-step1.pb").read_bytes()
            events.append(tf1.Event(wall_time=1, tagged_run_metadata={"run_metadata": metadata}))
        with tf1.io.TFRecordWriter(str(path)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
        return path

    return write


def read(path, *columns, note=lambda _: None):
    return list(read_file(path, TableLabels("job", columns=parse_choices(columns)), note))


def sizes(pieces):
    return [
        (step.number, memory.allocator, memory.peak_bytes, memory.held_bytes)
        for piece in pieces
        for step in piece.payload.steps
        for memory in step.memory
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint64"])
def test_tensorflow_2_scalars_of_each_type(tf1, tmp_path, dtype):
    import tensorflow as tf

    writer = tf.summary.create_file_writer(str(tmp_path / "monday" / "validation"))
    with writer.as_default():
        for step in (0, 1):
            tf.summary.write("gpu_mem_mib", np.array(1000 + step, dtype), step=step)
            tf.summary.write("rss_mib", np.ones(2, dtype), step=step)
            tf.summary.write("memory", "some text", step=step)
    writer.close()
    [piece] = read(*tmp_path.rglob("*tfevents*"))
    assert (piece.origin.run, piece.payload.steps[0].phase) == ("monday", PHASE_INFER)
    assert sizes([piece]) == [(n, "cuda:0", (1000 + n) * MIB, (1000 + n) * MIB) for n in (0, 1)]


@pytest.mark.parametrize(
    ("scalars", "expected"),
    [
        (
            {"mem-reserved-bytes": 9, "mem-allocated-bytes": 4, "mem-max-allocated-bytes": 8},
            ("cuda:0", 8, 4),
        ),
        ({"memory/mem-max-allocated-gigabytes": 2}, ("cuda:0", 2 * 10**9, 0)),
        (
            {
                "DeviceStatsMonitor.on_train_batch_start/allocated_bytes.all.current": 1,
                f"{LIGHTNING}allocated_bytes.all.current": 4,
                f"{LIGHTNING}allocated_bytes.all.freed": 99,
                f"{LIGHTNING}allocated_bytes.all.peak": 8,
            },
            ("cuda:0", 8, 4),
        ),
        ({f"{LIGHTNING}avg. peak memory (MB)": 2}, ("tpu:0", 2048, 2048)),
        (
            {"gpu_id: 1/memory.used (MB)": 2, "gpu_id: 1/memory.free (MB)": 9},
            ("cuda:1", 2 * MIB, 2 * MIB),
        ),
        ({"memory": 3, "time": 0.2, "data_time": 0.1}, ("cuda:0", 3 * MIB, 0)),
        ({"memory/max_active(GiB)": 2, "memory/max_active(%)": 9}, ("cuda:0", 2 * GIB, 0)),
        ({"peak_memory_alloc": 2, "peak_memory_reserved": 1501 / 512}, ("cuda:0", 2 * GIB, 0)),
        (
            {"peak_memory_alloc": 2, "peak_memory_reserved": 1501 * 2 * MIB / 1e9},
            ("cuda:0", 2 * 10**9, 0),
        ),
        (
            {"memory/peak_allocated_mem": 2, "memory/current_allocated_mem": 1},
            ("cuda:0", 2 * 10**9, 10**9),
        ),
        ({"memory_allocated": 4, "peak_memory_usage": 9, "global_step": 1}, ("cuda:0", 4, 4)),
        ({"train/memory(GiB)": 2}, ("cuda:0", 2 * GIB, 0)),
        ({"perf/max_memory_allocated_gb": 2}, ("cuda:0", 2 * GIB, 0)),
        ({"train/system/rss (MiB)": 2, "mem_free_mib": 9}, ("host", 2 * MIB, 2 * MIB)),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_tags_have_their_writers_unit_and_meaning(log, scalars, expected):
    [piece] = read(log((10, {"loss": 1, **scalars}), (20, scalars)))
    assert sizes([piece]) == [(10, *expected), (20, *expected)]
    assert abs(piece.payload.steps[1].started_at_micros - (NOON + 1) * 10**6) < 10_000


@pytest.mark.parametrize("tag", ["memory", "gpu_mem_gb", "peak_memory_alloc", "my run: mem"])
def test_unknown_unit_is_refused_with_a_command_that_works(log, tag):
    path = log((1, {"loss": 1, tag: 2}))
    with pytest.raises(UnclearTagsError, match=tag) as refusal:
        read(path)
    *start, flag, column = shlex.split(str(refusal.value).rpartition("run it: ")[2])
    assert [*start, flag] == ["stepwatch", "import", str(path), "--job", "job", "--column"]
    assert [row[2] for row in sizes(read(path, column))] == [2 * GIB]


def test_flags_choose_tags_and_a_limit_that_was_logged_once_stays(log):
    path = log((1, {"cap": 8, "a": 2, "b": 1}), (2, {"a": 3, "b": 1, "rss_mib": 5}))
    [piece] = read(path, "peak=a:GB", "held=b:KiB", "limit=cap:GB")
    assert sizes([piece]) == [(1, "host", 2 * 10**9, 1024), (2, "host", 3 * 10**9, 1024)]
    assert [step.memory[0].limit_bytes for step in piece.payload.steps] == [8 * 10**9] * 2


def test_free_memory_percentages_counts_and_changes_are_not_memory_in_use(log):
    tags = ["ray/tune/perf/ram_util_percent", "mem_free_mib", "mem-allocated-count"]
    with pytest.raises(NoStepsError, match="no scalars of memory in use"):
        read(log((1, dict.fromkeys([*tags, "train/train_mem_gpu_alloc_delta"], 5))))


def test_traces_and_scalars_are_both_read_and_unclear_tags_beside_traces_are_noted(log):
    trace, memory = read(log((1, {"rss_mib": 2}), trace=True))
    assert trace.payload.traces
    assert sizes([memory]) == [(1, "host", 2 * MIB, 2 * MIB)]
    notes = []
    assert len(read(log((1, {"memory": 2}), trace=True), note=notes.append)) == 1
    assert "--column memory=memory:GiB" in notes[0]


def test_unclear_tags_in_a_folder_are_noted(log, tmp_path):
    path, notes = log((1, {"memory": 2})), []
    assert list(Selection([tmp_path], TableLabels("job")).read(path, notes.append)) == []
    assert "--column" in notes[0]


def test_scalars_logged_without_a_step_are_samples(log):
    [piece] = read(log((0, {"rss_mib": 1}), (0, {"rss_mib": float("nan")}), (0, {"rss_mib": 2})))
    assert [s.memory[0].peak_bytes for s in piece.payload.samples] == [MIB, 2 * MIB]
    assert not piece.payload.steps


def test_jobs_own_tag_is_read_beside_its_frameworks(log):
    scalars = {"mem-max-allocated-bytes": 8, "gpu_mem_mib": 7, "rss_mib": 1}
    assert sizes(read(log((1, scalars)))) == [(1, "cuda:0", 8, 0), (1, "host", MIB, MIB)]


def test_tag_names_its_phase(log):
    [piece] = read(log((1, {"train/rss_mib": 1, "eval/rss_mib": 2})))
    assert [step.phase for step in piece.payload.steps] == [PHASE_TRAIN, PHASE_INFER]


@pytest.mark.parametrize("value", [-1, float("inf")])
def test_impossible_size_is_refused(log, value):
    with pytest.raises(BadInputError, match="at step 2, which is no amount of memory"):
        read(log((1, {"rss_mib": 1}), (2, {"rss_mib": value})))


def test_files_written_at_once_are_ranks_and_later_ones_their_restarts(log):
    rows = [(step, {"rss_mib": 1}) for step in range(3)]
    launches = [(0, 99), (0, 100), (30, 250), (30, 251)]
    log((0, {"loss": 1}), (1, {"loss": 1}), name=f"run/events.out.tfevents.{NOON}.host.5.0")
    paths = [
        log(*rows, name=f"run/events.out.tfevents.{NOON + late}.host.{pid}.0", start=NOON + late)
        for late, pid in launches
    ]
    assert [read(path)[0].origin.worker for path in paths] == ["0", "1", "0", "1"]
    [piece] = read(log(*rows, name="monday/rank_3/events.out.tfevents.1.host"))
    assert (piece.origin.run, piece.origin.worker) == ("monday", "3")


def test_log_that_has_grown_adds_only_what_is_new(log, pipeline):
    held, peak = {"mem-allocated-bytes": 4}, {"mem-max-allocated-bytes": 8}
    for rows in ([(1, held | peak), (2, held)], [(step, held | peak) for step in (1, 2, 3)]):
        for piece in read(log(*rows)):
            pipeline.send(pipeline.sealer.seal(piece.origin, piece.topic, piece.payload))
    stored = pipeline.tuples("SELECT step, peak_bytes, held_bytes FROM step_memory ORDER BY 1")
    assert stored == [(1, 8, 4), (2, 8, 4), (3, 8, 4)]
