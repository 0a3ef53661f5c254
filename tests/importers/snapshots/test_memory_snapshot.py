import gzip
import os
import pickle
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.errors import BadInputError
from stepwatch.importers.files import read_file
from stepwatch.importers.folders import Selection
from stepwatch.importers.snapshots.plain_pickle import load_plain
from stepwatch.importers.traces.placement import Labels
from tests.support.programs import ROOT

LINEAR = "/venv/lib/python3.12/site-packages/torch/nn/linear.py"


def frame(file, line, name="f"):
    return {"filename": file, "line": line, "name": name}


def block(size, *frames, state="active_allocated"):
    return {"size": size, "requested_size": size - 1, "state": state, "frames": list(frames)}


def segment(*blocks, device=0):
    total = sum(block["size"] for block in blocks)
    return {"device": device, "total_size": total, "segment_pool_id": (0, 0), "blocks": [*blocks]}


def make_segments():
    native = [frame("??", 0), frame("Allocator.cpp", 9), frame("functional", 5, "std::invoke")]
    inner = [*native, frame(LINEAR, 125), frame("model.py", 41)]
    return [
        segment(
            block(512, *inner, frame("train.py", 9)),
            block(4096, *inner, frame("train.py", 7), frame("./csu/libc-start.c", 392)),
            block(1024, frame(LINEAR, 125)),
            block(2048),
            block(512, *native),
            block(8192, *inner, state="inactive"),
            block(512, *inner, state="active_pending_free"),
        ),
        segment(block(512, frame("train.py", 3)), device=1),
    ]


def read(tmp_path, value, name="snapshot.pickle"):
    path = tmp_path / name
    path.write_bytes(value if isinstance(value, bytes) else pickle.dumps(value))
    [piece] = read_file(path, Labels("job"))
    return piece.payload


def list_sites(payload):
    sites = payload.diagnoses[0].sites
    return [([(f.file, f.line) for f in site.stack], site.held_bytes) for site in sites]


def test_import_stores_each_device_by_line_and_a_copy_adds_nothing(site, tmp_path):
    path = tmp_path / "monday" / "rank3_step20.pickle.gz"
    path.parent.mkdir()
    snapshot = {"segments": make_segments(), "device_traces": [[{"time_us": 17 * 10**14}], []]}
    for _ in range(2):
        path.write_bytes(gzip.compress(pickle.dumps(snapshot)))
        site.run("import", path.parent, "--job", "gpt")

    memory = site.sql(
        "SELECT worker, step, allocator, held_bytes, reserved_bytes, peak_bytes, year(started_at)"
        " FROM step_memory ORDER BY allocator"
    )
    assert [tuple(row.values()) for row in memory] == [
        ("3", 20, "cuda:0", 8192, 16896, None, 2023),
        ("3", 20, "cuda:1", 512, 512, None, 2023),
    ]
    page = (ROOT / "docs" / "traces.md").read_text()
    [query] = re.findall(r"```sql\n([^`]*memory_sites[^`]*)```", page)
    assert [tuple(row.values())[1:] for row in site.sql(query)] == [
        ("cuda:0", "model.py", 41, 4608, "2 blocks"),
        ("cuda:0", None, None, 2560, "2 blocks"),
        ("cuda:0", LINEAR, 125, 1024, "1 block"),
        ("cuda:1", "train.py", 3, 512, "1 block"),
    ]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_line_has_its_largest_stack_without_native_frames(tmp_path, protocol):
    assert list_sites(read(tmp_path, pickle.dumps(make_segments(), protocol))) == [
        ([("train.py", 7), ("model.py", 41)], 4608),
        ([(LINEAR, 125)], 1024),
        ([], 2560),
    ]


def test_old_block_takes_its_stack_from_its_history(tmp_path):
    history = [{"real_size": 4, "frames": [frame("a.py", 2)]}]
    old = {"size": 512, "state": "active_allocated", "history": history}
    assert list_sites(read(tmp_path, [segment(old)])) == [([("a.py", 2)], 512)]


def test_path_that_is_not_unicode_and_unknown_line_are_kept(tmp_path):
    payload = read(tmp_path, [segment(block(512, frame("caf\udce9.py", 2**64 - 1)))])
    [([(file, line)], size)] = list_sites(payload)
    assert (file[:3], line, size) == ("caf", 0, 512)


def test_snapshots_saved_in_one_second_are_both_stored(pipeline, tmp_path):
    for size in (512, 1024):
        path = tmp_path / "snapshot.pickle"
        path.write_bytes(pickle.dumps([segment(block(size))], 4))
        os.utime(path, (1_700_000_000, 1_700_000_000))
        for _ in range(2):
            [piece] = read_file(path, Labels("job", "run"))
            pipeline.send(pipeline.sealer.seal(piece.origin, piece.topic, piece.payload))
    assert pipeline.tuples("SELECT bytes FROM memory_sites ORDER BY 1") == [(512,), (1024,)]


@pytest.mark.parametrize("protocol", [2, 4])
def test_pickle_that_would_run_code_is_refused(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = pickle.dumps({"segments": make_segments(), "extra": MakesFolder()}, protocol)
    with pytest.raises(BadInputError, match="not a PyTorch memory snapshot: it names a class"):
        read(tmp_path, content)
    assert not (tmp_path / "ran").exists()


def test_other_pickle_in_a_tensorboard_log_is_passed_over(tmp_path):
    (tmp_path / "events.out.tfevents.1").touch()
    (other := tmp_path / "args.pkl").write_bytes(pickle.dumps({"rate": 0.1}))
    selection = Selection([tmp_path], Labels("job"))
    assert not list(selection.read(other, print))
    assert selection.passed_over == [other]


REFUSED = {
    "persistent id": (b"\x80\x04K\x01Q.", "outside itself"),
    "extension": (b"\x80\x04\x82\x01.", "names a class"),
    "set": ({1}, "opcode 0x8f"),
    "other data": ({"segments": [1]}, "no list of segments"),
    "no memory": ({"segments": []}, "reserved no GPU memory"),
    "cut short": (pickle.dumps(make_segments())[:-1], "cut short"),
    "memo index": (b"\x80\x04]r\xff\xff\xff\x7f.", "memo index"),
    "length": (b"\x80\x04B\xff\xff\xff\xff.", "cut short"),
    "deep key": (b"\x80\x04})" + b"\x85" * 150_000 + b"Ns.", "keys are not strings"),
    "deep list": (b"\x80\x04" + b"]" * 150_000 + b"a" * 149_999 + b".", "no list of segments"),
    "zipped bytes": (gzip.compress(b"\x80\x04" + b"N" * (64 << 20)), "limit for this file"),
    "zipped objects": (gzip.compress(b"\x80\x04" + b"}" * (3 << 20)), "objects, the limit"),
    "shared segment": ([segment(block(1))] * 2, "segments is listed twice"),
    "shared block": ([segment(*[block(1)] * 2)], "blocks is listed twice"),
    "negative size": ([segment(block(-1), block(2))], "block's size is negative"),
    "overfull": ([segment(block(9)) | {"total_size": 8}], "smaller than its blocks"),
    "huge": ([segment(block(1 << 59)) for _ in range(20)], "larger than any device"),
    "frame": ([segment(block(1, frame("a.py", "1")))], "int for a frame's line, and found str"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_file_is_refused_with_its_reason_in_little_memory(tmp_path, case):
    value, reason = REFUSED[case]
    tracemalloc.start()
    try:
        with pytest.raises(BadInputError, match=reason):
            read(tmp_path, value)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_shared_frames_are_read_once(tmp_path):
    frames = [frame("a" * 100_000 + ".py", 1)] * 100_000
    blocks = [block(1) | {"frames": frames} for _ in range(10_000)]
    payload = read(tmp_path, [segment(*blocks)])
    assert payload.diagnoses[0].sites[0].held_bytes == 10_000
    assert payload.ByteSize() < 100_000


def test_lines_past_the_limit_still_count(tmp_path):
    callers = [frame("a" * 500 + ".py", 1)] * 99
    blocks = [block(1, frame("b.py", line), *callers) for line in range(1, 1001)]
    payload = read(tmp_path, [segment(*blocks)])
    assert sum(size for _, size in list_sites(payload)) == 1000
    assert payload.ByteSize() < 17 << 20


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda v: st.lists(v) | st.lists(v).map(tuple) | st.dictionaries(st.text(), v),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_reads_back_as_it_was_pickled(value, protocol):
    assert load_plain(pickle.dumps([value, value], protocol), 10_000) == [value, value]


def test_any_changed_byte_is_read_or_refused(tmp_path):
    content, refused = pickle.dumps(make_segments()), 0
    for place in range(2, len(content)):
        for byte in b"\x00\xff(]eu\x87":
            try:
                read(tmp_path, content[:place] + bytes([byte]) + content[place + 1 :])
            except BadInputError:
                refused += 1
    assert refused > len(content)
