"""Unmodified TensorFlow sends tensors, and the stored figures equal NumPy's."""

import sqlite3
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from stepwatch.wire.v1.tensor_pb2 import DataType
from tests.support.debugging import watch_options

FIGURES = "element_count, nan_count, inf_count, min, max, mean"
OPS = ["DebugIdentity", "DebugNumericSummary", "DebugNanCount"]


def figures(array):
    wide = array.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    counts = (wide.size, np.isnan(wide).sum(), np.isinf(wide).sum())
    return pytest.approx((*counts, finite.min(), finite.max(), finite.mean()), rel=1e-9)


def test_10_mb_tensor_by_all_three_debug_ops(tf1, session, debugged):
    array = np.random.default_rng(1).standard_normal((2500, 1000), np.float32)
    array[0, :3], array[-1, -2:] = np.nan, (np.inf, -np.inf)
    inputs = tf1.placeholder(tf1.float32)
    outputs = tf1.negative(inputs, name="big")
    url = f"{debugged.url}/my%20job/run%2F1/3/eval"
    options = watch_options(tf1, session, url, OPS, node_name_regex_allowlist="big", global_step=7)
    session.run(outputs, {inputs: array}, options)

    # Once stopped, the gateway has published everything, and nothing is consumed and trimmed yet.
    debugged.gateway.stop()
    with closing(sqlite3.connect(debugged.site.data / "topics.sqlite")) as db:
        assert db.execute("SELECT sum(length(value)) FROM messages").fetchone()[0] < 10_000
    columns = "job, run, worker, phase, step, node, output_slot, dtype, shape, numbers"
    names = ("my job", "run/1", "3", "infer", 7, "big", 0)
    assert debugged.tuples(f"SELECT {columns} FROM debug_tensors ORDER BY debug_op", 3) == [
        (*names, "DT_FLOAT", [2500, 1000], None),
        (*names, None, None, None),
        (*names, "DT_FLOAT", [2500, 1000], None),
    ]
    identity, nans, summary = debugged.tuples(
        f"SELECT {FIGURES} FROM debug_tensors ORDER BY debug_op"
    )
    assert identity == figures(-array)
    assert summary == figures(-array)
    assert nans == (None, 3, None, None, None, None)
    assert debugged.tuples("SELECT job, run FROM runs") == [names[:2]]


def test_every_dtype_through_the_raw_ops(tf1, debugged):
    floats = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
    floats += [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
    integers = [np.int8, np.int16, np.int32, np.int64, ml_dtypes.int4]
    naturals = [np.uint8, np.uint16, np.uint32, np.uint64, ml_dtypes.uint4, np.bool_]
    arrays = [np.array([[1.5, -2], [np.nan, np.inf]]).astype(kind) for kind in floats]
    arrays += [np.array([-7, 0, 5]).astype(kind) for kind in integers]
    arrays += [np.array([9, 0, 5]).astype(kind) for kind in naturals]
    tensors = [tf1.constant(array) for array in arrays]
    for kind in (tf1.qint8, tf1.quint8, tf1.qint16, tf1.quint16, tf1.qint32):
        arrays.append(np.array([3, 4], np.int8))
        tensors.append(tf1.constant([3, 4], kind))
    tensors += [tf1.constant([1 + 2j, np.nan], kind) for kind in (tf1.complex64, tf1.complex128)]

    where = {"debug_urls": [debugged.url], "device_name": "stepwatch://job/run/w"}
    for number, tensor in enumerate(tensors):
        tf1.raw_ops.DebugIdentity(input=tensor, tensor_name=f"t:{number}", **where)
    tf1.raw_ops.DebugIdentityV3(input=[1.0], tensor_name="v3:0", **where)
    tf1.raw_ops.DebugNanCount(input=[np.nan], tensor_name="count:0", **where)
    tf1.raw_ops.DebugNumericSummary(input=[np.nan], tensor_name="summary:0", **where)

    rows = debugged.rows("FROM debug_tensors ORDER BY watched_at", len(tensors) + 3)
    assert {(r["job"], r["run"], r["worker"], r["phase"], r["step"]) for r in rows} == {
        ("job", "run", "w", None, None)
    }
    for row, array, tensor in zip(rows, arrays, tensors, strict=False):
        assert tuple(row[name] for name in FIGURES.split(", ")) == figures(array), row
        assert row["shape"] == list(array.shape)
        assert DataType.Value(row["dtype"]) == tensor.dtype.as_datatype_enum
        np.testing.assert_array_equal(row["numbers"], array.astype(np.float64).ravel())
    *_, complex64, complex128, v3, count, summary = rows
    for row in (complex64, complex128):
        assert (row["nan_count"], row["numbers"][:2], row["min"]) == (1, [1, 2], None)
    assert (v3["debug_op"], v3["mean"], count["nan_count"]) == ("DebugIdentityV3", 1, 1)
    assert (summary["nan_count"], summary["min"], summary["mean"]) == (1, None, None)


def test_strings_in_chunks_over_4_mib_and_small_ones(tf1, session, debugged):
    large = np.array([b"x" * 4_000_000, b"y" * 3_000_000, b"", b"z" * 2_000_000], object)
    inputs = tf1.placeholder(tf1.string)
    outputs = tf1.reshape(inputs, [-1], name="text")
    url = f"{debugged.url}/job/run"
    options = watch_options(tf1, session, url, node_name_regex_allowlist="text$")
    for array in (large, [b"caf\xc3\xa9", b"\xff"]):
        session.run(outputs, {inputs: array}, options)
    query = "SELECT step, element_count, size_bytes, texts, note FROM debug_tensors ORDER BY step"
    assert debugged.tuples(query, 2) == [
        (0, large.size, sum(map(len, large)), None, None),
        (1, 2, 6, ["café", "\\xff"], None),
    ]


def test_tensors_without_numbers_still_get_a_row(tf1, session, debugged):
    wanted = [
        tf1.Variable([1.0, 2.0], use_resource=False, name="cold").initializer,
        tf1.Variable([1.0], name="handle").initializer,
        tf1.zeros([0, 3], name="empty"),
    ]
    url = f"{debugged.url}/job/run"
    options = watch_options(tf1, session, url, node_name_regex_allowlist="(cold|handle|empty)$")
    session.run(wanted, options=options)
    query = "SELECT node, element_count, nan_count, min, note FROM debug_tensors ORDER BY node"
    assert debugged.tuples(query, 3) == [
        ("cold", 2, None, None, "it is not initialised"),
        ("empty", 0, 0, None, None),
        ("handle", 1, None, None, "DT_RESOURCE has no numbers to measure"),
    ]


def test_graph_in_chunks_is_stored_without_the_debuggers_nodes(tf1, session, debugged):
    inputs = tf1.placeholder(tf1.float32, name="x")
    weights = tf1.constant(np.random.default_rng(2).random(3_000_000, np.float32), name="w")
    total = tf1.reduce_sum(tf1.multiply(inputs, weights, name="product"), name="total")
    options = watch_options(tf1, session, f"{debugged.url}/job/run", ["DebugNanCount"])
    session.run(total, {inputs: 1}, options)
    nodes = dict(debugged.tuples("SELECT node, list_sort(inputs) FROM graph_nodes"))
    assert nodes["product"] == ["_arg_x_0_0", "w"]
    assert not [node for node in nodes if node.startswith("__")]
