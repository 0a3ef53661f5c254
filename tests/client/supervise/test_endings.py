"""What the parent knows of a death, and the worker cannot say."""

import os
import signal

import psutil
import pytest

from tests.support.cgroup import write_tree
from tests.support.programs import torch_python, wait_until

ENDING = "SELECT status, exit_code, signal, error FROM workers"
DEATHS = "SELECT worker, summary FROM alerts WHERE rule = 'worker_died'"
WAITING = """
    import os, sys, stepwatch
    run = stepwatch.init(tags={"team": "vision"})
    with run.step():
        pass
    print(os.getpid())
    sys.stdin.read()
"""
# As on a kernel that tells an exit code to the parent alone.
OLD_KERNEL = "import os; os.__dict__.pop('pidfd_open', None)\n"


def count_kills(root, version, kills):
    """Returns what makes a process read this tree."""
    v1, v2 = "sys/fs/cgroup/memory/job/memory", "sys/fs/cgroup/job/memory"
    files = {
        "v1": {
            "proc/self/cgroup": "4:memory:/job\n",
            f"{v1}.limit_in_bytes": 1 << 34,
            f"{v1}.oom_control": f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n",
        },
        "v2": {
            "proc/self/cgroup": "0::/job\n",
            f"{v2}.max": "max",
            f"{v2}.events": f"max 9\noom 9\noom_kill {kills}\noom_group_kill 0\n",
        },
        "none": {"proc/vmstat": f"pgfault 1\noom_kill {kills}\n"},
    }
    write_tree(root, files[version])
    return f"from stepwatch.client.measure import pool; pool.ROOT = {str(root)!r}\n"


@pytest.mark.parametrize(
    ("ending", "returncode", "expected"),
    [
        ("raise SystemExit(3)", 3, ("failed", 3, None, "exited with code 3")),
        ("os._exit(0)", 0, ("finished", 0, None, None)),
        ("run.close(); os._exit(4)", 4, ("failed", 4, None, "exited with code 4")),
        ("os.abort()", -6, ("failed", None, 6, "killed by SIGABRT")),
        ("raise KeyboardInterrupt", -2, ("stopped", None, 2, None)),
    ],
)
def test_exit_is_exact(supervised, finish, stored, write, ending, returncode, expected):
    process = supervised("python", write("job.py", f"{WAITING}    {ending}"))
    wait_until(lambda: stored("FROM workers WHERE status = 'running'"))
    finish(process, returncode)
    assert stored(ENDING) == [expected]


@pytest.mark.parametrize(
    "start",
    ["import stepwatch; stepwatch.init()", "pass", "import stepwatch; stepwatch.init().close()"],
    ids=["in its run", "before", "after"],
)
@pytest.mark.parametrize("launcher", [("python",), ("sh", "-c", 'python "$0"; exit $?')])
def test_crash_keeps_its_traceback_and_is_one_death(
    supervised, finish, stored, pipeline, write, start, launcher
):
    script = write("job.py", f"{start}\nraise ValueError('bad batch')")
    _, errors = finish(
        supervised(*launcher, script, flags=["--tag", "a=b"], preamble=OLD_KERNEL), 1
    )
    assert errors.endswith("ValueError: bad batch\n")
    assert "stepwatch:" not in errors
    assert stored(ENDING) == [("failed", 1, None, "ValueError: bad batch")]
    [(traceback, command, tag)] = stored("SELECT traceback, command, tags.a FROM workers")
    assert ('job.py", line 2' in traceback, "job.py" in command, tag) == (True, True, "b")
    pipeline.evaluate()
    assert len(stored(DEATHS)) == 1


@pytest.mark.parametrize(("version", "kills"), [("v1", 1), ("v2", 1), ("none", 1), ("v2", 0)])
def test_sigkill_is_put_down_to_memory_only_if_the_kernel_counted_it(
    supervised, finish, stored, pipeline, write, tmp_path, version, kills
):
    preamble = count_kills(tmp_path / "root", version, 5)
    process = supervised("python", write("job.py", WAITING), preamble=preamble)
    pid = int(process.stdout.readline())
    wait_until(lambda: stored("FROM steps"))
    count_kills(tmp_path / "root", version, 5 + kills)
    os.kill(pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    error = "killed by the kernel, out of memory" if kills else "killed by SIGKILL"
    assert stored(ENDING) == [("failed", None, 9, error)]
    assert stored("SELECT pid, tags.team FROM workers") == [(pid, "vision")]
    pipeline.evaluate()
    [(_, summary)] = stored(DEATHS)
    assert ("Running out of memory is certain" in summary) == bool(kills)


def test_kill_of_a_workers_child_is_named_in_its_error(supervised, finish, stored, write, tmp_path):
    program = count_kills(tmp_path / "root", "v2", 0) + (
        "import subprocess, stepwatch\nstepwatch.init()\nprint()\ninput()\n"
        "subprocess.run('kill -9 $$', shell=True, check=True)"
    )
    process = supervised("python", write("job.py", program))
    process.stdout.readline()
    count_kills(tmp_path / "root", "v2", 1)
    finish(process, 1, "\n")
    [(error,)] = stored("SELECT error FROM workers")
    assert error.startswith("subprocess.CalledProcessError")
    assert error.endswith("out of memory")


def test_death_under_a_script_that_goes_on_is_reported_at_once(
    supervised, finish, stored, write, tmp_path
):
    preamble = OLD_KERNEL + count_kills(tmp_path / "root", "v2", 0)
    script = write("job.sh", f"python {write('job.py', WAITING)}; cat")
    process = supervised("sh", script, preamble=preamble)
    pid = int(process.stdout.readline())
    wait_until(lambda: stored("FROM steps"))
    count_kills(tmp_path / "root", "v2", 1)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: stored("FROM workers WHERE status = 'failed'"))
    finish(process)
    assert stored(ENDING) == [("failed", None, 9, "killed by the kernel, out of memory")]


def test_shell_tells_the_signal_that_killed_its_last_program(supervised, finish, stored, write):
    script = write("job.sh", f"python {write('job.py', WAITING)}; exit $?")
    process = supervised("sh", script, preamble=OLD_KERNEL)
    pid = int(process.stdout.readline())
    wait_until(lambda: stored("FROM steps"))
    os.kill(pid, signal.SIGKILL)
    finish(process, 137)
    assert stored(ENDING) == [("failed", None, 9, "killed by SIGKILL")]


@pytest.mark.skipif(
    tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15), reason="needs Linux 6.15"
)
def test_new_kernel_tells_the_exit_code_that_a_shell_hides(supervised, finish, stored, write):
    program = write("job.py", f"{WAITING}    raise SystemExit(3)")
    process = supervised("sh", "-c", f"python {program}; true")
    wait_until(lambda: stored("FROM steps"))
    finish(process)
    assert stored(ENDING) == [("failed", 3, None, "exited with code 3")]


def test_script_that_fails_after_training_fails_the_run(supervised, finish, stored, write):
    finish(supervised("sh", "-c", f"python {write('job.py', WAITING)}; exit 5"), 5)
    [(status, code, _, error)] = stored(ENDING)
    assert (status, code) == ("failed", 5)
    assert error == "this worker had finished, and then the command failed: exited with code 5"


def test_what_a_killed_job_spooled_is_sent(supervised, finish, stored, write):
    program = """
        import gc, os, threading, stepwatch
        from stepwatch.client.delivery.destination import Destination
        from stepwatch.client.delivery.sender import Sender
        Destination.open = lambda *_: threading.Event().wait()
        run = stepwatch.init()
        for _ in run.iterate(range(50)):
            pass
        [sender] = [each for each in gc.get_objects() if type(each) is Sender]
        sender.flush(0)
        os.kill(os.getpid(), 9)"""
    finish(supervised("python", write("job.py", program)), -9)
    assert stored("SELECT count(*) FROM steps") == [(50,)]
    assert stored("SELECT status, signal FROM workers") == [("failed", 9)]


def test_worker_that_dies_before_its_first_heartbeat_has_its_names(supervised, finish, stored):
    finish(supervised("python", "-c", "import os, stepwatch; stepwatch.init('j'); os._exit(7)"), 7)
    assert stored("SELECT job, status, exit_code FROM workers") == [("j", "failed", 7)]


def test_torchrun_tells_how_each_rank_ended(supervised, finish, stored, pipeline, write, tmp_path):
    """Rank 1 is killed for memory, and torchrun then stops rank 0."""
    preamble = OLD_KERNEL + count_kills(tmp_path / "root", "v2", 0)
    torchrun = (torch_python(), "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    process = supervised(
        *torchrun, write("job.py", "import time; time.sleep(200)"), preamble=preamble
    )
    wait_until(lambda: len(stored("FROM workers")) == 2, 120)
    [(pid,)] = stored("SELECT pid FROM workers WHERE worker = '1'")
    count_kills(tmp_path / "root", "v2", 1)
    psutil.Process(pid).kill()
    finish(process, 1)
    assert stored("SELECT job, worker, status, signal, error FROM workers ORDER BY worker") == [
        ("job", "0", "stopped", 15, None),
        ("job", "1", "failed", 9, "killed by the kernel, out of memory"),
    ]
    assert stored("SELECT count(DISTINCT run) FROM workers") == [(1,)]
    pipeline.evaluate()
    assert [worker for worker, _ in stored(DEATHS)] == ["1"]
