"""What the command's Python finds when it starts, and the names and settings that reach it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepwatch.client.supervise.naming import name_job
from tests.support.programs import missing, torch_python, wait_until
from tests.support.site import COMMAND

SEEN = """
    import json, sys
    heavy = [name for name in ("stepwatch", "google.protobuf", "psutil") if name in sys.modules]
    print(json.dumps([sys.path, heavy, getattr(sys.modules.get("sitecustomize"), "MINE", None)]))
"""


def make_bare_python(python):
    subprocess.run([python, "-m", "venv", "--without-pip", "bare"], check=True)
    return Path("bare/bin/python").absolute()


def find_old_python():
    found = [*sorted(Path.home().glob(".pyenv/versions/[23].[6-9].*/bin/python"))]
    found += filter(None, map(shutil.which, ("python3.8", "python3.9", "python3.10")))
    return found[0] if found else missing("no Python before 3.11 is installed")


@pytest.mark.parametrize(
    ("command", "job"),
    [
        ("python train.py --data other.py", "train"),
        ("/opt/env/bin/python3.12 -u -W ignore -X dev src/train.py", "train"),
        ("python -um vision.train", "vision.train"),
        ("python -c pass", "python"),
        ("torchrun --nproc-per-node 2 --standalone train.py --lr 1", "train"),
        ("torchrun --nnodes 2 -m vision.train", "vision.train"),
        ("python -m torch.distributed.run --nproc_per_node=2 train.py", "train"),
        ("accelerate launch --config_file fsdp.yaml tune.py", "tune"),
        ("python accelerate.py", "accelerate"),
        ("env A=b.py uv run python train.py", "train"),
        ("bash -eo pipefail scripts/nightly.sh", "nightly"),
        ("bash -lc 'cd src; python train.py'", "train"),
        ("./nightly.sh", "nightly"),
        ("/usr/bin/llama-server --port 1", "llama-server"),
    ],
)
def test_job_is_named_after_the_users_script(command, job):
    assert name_job(shlex.split(command)) == job


def test_flags_and_settings_reach_a_program_in_another_folder(supervised, finish, site, write):
    token = "admin-0123456789abcdef"
    env = {"STEPWATCH_ADMIN_TOKEN": token, "STEPWATCH_DATA": str(site.folder / "served")}
    server = site.start(env=env)
    write("stepwatch.toml", f'url = "{server.url}"\ntoken = "{token}"\njob = "from-file"')
    write("sub/job.py", "import stepwatch\nwith stepwatch.init() as run, run.step(): pass")
    flags = ["--run", "r1", "--tag", "a=b=c", "--tag", "d=e,f"]
    given = {"STEPWATCH_DATA": "", "STEPWATCH_TAGS": "team=vision,a=old"}
    process = supervised("sh", "-c", "cd sub && python job.py", flags=flags, env=given)
    assert finish(process) == ("", "")
    tags = {"team": "vision", "a": "b=c", "d": "e,f"}
    # It too reads the URL and the token from the file.
    [worker] = wait_until(lambda: server.rows("FROM workers WHERE status = 'finished'"))
    assert (worker["job"], worker["run"], worker["tags"]) == ("from-file", "r1", tags)
    assert len(server.rows("FROM steps")) == 1


@pytest.mark.parametrize("arguments", [[], ["--"], ["--tag", "a", "true"], ["--jbo", "a", "true"]])
def test_wrong_usage(site, arguments):
    assert "usage: stepwatch run" in site.run("run", *arguments, status=2).stderr


def test_starts_without_the_other_commands(supervised, finish):
    report = "import atexit, sys; atexit.register(lambda: print('typer' in sys.modules))"
    assert finish(supervised("true", preamble=report))[0] == "False\n"


@pytest.mark.parametrize("find_python", [lambda: sys.executable, find_old_python])
def test_python_starts_as_it_would_with_the_users_sitecustomize(
    supervised, finish, write, tmp_path, find_python
):
    write("mine/sitecustomize.py", "MINE = 'ran'")
    command, env = (find_python(), write("job.py", SEEN)), {"PYTHONPATH": str(tmp_path / "mine")}
    alone = json.loads(subprocess.check_output(command, env=env))
    output, errors = finish(supervised(*command, env=env))
    assert (json.loads(output), errors) == (alone, "")
    assert alone[1:] == [[], "ran"]


def test_error_in_the_users_sitecustomize_is_still_shown(supervised, finish, write):
    write("mine/sitecustomize.py", "import not_installed")
    process = supervised("env", "PYTHONPATH=mine", "python", "-c", "pass")
    alone = finish(process)[1]
    process = supervised("sh", "-c", 'PYTHONPATH="$PYTHONPATH:mine" python -c pass')
    assert "not_installed" in alone == finish(process)[1]


@pytest.mark.parametrize("find_python", [lambda: sys.executable, torch_python])
def test_python_without_our_packages_is_measured_from_inside(
    supervised, finish, stored, write, find_python
):
    """The second is another version of Python, which cannot load our zstandard."""
    program = """
        import importlib.util
        input()
        print([name for name in ("numpy", "duckdb") if importlib.util.find_spec(name)])"""
    process = supervised(make_bare_python(find_python()), write("job.py", program))
    wait_until(lambda: stored("FROM workers"))
    assert finish(process, text="\n") == ("[]\n", "")
    assert stored("SELECT command LIKE '%bare%', status FROM workers") == [(True, "finished")]
    assert stored("FROM step_memory WHERE allocator = 'heap'")


@pytest.mark.parametrize("reason", ["old Python", "old protobuf"])
def test_python_that_cannot_run_the_client_is_sampled_from_outside(
    supervised, finish, stored, write, reason
):
    python = find_old_python() if reason == "old Python" else make_bare_python(sys.executable)
    write("src/google/__init__.py", "")
    write("src/google/protobuf/__init__.py", "__version__ = '3.0.0'")
    program = """
        import sys
        kept = b"x" * (50 << 20)
        sys.stdin.read()
        import google.protobuf
        print(google.protobuf.__version__)"""
    process = supervised(python, write("src/job.py", program))
    wait_until(lambda: stored(f"FROM step_memory WHERE held_bytes BETWEEN {50 << 20} AND 9e7"))
    output, errors = finish(process)
    assert (output, errors.count("\n")) == ("3.0.0\n", 1)
    assert "is sampled from outside" in errors
    assert stored("SELECT job, status, exit_code FROM workers") == [("job", "finished", 0)]


def test_supervisor_under_another_adds_no_worker(supervised, finish, stored, write):
    write("job.py", "import stepwatch; stepwatch.init()")
    finish(supervised(*COMMAND, "run", "--job", "inner", "--", "python", "job.py"))
    assert stored("SELECT job, status FROM workers") == [("inner", "finished")]
