import subprocess
import sys

import pytest

from stepwatch.wire.v1 import step_stats_pb2


def shape(message):
    """Everything that decides how a message's bytes, text and JSON are read."""
    return {
        field.number: (
            field.name,
            field.json_name,
            field.type,
            field.is_repeated,
            field.message_type and (field.message_type.name, shape(field.message_type)),
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
        )
        for field in message.fields
    }


def test_step_stats_has_every_field_of_tensorflows(tf1):
    theirs = tf1.RunMetadata.DESCRIPTOR.fields_by_name["step_stats"]
    ours = step_stats_pb2.RunMetadata.DESCRIPTOR.fields_by_name["step_stats"]
    assert ours.number == theirs.number
    assert shape(ours.message_type) == shape(theirs.message_type)


def test_old_memory_stats_differ_only_by_a_prefix():
    old = shape(step_stats_pb2.LegacyMemoryStats.DESCRIPTOR)
    new = shape(step_stats_pb2.MemoryStats.DESCRIPTOR)
    assert {n: (f[0].removeprefix("host_"), *f[2:]) for n, f in old.items()} == {
        n: (f[0], *f[2:]) for n, f in new.items()
    }
    assert [n for n, field in old.items() if field[0].startswith("host_")] == [1, 3, 5]


@pytest.mark.parametrize("modules", ["stepwatch, tensorflow", "tensorflow, stepwatch"])
def test_imports_beside_tensorflow(modules):
    program = (
        f"import {modules}\n"
        "from stepwatch.wire.v1.step_stats_pb2 import RunMetadata\n"
        "theirs = tensorflow.compat.v1.RunMetadata(step_stats={'dev_stats': [{'device': 'x'}]})\n"
        "print(RunMetadata.FromString(theirs.SerializeToString()).step_stats.dev_stats[0].device)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "x\n"
