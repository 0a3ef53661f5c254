import gzip
import json
from pathlib import Path

import pytest
from google.protobuf import json_format, text_format

from stepwatch.errors import BadInputError
from stepwatch.importers.files import read_file
from stepwatch.importers.folders import list_files
from stepwatch.importers.traces.placement import Labels, number_in_name
from stepwatch.importers.traces.step_stats import parse_step_stats
from stepwatch.wire.v1.step_stats_pb2 import MemoryStats, RunMetadata, StepStats
from tests.support.programs import DATA

BINARY = (DATA / "mlp_bfc-infer-step1.pb").read_bytes()
FORMATS = {
    "binary": lambda m: m.SerializeToString(),
    "text": lambda m: str(m).encode(),
    "text on one line": lambda m: text_format.MessageToString(m, as_one_line=True).encode(),
    "text from PowerShell": lambda m: f"\n# saved\n{m}".replace("\n", "\r\n").encode("utf-16"),
    "text with bare returns": lambda m: f"# saved\n{m}".replace("\n", "\r").encode(),
    "json": lambda m: json_format.MessageToJson(m).encode(),
    "json after a newline": lambda m: b"\n" + json_format.MessageToJson(m).encode(),
    "json with field names": lambda m: json_format.MessageToJson(
        m, preserving_proto_field_name=True
    ).encode("utf-8-sig"),
    "json in a string": lambda m: json.dumps(json_format.MessageToJson(m)).encode(),
}


def read(path, content):
    path.write_bytes(content)
    [piece] = read_file(path, Labels("job"))
    return piece.payload


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("style", FORMATS)
def test_every_format_gives_the_same_step(tmp_path, tf1, style, wrapped, zipped):
    metadata = tf1.RunMetadata.FromString(BINARY)
    metadata.partition_graphs.add().node.add(name="a", op="Const").attr["x"].f = float("-inf")
    metadata.cost_graph.node.add(name="a")
    content = FORMATS[style](metadata if wrapped else metadata.step_stats)
    payload = read(tmp_path / "step7.dat", gzip.compress(content) if zipped else content)
    assert payload == read(tmp_path / "7.pb", BINARY)
    assert payload.traces[0].step_stats == RunMetadata.FromString(BINARY).step_stats


@pytest.mark.parametrize("length", range(1, 130))
def test_small_binary_is_never_taken_for_text(length):
    stats = StepStats(dev_stats=[{"device": "/cpu:0", "node_stats": [{"node_name": "n" * length}]}])
    assert parse_step_stats(stats.SerializeToString()) == stats
    assert parse_step_stats(RunMetadata(step_stats=stats).SerializeToString()) == stats


@pytest.mark.parametrize(
    "content",
    [
        """dev_stats { node_stats { node_name: "host_temp_memory_size" memory_stats {
             host_temp_memory_size: 1 device_temp_memory_size: 2 host_persistent_memory_size: 3
             host_persistent_tensor_alloc_ids: [5] } } }""",
        """{"devStats": [{"nodeStats": [{"nodeName": "host_temp_memory_size", "memoryStats": {
             "hostTempMemorySize": "1", "deviceTempMemorySize": 2, "host_persistent_memory_size": 3,
             "hostPersistentTensorAllocIds": [5]}}]}]}""",
    ],
)
def test_old_spelling_of_memory_stats(content):
    [node] = parse_step_stats(content.encode()).dev_stats[0].node_stats
    assert node.node_name == "host_temp_memory_size"
    assert node.memory_stats == MemoryStats(
        temp_memory_size=1,
        device_temp_memory_size=2,
        persistent_memory_size=3,
        persistent_tensor_alloc_ids=[5],
    )


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (gzip.compress(b""), "empty"),
        (BINARY[:-100], "cut short"),
        (gzip.compress(BINARY)[:-100], "cut short"),
        (b"\x1f\x8bnot gzip at all", "damaged"),
        (b'dev_stats { node_stats { node_name: "a" }', "cut short"),
        (b'{"devStats": [{"device"', "cut short"),
        (b'step_stats { dev_stats { node_stats { nod_name: "a" } } }', "nod_name"),
        (b'{"devStats": [{"devise": "a"}]}', "devise"),
        (b'dev_stats { device: "/cpu:0" }', "no step stats"),
        (b"\x0a\x00", "no step stats"),
        (b"{}", "no step stats"),
        (b'{"traceEvents": []}', "no PyTorch ops"),
        (b"[1]", "not a RunMetadata"),
        (b"dear diary\n", "not a RunMetadata"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a RunMetadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_refused_with_its_cause(tmp_path, content, reason):
    with pytest.raises(BadInputError, match=reason):
        read(tmp_path / "file", content)


def test_graph_is_not_taken_for_step_stats(tf1):
    with tf1.Graph().as_default() as graph:
        tf1.constant(1.0) + 2
    with pytest.raises(BadInputError, match="RunMetadata"):
        parse_step_stats(graph.as_graph_def().SerializeToString())


@pytest.mark.parametrize(
    ("name", "number"), [("resnet50-step012.pb.gz", 12), ("0.json", 0), ("run2/meta.pb", None)]
)
def test_step_is_the_last_number_in_the_name(name, number):
    assert number_in_name(Path(name)) == number


def test_folders_are_listed_in_natural_order_without_hidden_files(tmp_path):
    for name in ("s10.pb", "s9.pb", "sub/s1.pb", ".DS_Store", ".git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    files = list_files([tmp_path, tmp_path / "s9.pb"])
    assert [file.name for file in files] == ["s9.pb", "s10.pb", "s1.pb"]
