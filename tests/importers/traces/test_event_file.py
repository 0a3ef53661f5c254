import gzip
import struct

import pytest
from crc32c import crc32c

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import NoStepsError, UnknownFormatError
from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.v1.event_file_pb2 import LoggedEvent
from tests.support.programs import DATA

STEP = (DATA / "mlp_bfc-infer-step1.pb").read_bytes()


@pytest.fixture
def log(tf1, tmp_path):
    """Writes `(tag, global_step, RunMetadata bytes)` entries with TensorFlow's own writer."""

    def write(*entries):
        with tf1.Graph().as_default() as graph:
            tf1.constant(1.0)
            with tf1.summary.FileWriter(str(tmp_path / "run"), graph) as writer:
                for tag, step, content in entries:
                    writer.add_run_metadata(tf1.RunMetadata.FromString(content), tag, step)
        [path] = (tmp_path / "run").iterdir()
        return path.rename(tmp_path / "renamed")

    return write


def steps(path, notes=None):
    for piece in read_file(path, Labels("job"), ([] if notes is None else notes).append):
        yield piece.payload.traces[0].step


def test_schema_matches_tensorflows(tf1):
    tagged = {"tag": "a", "run_metadata": b"b"}
    fields = {"wall_time": 1.5, "step": 2, "tagged_run_metadata": tagged}
    assert LoggedEvent.FromString(tf1.Event(**fields).SerializeToString()) == LoggedEvent(**fields)


def test_step_is_the_events_or_else_the_tags_and_empty_ones_are_no_steps(log):
    entries = [("v2_step007", None), ("epoch1", 40), ("step0", 0), ("trace", None)]
    path = log(("step1", None, b""), *((tag, step, STEP) for tag, step in entries))
    assert [s.number if s.HasField("number") else None for s in steps(path)] == [7, 40, 0, None]


def test_step_is_the_same_one_as_in_a_file_of_its_own_or_a_zipped_log(log, tmp_path):
    path = log(("step3", None, STEP))
    (tmp_path / "3.pb").write_bytes(STEP)
    (tmp_path / "zipped").write_bytes(gzip.compress(path.read_bytes()))
    assert list(steps(path)) == list(steps(tmp_path / "3.pb")) == list(steps(tmp_path / "zipped"))


def test_file_without_step_stats_says_so(log):
    with pytest.raises(NoStepsError, match="no step stats"):
        list(steps(log(("step1", None, b""))))


def test_file_being_written_gives_its_whole_steps_wherever_it_ends(log):
    path = log(("step1", None, STEP), ("step2", None, STEP))
    content, [first, _] = path.read_bytes(), steps(path)
    last_record = content.rindex(b"step2") - 29
    for length in [*range(last_record + 4, last_record + 20), *range(-6, 0)]:
        path.write_bytes(content[:length])
        notes = []
        assert list(steps(path, notes)) == [first]
        assert "middle of a record" in notes[0]


def test_damaged_record_is_named_and_the_steps_around_it_are_kept(log):
    path = log(*((f"step{number}", None, STEP) for number in (1, 2, 3)))
    path.write_bytes(path.read_bytes().replace(b"step2", b"step9"))
    kept = []
    with pytest.raises(BadInputError, match=r"record at byte [\d,]+ fails its checksum"):
        kept.extend(step.number for step in steps(path))
    assert kept == [1, 3]


def test_no_flipped_byte_goes_unnoticed(log):
    path = log(("step1", None, STEP))
    content = path.read_bytes()
    for place in [*range(100), *range(100, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(BadInputError, match="checksum"):
            list(steps(path))


def test_length_that_lies_is_not_allocated(log):
    path = log(("step1", None, STEP))
    length = struct.pack("<Q", 1 << 62)
    crc = crc32c(length)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    path.write_bytes(path.read_bytes() + length + struct.pack("<I", masked))
    with pytest.raises(BadInputError, match="over 1 GiB"):
        list(steps(path))


def test_sound_record_that_is_no_event_is_named(tf1, tmp_path):
    with tf1.io.TFRecordWriter(str(tmp_path / "file")) as writer:
        writer.write(tf1.Event(wall_time=1).SerializeToString())
        writer.write(b"\xff\xff")
    with pytest.raises(BadInputError, match="byte 25 is not a valid event"):
        list(steps(tmp_path / "file"))


def test_data_set_is_not_taken_for_an_event_file(tf1, tmp_path):
    example = tf1.train.Example()
    example.features.feature["x"].int64_list.value.append(1)
    with tf1.io.TFRecordWriter(str(tmp_path / "file")) as writer:
        writer.write(example.SerializeToString())
    with pytest.raises(UnknownFormatError):
        list(steps(tmp_path / "file"))
