"""`stepwatch.query` from the slim client's wheel, beside pyarrow alone."""

import json
import os
import subprocess
import sys

from tests.support.programs import ROOT, need

TOKEN = "a-token-that-is-long-enough-to-be-taken"

WITHOUT_PYARROW = """
    import stepwatch
    try:
        stepwatch.query("SELECT 1")
    except stepwatch.StepwatchError as error:
        print(error)"""

WITH_PYARROW = """
    import datetime, os, sys
    import stepwatch

    def refusal(ask):
        try:
            ask()
        except stepwatch.StepwatchError as error:
            return str(error)
        sys.exit("no error")

    token = os.environ.pop("TOKEN")
    assert "401" in refusal(lambda: stepwatch.query("SELECT 1"))
    assert stepwatch.query("SELECT 1", token=token).num_rows == 1
    os.environ["STEPWATCH_TOKEN"] = token

    params = {"day": datetime.date(2030, 1, 2), "blob": b"\\xff", "names": ["a'", None]}
    sql = "SELECT $day AS day, $blob AS blob, $names AS names"
    assert stepwatch.query(sql, params).to_pylist() == [params]
    with stepwatch.query("FROM range($n)", {"n": 250_000}, stream=True) as reader:
        assert sum(batch.num_rows for batch in reader) == 250_000

    assert "read-only" in refusal(lambda: stepwatch.query("DELETE FROM steps"))
    assert "cannot bind $a" in refusal(lambda: stepwatch.query("SELECT $a", {"a": object()}))
    assert "full stepwatch package" in refusal(lambda: stepwatch.query("SELECT 1", data="folder"))
    late = "SELECT if(range < 3000000, range, error('too far')) FROM range(4000000)"
    assert "too far" in refusal(stepwatch.query(late, stream=True).read_all)

    reader = stepwatch.query("FROM range(10000000000000)", stream=True)
    reader.read_next_batch()
    print("reading", flush=True)
    input()
    assert "broke off" in refusal(reader.read_all)
    assert "cannot reach" in refusal(lambda: stepwatch.query("SELECT 1"))"""


def test_slim_client_queries_a_server_once_pyarrow_is_there(tmp_path, site):
    def uv(*arguments):
        command = [os.environ.get("UV") or need("uv"), "-q", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    venv = tmp_path / "venv"
    uv("venv", "--python", sys.executable, venv)
    uv("build", "--wheel", "--out-dir", tmp_path / "dist", ROOT / "deploy/client")
    uv("pip", "install", "--python", venv, *(tmp_path / "dist").glob("*.whl"))
    server = site.start(env={"STEPWATCH_ADMIN_TOKEN": TOKEN})
    env = {"PYTHONPATH": "", "STEPWATCH_URL": server.url, "STEPWATCH_DATA": "", "TOKEN": TOKEN}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    job = site.job(WITHOUT_PYARROW, venv / "bin/python", env, **pipes)
    assert "pip install pyarrow" in job.communicate()[0]

    uv("pip", "install", "--python", venv, "pyarrow")
    installed = {p["name"] for p in json.loads(uv("pip", "list", "-p", venv, "--format", "json"))}
    assert installed.isdisjoint({"numpy", "httpx", "pydantic", "duckdb"})
    job = site.job(WITH_PYARROW, venv / "bin/python", env, **pipes)
    assert job.stdout.readline() == "reading\n"
    server.process.kill()
    server.process.wait()
    job.communicate("\n")
    assert job.returncode == 0
