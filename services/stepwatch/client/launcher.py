"""The run and the worker, from the launcher: one launch is one run, and each rank a worker.

Ranks cannot ask each other, so each must reach the same name alone. Where it cannot be told
whether two processes belong to one launch, they share a run, which then looks restarted.
"""

import hashlib
import itertools
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from stepwatch.client.context import ancestors
from stepwatch.client.context.schedulers import (
    read_count,
    read_pod,
    read_sagemaker_rank,
    read_slurm,
    read_slurm_name,
    read_tf_config,
)

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "[::1]")
_SET_BY_LIGHTNING = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE")
# Open MPI 4's namespace is a short hash, but it also makes a random key for each launch.
_OPEN_MPI_IDS = (
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "OMPI_MCA_orte_precondition_transports",
)

_generated = itertools.count()


class Launch(NamedTuple):
    job: str
    run: str
    worker: str


class _Family(NamedTuple):
    """A script, and the copies of itself that Lightning starts as its other ranks."""

    main: int
    env: Mapping[str, str]
    """As the main process had it before Lightning added to it."""
    local_rank: int | None


def read_launch(env: Mapping[str, str]) -> Launch:
    """If `find_run` has no answer, each call generates a new run."""
    family = _find_family(env)
    script = Path(sys.argv[0] if sys.argv else "").stem
    return Launch(
        read_slurm_name(env) or (script if script[:1].isalnum() else "python"),
        _name_run(family.env) or _generate_run(family.main),
        _name_worker(family.env, family.local_rank),
    )


def find_run(env: Mapping[str, str]) -> str | None:
    """The run that a launcher or a scheduler names, or None if only a generated one is left."""
    return _name_run(_find_family(env).env)


def _find_family(env: Mapping[str, str]) -> _Family:
    """Lightning's rank 0 may call `init` before or after it sets its own variables."""
    if "NODE_RANK" in env and env.get("LOCAL_RANK", "").isdecimal():
        local_rank = int(env["LOCAL_RANK"])
        main = os.getppid() if local_rank else os.getpid()
        first = ancestors.read_first_variables(main)
        if (
            first is not None
            and "LOCAL_RANK" not in first
            and first.get("RANK") == env.get("RANK")
            and not {"TORCHELASTIC_RUN_ID", "CROSS_RANK"} & env.keys()
            and ancestors.runs_our_python(main)
            and ancestors.find_spawned() is None
        ):
            kept = {name: value for name, value in env.items() if name not in _SET_BY_LIGHTNING}
            given = {name: first[name] for name in _SET_BY_LIGHTNING if name in first}
            return _Family(main, kept | given, local_rank)
    return _Family(os.getpid(), env, None)


def _generate_run(main: int) -> str:
    """Lightning's ranks all run the whole script, so their Nth calls belong together."""
    birth = ancestors.read_birth(main)
    began = time.strftime("%Y%m%d-%H%M%S", time.gmtime(birth.at_seconds))
    return f"{began}-{_digest([birth.identity, next(_generated)])[:6]}"


def _name_run(env: Mapping[str, str]) -> str | None:
    """A launch that is known to stay on this machine comes first, since a job may hold many."""
    return (
        _one_node_run(env)
        or env.get("TRAINING_JOB_NAME")
        or _open_mpi_run(env)
        or _slurm_run(env)
        or _rendezvous_id(env)
        or _local_script_run(env)
        or _address_run(env)
        or _kubernetes_run(env)
        or _spawned_run()
        or _local_ranks_run(env)
    )


def _one_node_run(env: Mapping[str, str]) -> str | None:
    if "TORCHELASTIC_RUN_ID" in env and env.get("GROUP_WORLD_SIZE") == "1":
        name = _rendezvous_id(env) or _name_after("torch", ancestors.find_setter("GROUP_RANK"))
        # Each agent counts its own restarts, so the count is of no use on several nodes.
        return name + _restarts(env, "TORCHELASTIC_RESTART_COUNT")
    if env.get("CROSS_SIZE") == "1" and "OMPI_COMM_WORLD_RANK" not in env:
        return _name_after("deepspeed", ancestors.find_setter("CROSS_SIZE"))
    return _spawned_run() if env.get("MASTER_ADDR") in _LOOPBACK else None


def _open_mpi_run(env: Mapping[str, str]) -> str | None:
    """Under Slurm, only the ranks on other nodes than mpirun's are in a step."""
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    if ids := [env[name] for name in _OPEN_MPI_IDS if name in env]:
        return f"mpi-{_digest(ids)}"
    return _name_after("mpi", ancestors.find_setter("OMPI_COMM_WORLD_RANK"))


def _slurm_run(env: Mapping[str, str]) -> str | None:
    """One allocation can launch many programs in turn, and each of those is a run."""
    if (slurm := read_slurm(env)) is None:
        return None
    restarts = _restarts(env, "SLURM_RESTART_COUNT")
    task = read_tf_config(env)
    size = read_count(env, "GROUP_WORLD_SIZE", "CROSS_SIZE", "WORLD_SIZE")
    if task is not None:
        size = len(task.addresses)
    meeting = _rendezvous_id(env) or _address_run(env)
    if slurm.step and (slurm.tasks >= size or meeting is None):
        return f"slurm-{slurm.job}.{slurm.step}{restarts}"
    if meeting is None:
        return None
    # The launch has ranks in other steps, or in none.
    suffix = "" if meeting == slurm.job else f"-{_digest(meeting)[:6]}"
    return f"slurm-{slurm.job}{suffix}{restarts}"


def _rendezvous_id(env: Mapping[str, str]) -> str | None:
    name = env.get("TORCHELASTIC_RUN_ID")
    return None if name == "none" else name


def _local_script_run(env: Mapping[str, str]) -> str | None:
    """Ranks that a Python script starts, and that meet on loopback.

    A shell would not do: ranks are also started from several terminals, or by a script each.
    """
    if (task := read_tf_config(env)) is not None:
        kind, variable = "tf", "TF_CONFIG"
        is_local = all(address.rpartition(":")[0] in _LOOPBACK for address in task.addresses)
    else:
        kind, variable = "torch", "RANK"
        is_local = env.get("MASTER_ADDR") in _LOOPBACK and read_count(env, "WORLD_SIZE") > 1
    if not is_local or variable not in env or {"GROUP_RANK", "CROSS_RANK"} & env.keys():
        return None
    script = ancestors.find_setter(variable)
    return _name_after(kind, script) if ancestors.runs_our_python(script) else None


def _address_run(env: Mapping[str, str]) -> str | None:
    """Two launches on the same addresses look alike."""
    has_others = env.get("WORLD_SIZE") != "1" and ("RANK" in env or _node_rank(env))
    if has_others and "MASTER_ADDR" in env:
        return f"torch-{_digest([env['MASTER_ADDR'], env.get('MASTER_PORT')])}"
    task = read_tf_config(env)
    return f"tf-{_digest(task.cluster)}" if task and task.cluster else None


def _kubernetes_run(env: Mapping[str, str]) -> str | None:
    pod = read_pod(env)
    return f"k8s-{pod.group}" if pod and pod.group else None


def _spawned_run() -> str | None:
    spawned = ancestors.find_spawned()
    return None if spawned is None else _name_after("torch", spawned.parent, spawned.launch)


def _local_ranks_run(env: Mapping[str, str]) -> str | None:
    if "LOCAL_RANK" not in env or read_count(env, "WORLD_SIZE") == 1:
        return None
    return _name_after("torch", ancestors.find_setter("LOCAL_RANK"), env.get("MASTER_PORT"))


def _name_worker(env: Mapping[str, str], local_rank: int | None) -> str:
    """A process that starts ranks of its own gives them its name and theirs, as `1-3`."""
    task, slurm, pod = read_tf_config(env), read_slurm(env), read_pod(env)
    own = (
        env.get("RANK")
        or (task and task.rank)
        or env.get("OMPI_COMM_WORLD_RANK")
        or (slurm and slurm.rank)
    )
    outer = own or _node_rank(env) or (pod and pod.rank) or read_sagemaker_rank(env)
    if (spawned := ancestors.find_spawned()) is not None:
        first = ancestors.read_first_variables(os.getpid())
        # The spawned function may have set it, and then it is the process's own.
        if env.get("RANK") and first is not None and env["RANK"] != first.get("RANK"):
            return env["RANK"]
        return f"{outer}-{spawned.rank}" if outer else str(spawned.rank)
    if local_rank is None and not own and env.get("LOCAL_RANK", "").isdecimal():
        local_rank = int(env["LOCAL_RANK"])
    if local_rank:
        return f"{outer}-{local_rank}" if outer else str(local_rank)
    return outer or "0"


def _node_rank(env: Mapping[str, str]) -> str | None:
    """None if there is only this node."""
    rank = env.get("NODE_RANK")
    return None if rank == "0" and env.get("MASTER_ADDR", "localhost") in _LOOPBACK else rank


def _name_after(kind: str, pid: int, detail: object = None) -> str:
    return f"{kind}-{_digest([ancestors.read_birth(pid).identity, detail])}"


def _restarts(env: Mapping[str, str], name: str) -> str:
    return "" if env.get(name, "0") == "0" else f"-restart{env[name]}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
