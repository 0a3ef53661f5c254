"""Generated StepStats, with extreme values, against protobuf's own parse."""

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import make_step, seal_trace
from tests.support.plain_loop import assert_stored_whole

TELLING = ["/gpu:0/stream:all", "/gpu:0/memcpy", "/host:CPU", "a:Op:MEMCPYDtoD", "a = Op()", "cpu"]
SCALARS = {
    Field.TYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    Field.TYPE_UINT32: st.sampled_from([0, 1, 2**32 - 1]),
    Field.TYPE_INT64: st.integers(-(2**63), 2**63 - 1) | st.sampled_from([2**63 - 1, 17 * 10**14]),
    Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_STRING: st.text(max_size=8) | st.sampled_from(TELLING),
    Field.TYPE_ENUM: st.integers(0, 140),
}


def values(field):
    if field.message_type is None:
        one = SCALARS[field.type]
    elif field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(values, field.message_type.fields), max_size=2)
    else:
        one = messages(field.message_type)
    return st.lists(one, min_size=1, max_size=2) if field.is_repeated else one


def messages(descriptor):
    fields = {field.name: values(field) for field in descriptor.fields}
    return st.fixed_dictionaries(fields) | st.fixed_dictionaries({}, optional=fields)


@settings(max_examples=40)
@given(st.lists(messages(StepStats.DESCRIPTOR), min_size=1, max_size=3))
def test_every_generated_field_is_stored(pipeline, batch):
    traces = [(StepStats(**fields), make_step()) for fields in batch]
    pipeline.send(*(seal_trace(pipeline.sealer, stats, step) for stats, step in traces))
    assert pipeline.rows("FROM dead_letters") == []
    for stats, step in traces:
        assert_stored_whole(pipeline.rows, stats, "step_id = $id", id=step.id)
    refresh_rollups(pipeline.store)
