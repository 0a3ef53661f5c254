"""SQL on a lake that real stores published."""

import csv
import io
import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import boto3
import pytest

import stepwatch
from stepwatch.errors import BadInputError, UnavailableError, UsageError
from stepwatch.queries.guard import Limits, run_query
from stepwatch.store.lake.place import Place, ShardStatus, list_tables
from stepwatch.store.lake.publisher import LakePublisher
from stepwatch.web.cookbook import read_cookbook
from tests.support.empty_store import ensure_store
from tests.support.fleet_history import fill_fleet_history
from tests.support.history import START, fill_history
from tests.support.pipeline import Pipeline
from tests.support.programs import free_port, wait_until

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SILENCE = """
    INSERT INTO silences (id, job, run, worker, rule, created_at, ends_at)
    VALUES ('s', '*', '*', '*', '*', '2030-01-01', ?)"""
COUNT = "SELECT count(*) AS n FROM steps"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Shard 0, shard 1, and a single store with the input of both."""
    fills = [[fill_history], [fill_fleet_history], [fill_history, fill_fleet_history]]
    with ExitStack() as opened:
        stores = []
        # Shard 0 has not heard yet that the silence was ended.
        for each, ends_at in zip(fills, ["2030-01-03", "2030-01-02", "2030-01-02"], strict=True):
            folder = ensure_store(tmp_path_factory.mktemp("store"))
            pipeline = opened.enter_context(closing(Pipeline(folder)))
            for fill in each:
                fill(pipeline)
            with pipeline.store.transaction() as db:
                db.execute(SILENCE, [ends_at])
            stores.append(pipeline.store)
        yield stores


@pytest.fixture(scope="module")
def lake(stores, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake") / "a lake's 100%"
    for shard in (0, 1):
        with closing(LakePublisher(stores[shard], str(folder), shard, 2)) as publisher:
            publisher.publish()
    return folder


@pytest.fixture
def copy(lake, tmp_path):
    return shutil.copytree(lake, tmp_path / "copy")


@pytest.fixture(autouse=True)
def never_behind(monkeypatch, isolated):
    monkeypatch.setenv("STEPWATCH_LAKE_SECONDS", "3600")


def ask(store, sql, **params):
    return run_query(store, sql, params, Limits(60, 10**6)).table


def as_text(*tables):
    """NaN equals nothing, and a sum of floats depends on their order in the last digits."""
    rows = (row.values() for table in tables for row in table.to_pylist())
    return [repr([f"{v:.11g}" if isinstance(v, float) else v for v in row]) for row in rows]


@pytest.mark.parametrize("recipe", read_cookbook(), ids=lambda recipe: recipe.name)
def test_cookbook_answer_is_that_of_one_store_with_all_the_jobs(stores, lake, recipe):
    expected, answer = ask(stores[2], recipe.sql), stepwatch.query(recipe.sql, lake=lake)
    assert expected.num_rows
    assert (answer.schema, as_text(answer)) == (expected.schema, as_text(expected))


def test_each_table_has_the_stores_types_and_the_rows_of_all_shards(stores, lake):
    held = [{name: ask(store, f"FROM {name}") for name in list_tables()} for store in stores[:2]]
    for name in list_tables():
        parts = [tables[name] for tables in held]
        if name == "silences":
            del parts[0]
        answer = stepwatch.query(f"FROM {name}", lake=lake)
        assert answer.schema == parts[0].schema, name
        assert sorted(as_text(answer)) == sorted(as_text(*parts)), name


@pytest.mark.parametrize(
    "sql",
    [
        "SHOW TABLES",
        "DESCRIBE node_outputs",
        "DESCRIBE alerts",
        "SELECT column_name, count FROM (SUMMARIZE steps)",
        'SELECT count(*) FROM main."STEPS"',
        "WITH steps AS (FROM steps WHERE step = 3) SELECT count(*) FROM steps",
        "SELECT max(internal.minute_end(started_at)) FROM steps",
        "SELECT max(started_at)::VARCHAR FROM steps",
    ],
)
def test_other_ways_to_name_a_table_answer_as_on_a_store(stores, lake, sql):
    assert stepwatch.query(sql, lake=lake).equals(ask(stores[2], sql))


def test_parameters_are_bound_and_rows_are_streamed(stores, lake):
    sql = "SELECT job, step FROM steps WHERE job IN $jobs AND started_at >= $since ORDER BY ALL"
    params = {"jobs": ["resnet", "vit", "'; --"], "since": START + timedelta(minutes=1)}
    with stepwatch.query(sql, params, lake=lake, stream=True) as reader:
        assert b"stepwatch-lake" in reader.schema.metadata
        answer = reader.read_all()
    assert set(answer["job"].to_pylist()) == {"resnet", "vit"}
    assert answer.equals(ask(stores[2], sql, **params))


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("DELETE FROM steps", "only one SELECT"),
        ("FROM 'steps/*.parquet'", "files cannot be read"),
        ("FROM internal.steps", "internal.steps is not in the lake"),
        ("SELECT nope FROM steps", "nope"),
        ("SELECT job::INTEGER FROM steps", "Conversion Error"),
        ("SELECT 1 +", "Parser Error"),
    ],
)
def test_bad_query_is_refused_and_the_next_is_answered(stores, lake, sql, reason):
    with pytest.raises(BadInputError, match=reason):
        stepwatch.query(sql, lake=lake)
    assert stepwatch.query(COUNT, lake=lake).equals(ask(stores[2], COUNT))


def test_only_the_named_tables_and_the_matching_files_are_opened(stores, copy):
    for log in (copy / "runs" / "_delta_log").glob("*.json"):
        log.write_text("not a log")
    for file in (copy / "steps" / "shard=1").glob("*.parquet"):
        file.unlink()
    sql = f"{COUNT} WHERE job = $job"
    # Shard 1's jobs are from "bert" to "vit", but all its steps are earlier.
    late = {"job": "resnet", "since": START + timedelta(minutes=17)}
    answer = stepwatch.query(f"{sql} AND started_at > $since", late, lake=copy)
    assert answer["n"][0].as_py() > 0
    assert answer.equals(ask(stores[2], f"{sql} AND started_at > $since", **late))
    with pytest.raises(UnavailableError, match="cannot read the lake at"):
        stepwatch.query(sql, {"job": "vit"}, lake=copy)
    with pytest.raises(UnavailableError, match="cannot read runs in the lake at"):
        stepwatch.query("FROM runs", lake=copy)


def test_result_says_how_fresh_each_shard_is_and_warns_of_missing_rows(lake, copy):
    def read(folder):
        return json.loads(stepwatch.query(COUNT, lake=folder).schema.metadata[b"stepwatch-lake"])

    moments = [status.published_at.isoformat() for status in Place(str(lake)).read_statuses()]
    fresh = {"published_at": moments[0], "shards": moments, "behind": [], "unpublished": []}
    assert read(lake) == fresh
    old = datetime(2020, 1, 2, tzinfo=UTC)
    Place(str(copy)).write_status(ShardStatus(1, 4, old))
    Place(str(copy)).write_status(ShardStatus(2, 4, None))
    said = r"2 of 4 shards up to 2020-01-02 00:00:00 UTC.*behind: shard 1\..*missing: shards 2, 3\."
    with pytest.warns(UserWarning, match=said):
        assert read(copy) == {
            "published_at": None,
            "shards": [moments[0], old.isoformat(), None, None],
            "behind": [1],
            "unpublished": [2, 3],
        }


def test_command_keeps_freshness_out_of_its_output_and_writes_nothing(stores, lake, site):
    before = {path: path.stat().st_mtime_ns for path in lake.rglob("*")}
    env = {"STEPWATCH_LAKE": str(lake), "STEPWATCH_QUERY_ROWS": "2"}
    sql = "SELECT DISTINCT job FROM runs ORDER BY job"
    done = site.run("sql", "--lake", sql, "--format", "csv", env=env)
    assert list(csv.DictReader(io.StringIO(done.stdout))) == ask(stores[2], sql).to_pylist()
    assert done.stderr.startswith("The lake has the rows of all 2 shards up to 20")
    done = site.run("sql", "--lake", sql, env=env)
    assert done.stdout.split()[-2:] == ["bert", "gpt"]
    assert "cut at the limit of 2 rows" in done.stderr
    assert {path: path.stat().st_mtime_ns for path in lake.rglob("*")} == before
    assert not site.data.exists()


def test_missing_setting_lake_or_extra_is_named(lake, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"no lake is set.*STEPWATCH_LAKE"):
        stepwatch.query(COUNT, lake=True)
    with pytest.raises(UnavailableError, match=r"no lake at .*typo: it is not a folder"):
        stepwatch.query(COUNT, lake="typo")
    with pytest.raises(BadInputError, match="no consumer has published to it"):
        stepwatch.query(COUNT, lake=tmp_path)
    with pytest.raises(UsageError, match="leave out url="):
        stepwatch.query(COUNT, lake=lake, url="http://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "pyspark.errors", None)
    monkeypatch.delitem(sys.modules, "stepwatch.queries.spark", raising=False)
    monkeypatch.delattr("stepwatch.queries.spark", raising=False)
    with pytest.raises(UsageError, match=r"stepwatch\[spark\]"):
        stepwatch.query(COUNT, lake=lake, spark="sc://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=r"stepwatch\[lake\]"):
        stepwatch.query(COUNT, lake=lake)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_object_store_is_read_with_the_callers_credentials_or_named_as_down(
    stores, lake, monkeypatch
):
    endpoint = f"http://127.0.0.1:{(port := free_port())}"
    keys = {"ACCESS_KEY_ID": "dummy-key", "SECRET_ACCESS_KEY": "dummy-secret"}
    rest = {"ENDPOINT_URL": endpoint, "REGION": "us-east-1", "ALLOW_HTTP": "true"}
    for name, value in (keys | rest | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("STEPWATCH_LAKE", "s3://lakes/fleet")
    with pytest.raises(UnavailableError, match="cannot read the lake at s3://lakes/fleet"):
        stepwatch.query(COUNT, lake=True)
    # Not in a thread, since deltalake holds the GIL while it lists files.
    server = subprocess.Popen([sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{port}"])
    try:
        wait_until(lambda: is_listening(port))
        client = boto3.Session().client("s3", endpoint_url=endpoint, region_name="us-east-1")
        client.create_bucket(Bucket="lakes")
        for file in [*lake.glob("steps/*/*"), *lake.glob("status/*")]:
            client.put_object(
                Bucket="lakes", Key=f"fleet/{file.relative_to(lake)}", Body=file.read_bytes()
            )
        sql = "SELECT job, sum(step) FROM steps GROUP BY job ORDER BY job"
        assert stepwatch.query(sql, lake=True).equals(ask(stores[2], sql))
        assert stepwatch.query("FROM alerts", lake=True).num_rows == 0
    finally:
        server.kill()
        server.wait()


def test_runaway_query_is_stopped_at_the_memory_limit(lake, monkeypatch):
    monkeypatch.setenv("STEPWATCH_QUERY_MEMORY_MB", "256")
    sql = "SELECT step, string_agg(run, ',') OVER () FROM steps, range(300)"
    with pytest.raises(BadInputError, match="memory limit"):
        stepwatch.query(sql, lake=lake)
