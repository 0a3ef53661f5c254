"""Which of a command's processes are workers, and what is measured of each."""

import sys

import pytest

from tests.support.cgroup import MIB
from tests.support.programs import free_port, need, torch_python, wait_until

WORKERS = "SELECT job, worker, status FROM workers ORDER BY ALL"
STEPS = "SELECT worker, count(*) FROM steps GROUP BY ALL ORDER BY ALL"
RUNS = "SELECT count(DISTINCT run) FROM workers"
DEATHS = "FROM internal.deaths"
TRAIN = """
import torch

def train(steps, batches=None):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches or [torch.ones(2)] * steps:
        model(batch).sum().backward()
        optimizer.step()
"""


def test_program_that_calls_init_late_is_one_worker(supervised, finish, stored, write):
    program = """
        import time
        time.sleep(4)
        import stepwatch
        with stepwatch.init("mine") as run, run.step():
            pass"""
    finish(supervised("python", write("job.py", program)))
    assert stored(WORKERS) == [("mine", "0", "finished")]


def test_init_takes_over_from_the_run_that_was_opened_by_time(supervised, finish, stored, write):
    write("later.py", "import stepwatch\nwith stepwatch.init() as run, run.step(): pass")
    process = supervised("python", write("job.py", "input()\nimport later"))
    wait_until(lambda: stored("FROM workers"))
    finish(process, text="\n")
    assert (stored(WORKERS), stored(STEPS)) == ([("job", "0", "finished")], [("0", 1)])
    assert stored(DEATHS) == []


def test_each_init_of_a_sweep_is_a_run(supervised, finish, stored, write):
    program = "import stepwatch\nfor rate in range(3): stepwatch.init(tags={'rate': rate}).close()"
    finish(supervised("python", write("sweep.py", program)))
    assert (stored(RUNS), stored(WORKERS)) == ([(3,)], [("sweep", "0", "finished")] * 3)


def test_scripts_in_turn_are_one_worker_and_no_death(supervised, finish, stored, write):
    write("a.py", "import stepwatch\nwith stepwatch.init() as run, run.step(): pass")
    script = """
        python -c 'print("setup")'
        python -c 'import not_installed' 2> /dev/null
        python a.py
        python a.py
        python -c pass"""
    finish(supervised("sh", write("pipeline.sh", script)))
    assert (stored(WORKERS), stored(STEPS)) == ([("pipeline", "0", "finished")], [("0", 2)])
    assert stored(DEATHS) == []


def test_scripts_side_by_side_are_two_workers(supervised, finish, stored, write):
    write("a.py", "import os, time\nwhile not os.path.exists('stop'): time.sleep(0.05)")
    process = supervised("sh", "-c", "python a.py & python a.py; wait")
    wait_until(lambda: len(stored("FROM workers")) == 2)
    write("stop", "")
    finish(process)
    [first, (second, pid)] = stored("SELECT worker, pid FROM workers ORDER BY worker")
    assert (first[0], second, stored(RUNS), stored(DEATHS)) == ("0", f"0.{pid}", [(1,)], [])


def test_helpers_are_counted_as_children(supervised, finish, stored, write):
    program = """
        import multiprocessing, subprocess, sys, time

        def hold():
            kept = b"x" * (60 << 20)
            time.sleep(200)

        if __name__ == "__main__":
            tool = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
            for method in ("fork", "spawn"):
                multiprocessing.get_context(method).Process(target=hold, daemon=True).start()
            input()
            time.sleep(2)
            tool.kill()"""
    process = supervised("python", write("job.py", program))
    held = f"FROM step_memory WHERE allocator = 'children' AND held_bytes > {120 * MIB}"
    wait_until(lambda: stored(held))
    finish(process, text="\n")
    assert stored(WORKERS) == [("job", "0", "finished")]


def test_spawned_ranks_are_the_workers_and_their_parent_and_loaders_are_not(
    supervised, finish, stored, write
):
    program = """
def rank(index):
    spike = b"x" * (400 << 20)
    del spike
    train(0, torch.utils.data.DataLoader(torch.ones(3 + index, 2), num_workers=1))

if __name__ == "__main__":
    input()
    torch.multiprocessing.spawn(rank, nprocs=2)"""
    process = supervised(torch_python(), write("job.py", TRAIN + program))
    # The parent has joined by time, so rank 0 has to take its name.
    wait_until(lambda: stored("FROM workers"), 120)
    finish(process, text="\n")
    assert stored(WORKERS) == [("job", "0", "finished"), ("job", "1", "finished")]
    assert (stored(STEPS), stored(RUNS), stored(DEATHS)) == ([("0", 3), ("1", 4)], [(1,)], [])
    assert stored(
        f"""SELECT worker FROM step_memory WHERE allocator = 'host' GROUP BY ALL
            HAVING max(peak_bytes) > min(held_bytes) + {300 * MIB} ORDER BY ALL"""
    ) == [("0",), ("1",)]


def test_accelerate_launch(supervised, finish, stored, write):
    program = "import accelerate\naccelerator = accelerate.Accelerator(cpu=True)\n"
    write("tune.py", program + TRAIN + "train(3 + accelerator.process_index)")
    # Without MPI, `--multi_gpu` is its way to start several processes, through torchrun's agent.
    flags = ("--multi_gpu", "--num_processes", 2, "--main_process_port", free_port())
    finish(supervised(torch_python().with_name("accelerate"), "launch", *flags, "tune.py"))
    assert stored(WORKERS) == [("tune", "0", "finished"), ("tune", "1", "finished")]
    assert (stored(STEPS), stored(RUNS)) == ([("0", 3), ("1", 4)], [(1,)])
    assert stored("SELECT DISTINCT exit_code FROM workers") == [(0,)]


@pytest.mark.parametrize("where", ["above", "under"])
def test_nodes_share_the_launchers_run(supervised, finish, stored, write, where):
    """The launcher is above the two supervisors, as srun is, or under each, as torchrun is."""
    write("job.py", "import stepwatch; stepwatch.init()")
    for rank in "01":
        slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
        torch = ("TORCHELASTIC_RUN_ID=job42", "GROUP_WORLD_SIZE=2", f"RANK={rank}")
        if where == "above":
            finish(supervised("python", "job.py", env=slurm | {"SLURM_PROCID": rank}))
        else:
            finish(supervised("env", *torch, "python", "job.py"))
    run = "slurm-7.0" if where == "above" else "job42"
    assert stored("SELECT run, worker FROM workers ORDER BY ALL") == [(run, "0"), (run, "1")]


@pytest.mark.long
def test_leak_with_no_steps_gets_an_alert_and_its_line(supervised, finish, site, write):
    """The limit makes it urgent. Even so, growth without steps must last a minute."""
    program = """
        import os, resource, time
        replies = []
        resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, -1))
        while not os.path.exists("stop"):
            replies.append(b"x" * (200 << 10))
            time.sleep(0.05)"""
    folder = str(site.folder / "served")
    server = site.start(env={"STEPWATCH_ALERT_SECONDS": "1", "STEPWATCH_DATA": folder})
    process = supervised("python", write("serve.py", program), flags=["--url", server.url])
    [alert] = wait_until(lambda: server.rows("FROM alerts WHERE cause_line > 0"), 140)
    write("stop", "")
    finish(process)
    assert (alert["job"], alert["rule"], alert["cause_line"]) == ("serve", "memory_growth", 5)


def test_other_program_is_sampled_from_outside(supervised, finish, stored):
    program = f"$_ = 'x'; $_ x= {80 * MIB}; <STDIN>"
    process = supervised("sh", "-c", f'{need("perl")} -e "$0"; exit 0', program)
    held = f"FROM step_memory WHERE allocator = 'children' AND held_bytes > {80 * MIB}"
    wait_until(lambda: stored(held))
    assert stored("SELECT status FROM workers") == [("running",)]
    assert finish(process) == ("", "")
    assert stored(WORKERS) == [("sh", "0", "finished")]
    sizes = dict(stored("SELECT allocator, max(held_bytes) FROM step_memory GROUP BY ALL"))
    assert sizes["host"] < 5 * MIB < 80 * MIB < sizes["children"] < 100 * MIB < sizes["pool"]
    assert stored("FROM step_memory WHERE step IS NOT NULL OR limit_bytes < peak_bytes") == []


def test_outside_samples_give_way_to_python_and_resume_after_it(supervised, finish, stored, write):
    write("a.py", "import stepwatch\nwith stepwatch.init() as run, run.step(): pass")
    process = supervised("sh", write("job.sh", f"read line; {sys.executable} a.py; read line"))
    outside = "FROM workers WHERE status = 'running' AND command = 'sh job.sh'"
    wait_until(lambda: stored(outside))
    print(file=process.stdin, flush=True)
    wait_until(lambda: stored("FROM steps"))
    wait_until(lambda: stored("FROM workers WHERE status = 'finished'"))
    wait_until(lambda: stored(outside))
    finish(process, text="\n")
    assert (stored(WORKERS), stored(DEATHS)) == ([("job", "0", "finished")], [])
