import json
import subprocess
import sys
from contextlib import closing, contextmanager
from datetime import timedelta

import duckdb
import httpx
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepwatch.errors import BadInputError, UnavailableError, UsageError
from stepwatch.queries.guard import Limits
from stepwatch.queries.stream import Stream
from stepwatch.store.export import MANIFEST, export
from stepwatch.store.selection import Selection
from stepwatch.web.cookbook import read_cookbook
from tests.support.history import POINTER, START, fill_history
from tests.support.pipeline import Pipeline, make_step
from tests.support.programs import free_port, wait_until

ALL = Selection()
STEPS = 12 + 60 + 3 * 60


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("history"))) as pipeline:
        fill_history(pipeline)
        yield pipeline


@pytest.fixture
def stream(history, request):
    batch_rows = 100 if "small_files" in request.fixturenames else 16_384
    limits = Limits(30, 10, batch_rows=batch_rows)

    @contextmanager
    def open_stream(sql, params):
        with closing(Stream(history.store, sql, params, limits)) as batches:
            yield pa.RecordBatchReader.from_batches(batches.schema, batches)

    return open_stream


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr("stepwatch.store.export.GROUP_BYTES", 1)
    monkeypatch.setattr("stepwatch.store.export.FILE_BYTES", 1)


def count(folder):
    return polars.read_parquet(folder).height


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_duckdb_and_polars_read_what_the_store_holds(history, stream, tmp_path):
    written = export(stream, "out", ALL)
    assert list(written) == [name for (name,) in history.tuples("SHOW TABLES")]
    with duckdb.connect() as db:
        for table in written:
            db.read_parquet(f"out/{table}/*.parquet").create_view(table)
            frame = polars.read_parquet(f"out/{table}")
            assert frame.columns == [row[0] for row in history.tuples(f"DESCRIBE {table}")]
            assert frame.height == history.value(f"SELECT count(*) FROM {table}")
            assert "uint" not in str(pq.read_table(f"out/{table}").schema)
        for sql in [recipe.sql for recipe in read_cookbook()] + ["FROM runs ORDER BY job, run"]:
            answer = db.sql(sql).to_arrow_table().to_pylist(maps_as_pydicts="strict")
            assert answer == history.rows(sql)
    assert (written["dead_letters"].rows, written["steps"].rows) == (0, STEPS)
    assert set(polars.read_parquet("out/node_outputs")["ptr"]) == {POINTER}
    assert polars.read_parquet("out/steps")["started_at"].min() == START


def test_selection_applies_to_every_table_that_is_written(stream):
    written = export(stream, "run", Selection("resnet", "monday"))
    assert [written[table].rows for table in ("runs", "steps", "ops")] == [1, 60, 0]
    assert not {"dead_letters", "rollup_jobs", "silences"} & set(written)

    tables = ["runs", "steps", "rollup_jobs", "op_sources"]
    for minute, expected in [(1, [2, 12, 6, 0]), (11, [1, 18, 3, 1])]:
        since = START + timedelta(minutes=minute)
        period = Selection(since=since, until=since + timedelta(minutes=1))
        written = export(stream, str(minute), period, tables)
        assert [table.rows for table in written.values()] == expected

    with pytest.raises(UsageError, match="--job does not apply"):
        export(stream, "bad", Selection("resnet"), ["dead_letters"])
    with pytest.raises(UsageError, match="no table named internal"):
        export(stream, "bad", ALL, ["internal.workers"])


def test_a_period_leaves_no_table_out(stream):
    assert list(export(stream, "period", Selection(since=START))) == list(
        export(stream, "all", ALL)
    )


def test_second_export_replaces_only_its_own_files(stream, tmp_path, small_files):
    out = tmp_path / "out"
    assert len(export(stream, str(out), ALL, ["steps", "runs"])["steps"].files) == 3
    (out / "notes.txt").write_text("mine")
    export(stream, out.as_uri(), ALL, ["steps"])
    assert count(out / "steps") == STEPS

    with pytest.raises(BadInputError, match="--replace"):
        export(stream, str(out), Selection("ranker"), ["steps"])
    export(stream, str(out), Selection("ranker"), ["steps"], replace=True)
    listed = json.loads((out / MANIFEST).read_text())["tables"]
    assert {table: entry["rows"] for table, entry in listed.items()} == {"steps": 12, "runs": 3}
    assert (count(out / "steps"), count(out / "runs")) == (12, 3)

    (out / "steps" / "mine.parquet").write_text("mine")
    before = contents(out)
    with pytest.raises(BadInputError, match=r"mine\.parquet is not from an export"):
        export(stream, str(out), ALL, replace=True)
    assert contents(out) == before
    assert (out / "notes.txt").read_text() == "mine"


def test_interrupted_export_changes_nothing_that_readers_see(stream, tmp_path, small_files):
    out, visible = tmp_path / "out", []

    def break_off(reader):
        yield from reader
        visible.append({*out.rglob("*.parquet"), *out.rglob(MANIFEST)})
        raise UnavailableError("the server died")

    @contextmanager
    def dying(sql, params):
        with stream(sql, params) as reader:
            batches = break_off(reader) if '"steps"' in sql else reader
            yield pa.RecordBatchReader.from_batches(reader.schema, batches)

    for _ in range(2):
        before = contents(out)
        with pytest.raises(UnavailableError, match="died"):
            export(dying, "out", ALL, ["runs", "steps"])
        assert visible.pop() == set(before)
        assert contents(out) == before
        export(stream, "out", ALL, ["runs", "steps"])


def test_export_that_fails_while_moving_files_has_no_manifest(stream, tmp_path):
    export(stream, "out", ALL, ["runs"])
    (tmp_path / "out" / "steps" / "stepwatch-00000.parquet").mkdir(parents=True)
    with pytest.raises(UnavailableError, match="cannot export to out"):
        export(stream, "out", ALL, ["runs", "steps"])
    assert not (tmp_path / "out" / MANIFEST).exists()


def test_failure_does_not_print_the_keys_in_a_uri(stream):
    with pytest.raises(UnavailableError, match="nosuch://bucket/path") as failure:
        export(stream, "nosuch://me:hunter2@bucket/path?token=hunter2", ALL)
    assert "hunter2" not in str(failure.value)


def test_command_exports_a_folder_to_an_object_store(site, tmp_path):
    with closing(Pipeline(site.data)) as pipeline:
        pipeline.send_steps([make_step(n, 60 * n) for n in range(5)])
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    env = {"AWS_EC2_METADATA_DISABLED": "true"}

    def make_bucket():
        try:
            return httpx.put(f"{endpoint}/lake", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command, env=site.env | env, stderr=subprocess.DEVNULL) as s3:
        try:
            wait_until(make_bucket)
            options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
            arguments = ["export", f"s3://key:secret@lake/ml?{options}", "--table", "steps"]
            site.run(*arguments, env=env)
            since = (START + timedelta(minutes=2)).isoformat()
            done = site.run(*arguments, "--since", since, "--replace", "--format", "json", env=env)
            signed = {
                "Authorization": "AWS4-HMAC-SHA256 Credential=key/0/us-east-1/s3/aws4_request"
            }
            with httpx.Client(base_url=endpoint, headers=signed, trust_env=False) as client:
                listing = client.get("/lake").text
                part = client.get("/lake/ml/steps/stepwatch-00000.parquet").content
        finally:
            s3.kill()
    assert [(row["table"], row["rows"]) for row in json.loads(done.stdout)] == [("steps", 3)]
    assert sorted(polars.read_parquet(part)["step"]) == [2, 3, 4]
    assert (listing.count(".parquet"), listing.count(MANIFEST)) == (1, 1)
    assert "unfinished" not in listing
