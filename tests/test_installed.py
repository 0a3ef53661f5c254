"""The package as users get it, away from the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib

import psutil
import pytest

from tests.support.programs import DATA, ROOT, need


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def from_wheel(uv, folder):
    """By way of an sdist, which is where data folders get lost."""
    run(uv, "build", "-q", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def from_git(uv, folder):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "tests")
    shutil.copytree(ROOT, folder, ignore=unwanted)
    git = [need("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments)
    return f"git+{folder.as_uri()}"


def test_slim_client_publishes_on_the_oldest_protobuf(tmp_path, site):
    uv = os.environ.get("UV") or need("uv")
    project = tomllib.loads((ROOT / "deploy/client/pyproject.toml").read_text())["project"]
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == full["version"]
    assert set(project["dependencies"]) <= set(full["dependencies"])
    [oldest] = [d.replace(">=", "==") for d in project["dependencies"] if d.startswith("protobuf")]
    venv = tmp_path / "venv"
    run(uv, "venv", "-q", "--python", sys.executable, venv)
    run(uv, "pip", "install", "-q", "--python", venv, ROOT / "deploy/client", oldest)
    installed = json.loads(run(uv, "pip", "list", "-q", "--python", venv, "--format", "json"))
    assert {p["name"] for p in installed} == {"protobuf", "psutil", "stepwatch-client", "zstandard"}

    server = site.start()
    program = f"""
        import stepwatch, stepwatch.importers.traces.kineto, stepwatch.importers.traces.xplane
        with stepwatch.init("slim", url="{server.url}") as run, run.step(), run.operation("a"):
            run.log_step_stats(open("{DATA / "mlp_bfc-infer-step1.pb"}", "rb").read())
        try:
            stepwatch.query("FROM steps")
        except stepwatch.StepwatchError as error:
            print(error)"""
    job = site.job(program, venv / "bin/python", {"PYTHONPATH": ""}, stdout=subprocess.PIPE)
    assert "query needs pyarrow" in job.communicate()[0]
    server.settle()
    assert server.rows("SELECT traced, operation FROM steps JOIN operations USING (job, step)") == [
        {"traced": True, "operation": "a"}
    ]

    command = [venv / "bin/stepwatch", "run", "--url", server.url, "--", venv / "bin/python"]
    (tmp_path / "crash.py").write_text("import time; time.sleep(3); raise KeyError('shard')")
    crashed = subprocess.run([*command, "crash.py"], env=os.environ | {"PYTHONPATH": ""})
    assert crashed.returncode == 1
    server.settle()
    assert server.rows("SELECT exit_code, error FROM workers WHERE job = 'crash'") == [
        {"exit_code": 1, "error": "KeyError: 'shard'"}
    ]
    other = subprocess.run([command[0], "serve"], stderr=subprocess.PIPE, text=True)
    assert (other.returncode, "in the full package" in other.stderr) == (2, True)


@pytest.mark.parametrize("source", [from_wheel, pytest.param(from_git, marks=pytest.mark.long)])
def test_demo_finds_the_leaking_worker_alone_and_stops_cleanly(tmp_path, source):
    uv = os.environ.get("UV") or need("uv")
    venv = tmp_path / "venv"
    run(uv, "venv", "-q", "--python", sys.executable, venv)
    run(uv, "pip", "install", "-q", "--python", venv, source(uv, tmp_path / "source"))

    command = [venv / "bin" / "stepwatch", "demo", "--http", "127.0.0.1:0", "--data", "store"]
    with subprocess.Popen([*command, "--seconds", "60"], stdout=subprocess.PIPE, text=True) as demo:
        alert = next(line for line in demo.stdout if "ALERT" in line)
        assert "`network.activations.append(hidden)` keeps 1" in alert
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.terminate()
        output = demo.stdout.read()
    assert demo.returncode == 0
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []

    suggestion = shlex.split(output.rpartition("Try:\n")[2].splitlines()[0])
    assert "Conv2D" in run(*suggestion)
    alerts = json.loads(run(command[0], "alerts", "--data", "store", "--format", "json"))
    assert {(alert["job"], alert["worker"]) for alert in alerts} == {("rings", "2")}
