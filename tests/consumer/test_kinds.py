"""What steps repeat is stored once, and reads back as it was sent."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.consumer.flatten.kinds import set_apart
from stepwatch.importers.traces.step_stats import parse_step_stats
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.kinds import KINDS
from stepwatch.wire.envelope import Origin
from tests.support.pipeline import make_step, seal_trace
from tests.support.programs import DATA

MLP, CNN = (
    parse_step_stats((DATA / f"{m}_bfc-train-step1.pb").read_bytes()) for m in ("mlp", "cnn")
)
TABLES = ("node_stats", "node_memory", "node_allocations", "node_outputs", "ops")

NUMBERS = st.sampled_from([0, 1, -1, 2**31, -(2**63)])
TEXTS = st.sampled_from(["", "a", "b", "ab", "\0"])
COLUMNS = {
    "a": (pa.int64(), NUMBERS),
    "b": (pa.int64(), NUMBERS),
    "flag": (pa.bool_(), st.booleans()),
    "text": (pa.string(), TEXTS),
    "numbers": (pa.list_(pa.int64()), st.lists(NUMBERS, max_size=3)),
    "texts": (pa.list_(pa.string()), st.lists(TEXTS, max_size=2)),
}
ROWS = st.fixed_dictionaries({name: st.none() | values for name, (_, values) in COLUMNS.items()})


def digest(rows):
    return set_apart(**{n: pa.array([r[n] for r in rows], t) for n, (t, _) in COLUMNS.items()})


@given(ROWS, st.lists(ROWS, min_size=1, max_size=8))
def test_digest_tells_rows_apart_by_any_value_whatever_their_batch(base, others):
    rows = [base, base | {"a": base["b"], "b": base["a"]}]
    rows += [base | {name: other[name]} for other in others for name in COLUMNS]
    digests, kinds = digest(rows)
    by_digest = {kind.pop("digest"): kind for kind in kinds.to_pylist()}
    assert [by_digest[each] for each in digests.tolist()] == rows
    assert len(by_digest) == len(set(map(repr, map(sorted, map(dict.items, rows)))))
    assert digest(rows[-1:])[0].tolist() == digests.tolist()[-1:]


def count_kinds(pipeline):
    return [pipeline.value(f"SELECT count(*) FROM {kinds.table}") for kinds in KINDS]


def read_step(pipeline, step):
    query = """SELECT * EXCLUDE (run, step_id, trace_id) FROM {} WHERE step_id = $id ORDER BY ALL"""
    return [pipeline.tuples(query.format(table), id=step.id) for table in TABLES]


@pytest.mark.parametrize("searched", [1000, 5])
def test_later_step_adds_only_kinds_that_are_out_of_reach(pipeline, monkeypatch, searched):
    monkeypatch.setattr("stepwatch.consumer.write.traces.SEARCHED_KINDS", searched)
    pipeline.send_trace(MLP, first := make_step())
    before = count_kinds(pipeline)
    pipeline.send_trace(MLP, second := make_step())
    assert count_kinds(pipeline) == [n + max(n - searched, 0) for n in before]
    assert read_step(pipeline, first) == read_step(pipeline, second)


@pytest.mark.parametrize("most", [1, 30_000, 1 << 20])
def test_batch_in_chunks_stores_a_repeated_trace_once(pipeline, monkeypatch, most):
    monkeypatch.setattr("stepwatch.consumer.ingest.WRITE_BYTES", most)
    monkeypatch.setattr("stepwatch.consumer.ingest.CHUNK_BYTES", 1)
    first, second, bad = make_step(), make_step(), make_step(id=0)
    pipeline.send(*(seal_trace(pipeline.sealer, MLP, s) for s in (first, bad, second, first)))
    assert pipeline.value("SELECT count(*) FROM node_stats") == 2 * 86
    assert pipeline.tuples("SELECT reason FROM dead_letters") == [("a step has no id",)]
    assert read_step(pipeline, first) == read_step(pipeline, second)


def test_kinds_go_with_their_last_row_and_come_back_when_needed(pipeline):
    pipeline.send_trace(MLP, first := make_step())
    kept, rows = count_kinds(pipeline), read_step(pipeline, first)
    pipeline.send_trace(CNN, origin=Origin("job", "other", "0"))
    retention = Retention(pipeline.store)
    retention.delete_run("job", "other")
    assert count_kinds(pipeline) == kept
    retention.run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC))
    assert not any(count_kinds(pipeline))
    pipeline.send_trace(MLP, second := make_step())
    assert read_step(pipeline, first) == read_step(pipeline, second) == rows
