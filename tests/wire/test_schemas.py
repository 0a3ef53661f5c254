import subprocess
import sys

import pytest

from stepwatch.wire.v1 import step_stats_pb2, tfdbg_pb2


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


def assert_is_part_of(ours, theirs):
    for field in ours.fields:
        if field.name == "stamp":
            assert field.number not in theirs.fields_by_number
            continue
        other = theirs.fields_by_number[field.number]
        assert (field.name, field.type) == (other.name, other.type)
        assert field.is_repeated == other.is_repeated
        if field.enum_type:
            assert field.enum_type.values_by_name.keys() == other.enum_type.values_by_name.keys()
            for value in field.enum_type.values:
                assert value.number == other.enum_type.values_by_name[value.name].number
        if field.message_type:
            assert_is_part_of(field.message_type, other.message_type)


def test_debugger_messages_match_tensorflows(tf1):
    from tensorflow.core.debug import debug_service_pb2, debugger_event_metadata_pb2

    for method in debug_service_pb2.DESCRIPTOR.services_by_name["EventListener"].methods:
        for theirs in (method.input_type, method.output_type):
            assert_is_part_of(getattr(tfdbg_pb2, theirs.name).DESCRIPTOR, theirs)
    for theirs in (tf1.GraphDef, debugger_event_metadata_pb2.DebuggerEventMetadata):
        assert_is_part_of(getattr(tfdbg_pb2, theirs.__name__).DESCRIPTOR, theirs.DESCRIPTOR)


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
