import json
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import stepwatch
from stepwatch import StepwatchError
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.http.app import listen, local_url, make_app, serving
from stepwatch.queries.guard import Limits
from stepwatch.queries.stream import Stream
from stepwatch.settings import load
from stepwatch.store.database import Store
from stepwatch.web.api.query import query_routes
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.ipc import read_stream, write_stream
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import wait_until

LIMITS = Limits(seconds=30, rows=10)
ENDLESS = "FROM range(10000000000000)"
FAILS_LATE = "SELECT if(range < 3000000, range, error('too far')) AS n FROM range(4000000)"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(tmp_path_factory.mktemp("served"))))
        listener = stack.enter_context(listen("127.0.0.1:0"))
        app = make_app(load(), [query_routes(store, LIMITS)], lambda: None)
        stack.enter_context(serving(app, listener))
        yield store, local_url(listener)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("folder")


@pytest.fixture(params=["server", "folder"])
def where(request, served, folder):
    return {"url": served[1]} if request.param == "server" else {"data": folder}


def test_result_is_whole_past_the_row_limit(where):
    table = stepwatch.query("FROM range($n)", {"n": 250_000}, **where)
    assert table["range"].to_pylist() == list(range(250_000))
    empty = stepwatch.query("SELECT 'a'::ENUM('a') AS e, 1 AS e LIMIT 0", stream=True, **where)
    assert (empty.schema.names, empty.read_all().num_rows) == (["e", "e"], 0)


def test_python_values_are_bound_with_their_types(where):
    moment = datetime(2030, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2)))
    cases = [
        (moment, moment),
        (date(2030, 1, 2), date(2030, 1, 2)),
        (timedelta(seconds=90), pa.MonthDayNano([0, 0, 90 * 10**9])),
        (b"\xff\0", b"\xff\0"),
        (None, None),
        (float("inf"), float("inf")),
        (Decimal("1.50"), Decimal("1.50")),
        (("a", None), ["a", None]),
        ({"date": 1}, {"date": 1}),
        (np.int64(2**62), 2**62),
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (np.arange(2), [0, 1]),
        (np.datetime64("2030-01-02T03:04:05", "ns"), datetime.fromisoformat("2030-01-02 03:04:05")),
        ([moment], [moment.astimezone(UTC)]),
    ]
    params = {f"p{index}": given for index, (given, _) in enumerate(cases)}
    sql = "SELECT " + ", ".join(f"${name} AS {name}" for name in params)
    [row] = stepwatch.query(sql, params, **where).to_pylist()
    assert list(row.values()) == [expected for _, expected in cases]
    with pytest.raises(BadInputError, match=r"cannot bind \$a"):
        stepwatch.query("SELECT $a", {"a": object()}, **where)


def test_stream_is_guarded(where):
    with pytest.raises(BadInputError, match="read-only"):
        stepwatch.query("DELETE FROM steps", stream=True, **where)


def test_error_in_mid_stream_is_raised_on_every_read(where):
    reader = stepwatch.query(FAILS_LATE, stream=True, **where)
    assert reader.read_next_batch()["n"][0].as_py() == 0
    for _ in range(2):
        with pytest.raises(BadInputError, match="too far"):
            reader.read_all()


def test_other_libraries_take_the_reader(where):
    reader = stepwatch.query("FROM range(100000)", stream=True, **where)
    assert isinstance(reader, pa.RecordBatchReader)
    with duckdb.connect() as db:
        assert db.from_arrow(reader).sum("range").fetchall() == [(4_999_950_000,)]


def test_closed_or_dropped_reader_frees_the_cursor_and_the_folder(where, served):
    with stepwatch.query("FROM range($n)", {"n": 10**13}, stream=True, **where) as reader:
        assert reader.read_next_batch().num_rows
    with pytest.raises((StepwatchError, pa.ArrowInvalid), match="closed"):
        reader.read_all()
    stepwatch.query(ENDLESS, stream=True, **where)
    wait_until(lambda: served[0].outlast_readers(0))
    assert stepwatch.query("SELECT 1", **where).num_rows == 1


def test_queries_beside_an_open_stream_share_its_folder(site, monkeypatch):
    monkeypatch.setenv("STEPWATCH_TOPIC_PREFIX", site.prefix)
    with stepwatch.query("FROM range(100000)", data=site.data, stream=True) as reader:
        with closing(site.transport.publisher()) as publisher:
            publisher.publish([seal_steps(Sealer(), [make_step()])])
        assert stepwatch.query("FROM steps", data=site.data).num_rows == 1
        assert reader.read_all().num_rows == 100_000
    assert site.sql("SELECT count(*) AS n FROM steps") == [{"n": 1}]


def test_stream_reads_one_snapshot(pipeline):
    pipeline.send_steps([make_step(0)])
    with closing(Stream(pipeline.store, "SELECT step FROM range(900000), steps", {}, LIMITS)) as s:
        first = next(s)
        pipeline.send_steps([make_step(1)])
        assert sum(batch.num_rows for batch in [first, *s]) == 900_000


def test_time_limit_is_for_each_batch_and_not_for_the_reader(pipeline):
    limits = Limits(seconds=0.5, rows=10)
    with closing(Stream(pipeline.store, ENDLESS, {}, limits)) as patient:
        with pytest.raises(BadInputError, match=r"limit of 0\.5 seconds"):
            list(
                Stream(
                    pipeline.store, f"{ENDLESS} WHERE range < 3e6 OR hash(range) = 1", {}, limits
                )
            )
        assert next(patient).num_rows


def test_stalled_stream_gives_up_its_cursor(pipeline):
    stream = Stream(pipeline.store, ENDLESS, {}, Limits(30, 10, idle_seconds=0.1))
    wait_until(lambda: pipeline.store.outlast_readers(0))
    with pytest.raises(UnavailableError, match="without a read"):
        next(stream)


def test_store_closes_under_an_open_stream(pipeline):
    stream = Stream(pipeline.store, ENDLESS, {}, LIMITS)
    pipeline.store.reopen()
    with pytest.raises(UnavailableError, match="closed"):
        next(stream)


def test_answer_cut_anywhere_is_an_error():
    batch = pa.record_batch({"n": [1, 2]})
    *pieces, _ = write_stream(batch.schema, [batch, batch])
    rows = b"".join(pieces)
    for length in range(len(rows) + 1):
        with pytest.raises(UnavailableError):
            read_stream(pa.BufferReader(rows[:length])).read_all()


def test_plain_arrow_reader_fails_on_a_failed_stream(pipeline):
    stream = Stream(pipeline.store, FAILS_LATE, {}, LIMITS)
    with pytest.raises(pa.ArrowInvalid):
        pa.ipc.open_stream(b"".join(write_stream(stream.schema, stream))).read_all()


def test_server_killed_in_mid_stream_is_an_error(site):
    server = site.start("consumer")
    reader = stepwatch.query(ENDLESS, url=server.url, stream=True)
    reader.read_next_batch()
    server.process.kill()
    with pytest.raises(UnavailableError, match="broke off"):
        reader.read_all()


def test_command_prints_every_row(site, served):
    printed = site.run("sql", "FROM range(20000)", "--format", "json", "--url", served[1])
    assert json.loads(printed.stdout) == [{"range": n} for n in range(20_000)]


def test_program_that_leaves_a_stream_open_still_exits(folder):
    program = (
        f"import stepwatch; r = stepwatch.query({ENDLESS!r}, data={str(folder)!r}, stream=True)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
