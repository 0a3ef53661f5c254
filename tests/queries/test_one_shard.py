"""Every way to ask one shard says that it is one, and a single store says nothing."""

from contextlib import closing

import pyarrow as pa
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import stepwatch
from stepwatch.cli.app import app
from stepwatch.http.app import make_app
from stepwatch.queries.guard import Limits
from stepwatch.settings import load
from stepwatch.store.database import Store
from stepwatch.web.api.query import query_routes
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from tests.support.empty_store import ensure_store

LIMITS = Limits(60, 1000)
SAID = "sees only shard 1, one of 3 shards. For the whole fleet, use"
NO_ROWS = "SELECT job FROM steps"


def make_shard(folder):
    with closing(Store(ensure_store(folder))) as store, store.transaction() as db:
        db.execute("INSERT INTO internal.shard (shard, shards) VALUES (1, 3)")
    return folder


@pytest.mark.parametrize("is_shard", [False, True])
def test_routes_and_page(tmp_path, is_shard):
    with closing(Store((make_shard if is_shard else ensure_store)(tmp_path / "data"))) as store:
        pages = Pages(store, LIMITS, lambda: Ingest({}, 0, None))
        routes = [query_routes(store, LIMITS), dashboard_routes(pages)]
        web = TestClient(make_app(load(), routes, lambda: None), "http://localhost")
        answer = web.post("/v1/query", json={"sql": NO_ROWS})
        stream = web.post("/v1/query/stream", json={"sql": NO_ROWS})
        page = web.get("/sql").text
    headers = [each.headers.get("Stepwatch-Shard") for each in (answer, stream)]
    metadata = pa.ipc.open_stream(stream.content).schema.metadata
    if is_shard:
        assert (headers, SAID in answer.json()["note"], SAID in page) == (["1/3"] * 2, True, True)
        assert metadata == {b"stepwatch-shard": b'{"shard": 1, "shards": 3}'}
    else:
        assert (headers, metadata, "sees only" in page) == ([None] * 2, None, False)
        assert list(answer.json()) == ["columns", "rows", "truncated"]


def test_commands_and_function_on_a_folder(tmp_path):
    data = make_shard(tmp_path / "data")

    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--data", str(data)], catch_exceptions=False)

    for style in ("table", "json"):
        done = run("sql", NO_ROWS, "--format", style)
        assert done.stderr == f"This query {SAID} stepwatch sql --lake.\n"
    assert done.stdout == "[]\n"
    assert f"This export {SAID}" in run("export", "out", "--table", "runs").stderr
    with pytest.warns(UserWarning, match=f"{SAID} .*lake=True") as warned:
        stepwatch.query(NO_ROWS, data=data)
    assert warned[0].filename == __file__
