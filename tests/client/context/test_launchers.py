"""One launch is one run with a worker for each rank, and two launches are two runs."""

import json
import os
import subprocess
import sys
import textwrap
from collections import defaultdict

import pytest

from stepwatch.client.context import schedulers
from stepwatch.client.launcher import find_run, read_launch
from tests.support.programs import ROOT, free_port, torch_python


def srun(step, task, tasks=2, job="42"):
    return {
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": str(step),
        "SLURM_NTASKS": str(tasks),
        "SLURM_PROCID": str(task),
    }


def sbatch(job="42"):
    return {"SLURM_JOB_ID": job, "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}


def torchrun(rank, name="none", port=29500, address="algo-1"):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "GROUP_RANK": str(rank),
        "WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "2",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": name,
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


def mpirun(rank, namespace):
    return {"OMPI_COMM_WORLD_RANK": str(rank), "PMIX_NAMESPACE": namespace}


def tf_config(index, hosts=("a:1", "b:1")):
    task = {"type": "worker", "index": index}
    return {"TF_CONFIG": json.dumps({"cluster": {"worker": hosts}, "task": task})}


def sagemaker(instance, name):
    hosts = ["algo-1", "algo-2"]
    return {
        "TRAINING_JOB_NAME": name,
        "SM_HOSTS": json.dumps(hosts),
        "SM_CURRENT_HOST": hosts[instance],
    }


def pod(host):
    return {"HOSTNAME": host, "JOB_COMPLETION_INDEX": host.rpartition("-")[2]}


RANKS, TASKS = ["0", "1"], ["worker-0", "worker-1"]
# Each gives the variables of a rank, in the first or the second launch.
LAUNCHERS = {
    "srun": (lambda rank, n: srun(n, rank), RANKS),
    "srun in salloc's shell": (lambda rank, n: srun(n, rank) | {"SLURM_PTY_PORT": "1"}, RANKS),
    "srun bash, with several tasks": (
        lambda rank, n: srun(n, rank) | {"SLURM_JOB_NAME": "bash"},
        RANKS,
    ),
    "srun, where the script sets LOCAL_RANK": (
        lambda rank, n: srun(n, rank) | {"LOCAL_RANK": str(rank), "WORLD_SIZE": "2"},
        RANKS,
    ),
    "srun torchrun, twice with the same id": (
        lambda rank, n: srun(n, rank) | torchrun(rank, "42"),
        RANKS,
    ),
    "an srun for each node's torchrun": (
        lambda rank, n: srun(2 * n + rank, 0, tasks=1) | torchrun(rank, f"id{n}"),
        RANKS,
    ),
    "torchrun in the batch script and under srun": (
        lambda rank, n: (srun(0, 0, 1, f"4{n}") if rank else sbatch(f"4{n}")) | torchrun(rank),
        RANKS,
    ),
    "torchrun in two jobs' interactive shells": (
        lambda rank, n: (
            srun(0, 0, 1, f"4{rank}") | {"SLURM_PTY_PORT": "1"} | torchrun(rank, f"{n}")
        ),
        RANKS,
    ),
    "torchrun, after one node's crash": (
        lambda rank, n: torchrun(rank, f"job{n}") | {"TORCHELASTIC_RESTART_COUNT": str(rank)},
        RANKS,
    ),
    "srun torchrun, after one node's crash": (
        lambda rank, n: srun(n, rank) | torchrun(rank) | {"TORCHELASTIC_RESTART_COUNT": str(rank)},
        RANKS,
    ),
    "torchrun with no id, on another port": (lambda rank, n: torchrun(rank, port=n), RANKS),
    "mpirun": (lambda rank, n: mpirun(rank, f"prterun-head-{n}@1"), RANKS),
    "mpirun, whose second node is a Slurm step": (
        lambda rank, n: (srun(n, 0, 1) if rank else sbatch()) | mpirun(rank, f"{n}"),
        RANKS,
    ),
    "Open MPI 4, when its short hash repeats": (
        lambda rank, n: mpirun(rank, "7") | {"OMPI_MCA_orte_precondition_transports": f"{n}"},
        RANKS,
    ),
    "an Indexed Job": (lambda rank, n: pod(f"train{n}-{rank}"), RANKS),
    "an Indexed Job with a subdomain": (lambda rank, n: pod(f"plain{n}-{rank}"), RANKS),
    "a JobSet of two Jobs": (
        lambda rank, n: pod(f"set-{n}-slice-{rank}-0"),
        ["slice-0-0", "slice-1-0"],
    ),
    "a JobSet that gives its name": (
        lambda rank, n: pod(f"other{n}-slice-{rank}-0") | {"JOBSET_NAME": f"other{n}"},
        ["slice-0-0", "slice-1-0"],
    ),
    "SageMaker": (lambda rank, n: sagemaker(rank, f"job{n}"), RANKS),
    "SageMaker's torchrun": (lambda rank, n: sagemaker(rank, f"job{n}") | torchrun(rank), RANKS),
    "TF_CONFIG": (lambda rank, n: tf_config(rank, [f"a:{n}", "b:1"]), TASKS),
    "TF_CONFIG on the same addresses, under srun": (
        lambda rank, n: srun(n, rank) | tf_config(rank),
        TASKS,
    ),
    "TF_CONFIG on the same addresses, an srun each": (
        lambda rank, n: srun(rank, 0, 1, f"4{n}") | tf_config(rank),
        TASKS,
    ),
    "TF_CONFIG on the same addresses, on SageMaker": (
        lambda rank, n: sagemaker(rank, f"job{n}") | tf_config(rank),
        TASKS,
    ),
    "Lightning's first rank on each node": (
        lambda rank, n: {"NODE_RANK": str(rank), "MASTER_ADDR": "head", "MASTER_PORT": str(n)},
        RANKS,
    ),
}


@pytest.fixture(autouse=True)
def cluster_machine(monkeypatch, tmp_path):
    hosts = [f"set-{n}-slice-{job}-0.set-{n}" for n in (0, 1) for job in (0, 1)]
    hosts += [f"plain{n}-{index}.plain{n}" for n in (0, 1) for index in (0, 1)]
    lines = [f"10.0.0.1\t{h}.default.svc.cluster.local\t{h.partition('.')[0]}\n" for h in hosts]
    (tmp_path / "hosts").write_text("".join(lines))
    monkeypatch.setattr(schedulers, "HOSTS_FILE", tmp_path / "hosts")
    monkeypatch.setattr(schedulers, "TERMINAL_FILE", tmp_path / "tty")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_launch_is_one_run(launcher):
    variables, workers = LAUNCHERS[launcher]
    first, second = ([read_launch(variables(rank, n)) for rank in (0, 1)] for n in (0, 1))
    assert first[0].run == first[1].run != second[0].run == second[1].run
    assert [rank.worker for rank in first] == [rank.worker for rank in second] == workers
    assert find_run(variables(1, 0)) == first[0].run


@pytest.mark.parametrize(
    ("env", "run"),
    [
        (srun(1, 1), "slurm-42.1"),
        (srun(1, 0, tasks=1) | {"SLURM_RESTART_COUNT": "2"}, "slurm-42.1-restart2"),
        (sbatch() | torchrun(0, "42") | {"SLURM_RESTART_COUNT": "1"}, "slurm-42-restart1"),
        (torchrun(1, "abc") | {"TORCHELASTIC_RESTART_COUNT": "1"}, "abc"),
        (
            torchrun(1, "abc") | {"GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "1"},
            "abc-restart1",
        ),
        (pod("train-3"), "k8s-train"),
        (pod("set-0-slice-1-0"), "k8s-set-0"),
        (sagemaker(0, "bert-2030"), "bert-2030"),
    ],
)
def test_names_of_runs(env, run):
    assert read_launch(env).run == run


@pytest.mark.parametrize(
    "env",
    [
        {},
        sbatch(),
        srun(0, 0, tasks=1) | {"SLURM_JOB_NAME": "bash"},
        srun(0, 0, tasks=1) | {"SLURM_JOB_NAME": "mine", "SLURM_PTY_PORT": "1"},
        srun(0xFFFF_FFFA, 0, tasks=4),
        {"TF_CONFIG": "not json"},
        {"TF_CONFIG": '{"cluster": {"worker": 3}, "task": []}'},
        {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"},
        {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"},
        {"LOCAL_RANK": "0"},
        {"LOCAL_RANK": "-1", "WORLD_SIZE": "many", "SM_HOSTS": "3"},
        {"JOB_COMPLETION_INDEX": "0", "HOSTNAME": "a-node-of-the-cluster"},
    ],
)
def test_lone_processes_never_share_a_run(env):
    first, second = read_launch(env), read_launch(env)
    assert first.run != second.run
    assert (find_run(env), first.worker) == (None, "0")
    assert first.job != "bash"


def test_scripts_at_the_terminal_of_a_wide_srun_are_separate_runs():
    schedulers.TERMINAL_FILE.touch()
    assert find_run(srun(0, 0, tasks=4) | {"SLURM_PTY_PORT": "1"}) is None


REPORT = """
    import os
    from stepwatch.client.launcher import read_launch
    def report():
        os.write(1, " ".join(["launch", *read_launch(os.environ)[1:], "\\n"]).encode())
"""


def start(folder, program, python=sys.executable, launcher=(), env=None):
    script = folder / f"script{len(list(folder.glob('*.py')))}.py"
    script.write_text(textwrap.dedent(REPORT) + textwrap.dedent(program))
    env = os.environ | {"PYTHONPATH": str(ROOT / "services")} | (env or {})
    return subprocess.Popen([python, *launcher, script], env=env, stdout=subprocess.PIPE, text=True)


def find_runs(*processes):
    """The workers of each run."""
    runs = defaultdict(list)
    for process in processes:
        for line in process.communicate()[0].splitlines():
            if line.startswith("launch "):
                runs[line.split()[1]].append(line.split()[2])
        assert process.returncode == 0
    return {run: sorted(workers) for run, workers in runs.items()}


LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
DEEPSPEED = LOOPBACK | {"CROSS_RANK": "0", "CROSS_SIZE": "1", "LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("ranks", "workers"),
    [
        ([DEEPSPEED | {"RANK": rank, "LOCAL_RANK": rank} for rank in RANKS], RANKS),
        ([LOOPBACK | {"RANK": rank} for rank in RANKS], RANKS),
        ([LOOPBACK | {"LOCAL_RANK": rank} for rank in RANKS], RANKS),
        ([tf_config(index, ["localhost:1", "localhost:2"]) for index in (0, 1)], TASKS),
    ],
    ids=["deepspeed", "RANK", "LOCAL_RANK", "TF_CONFIG"],
)
def test_launches_with_equal_variables_differ_by_their_launcher(tmp_path, ranks, workers):
    program = f"""
        import subprocess, sys
        if sys.argv[1:]:
            report()
        else:
            for env in {ranks!r}:
                wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, __file__, "rank"]
                subprocess.run(wrapped, env=os.environ | env, check=True)"""
    runs = find_runs(start(tmp_path, program), start(tmp_path, program))
    assert list(runs.values()) == [workers, workers]


def test_ranks_started_from_separate_shells_stay_together(tmp_path):
    command = ("-c", f'RANK="$0" {sys.executable} "$1"; true')
    shells = [start(tmp_path, "report()", "sh", (*command, rank), LOOPBACK) for rank in RANKS]
    assert list(find_runs(*shells).values()) == [RANKS]


# What Lightning's launcher does, without the seconds that it takes to import.
LIGHTNING = """
    import subprocess, sys
    if {is_early}:
        report()
    if "LOCAL_RANK" not in os.environ:
        defaults = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getpid()), NODE_RANK="0")
        os.environ.update(defaults | dict(os.environ), LOCAL_RANK="0", WORLD_SIZE="4")
        subprocess.run([sys.executable, __file__], env=os.environ | dict(LOCAL_RANK="1"))
    if not {is_early}:
        report()"""
HEAD = {"MASTER_ADDR": "head", "MASTER_PORT": "1"}


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize(
    ("nodes", "workers"),
    [
        ([HEAD], RANKS),
        ([srun(0, 0, tasks=1)], RANKS),
        ([srun(0, 0, tasks=1) | {"SLURM_JOB_NAME": "bash"}], RANKS),
        ([HEAD | {"NODE_RANK": node} for node in RANKS], ["0", "0-1", "1", "1-1"]),
        ([HEAD | {"NODE_RANK": node, "RANK": node} for node in RANKS], ["0", "0-1", "1", "1-1"]),
    ],
    ids=["an exported address", "srun", "srun --pty bash", "two nodes", "two pods"],
)
def test_lightnings_ranks_agree_whenever_they_ask(tmp_path, nodes, workers, is_early):
    program = LIGHTNING.format(is_early=is_early)
    runs = find_runs(*[start(tmp_path, program, env=env) for env in nodes])
    assert list(runs.values()) == [workers]


@pytest.mark.long
def test_real_lightning_with_init_before_the_trainer(site, stored, pipeline):
    program = """
        import stepwatch
        run = stepwatch.init("lit")
        import lightning as L, torch

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                with run.step(step=100 + self.global_rank):
                    return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = L.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_steps=1, barebones=True
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
        run.close()
        trainer.strategy.barrier()"""
    env = {"STEPWATCH_TOPIC_PREFIX": pipeline.transport.prefix}
    assert site.job(program, torch_python(), env).wait() == 0
    assert stored("SELECT worker, step FROM steps ORDER BY worker") == [("0", 100), ("1", 101)]
    assert stored("SELECT status FROM runs") == [("finished",)]


def test_real_torchrun_keeps_two_nodes_together_after_a_crash(tmp_path):
    program = """
        import pathlib, sys, time
        report()
        def mark(name):
            is_new = not pathlib.Path(name).exists()
            pathlib.Path(name).touch()
            return is_new
        def wait_for(name):
            while not pathlib.Path(name).exists():
                time.sleep(0.05)
        if os.environ["CRASHES"] == "yes":
            wait_for("healthy")
            sys.exit(mark("crashed"))
        # Its agent ends it, without counting a restart, when the other node comes back.
        if mark("healthy"):
            wait_for("never")"""
    launcher = [
        *("-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--rdzv-id=job42"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"),
        "--local-addr=127.0.0.1",
    ]
    nodes = [
        start(tmp_path, program, torch_python(), launcher, {"CRASHES": crashes})
        for crashes in ("yes", "no")
    ]
    try:
        assert find_runs(*nodes) == {"job42": ["0", "0", "1", "1"]}
    finally:
        for node in nodes:
            node.terminate()


def test_real_torchrun_on_one_node_and_one_port_twice(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    first, second = (find_runs(start(tmp_path, "report()", torch_python(), launcher)) for _ in "12")
    assert list((first | second).values()) == [RANKS, RANKS]


def test_real_torch_spawn_twice(tmp_path):
    program = """
        def train(rank, sets_variables):
            if sets_variables:
                os.environ.update(MASTER_ADDR="localhost", RANK=str(rank), WORLD_SIZE="2")
            report()
        if __name__ == "__main__":
            import torch.multiprocessing as mp
            mp.spawn(train, [False], nprocs=2)
            mp.start_processes(train, [True], nprocs=2, start_method="fork")
            mp.start_processes(train, [False], nprocs=2, start_method="fork")"""
    assert list(find_runs(start(tmp_path, program, torch_python())).values()) == [RANKS] * 3
