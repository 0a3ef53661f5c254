"""What Slurm, Kubernetes, SageMaker and TF_CONFIG tell a process about its place."""

import json
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HOSTS_FILE = Path("/etc/hosts")
TERMINAL_FILE = Path("/dev/tty")
# Slurm names a job after its command, unless the user gives a name.
_SHELL_JOBS = ("bash", "sh", "zsh", "fish", "csh", "tcsh", "interactive")
# From here up, step ids mean the batch script, salloc's shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFF_FFF0


class Slurm(NamedTuple):
    job: str
    step: str | None
    """None in the batch script itself."""
    tasks: int
    rank: str | None
    """None for a task that is alone."""


class Pod(NamedTuple):
    group: str | None
    """The JobSet's name, or else the Job's."""
    rank: str


class TensorFlowTask(NamedTuple):
    cluster: dict[str, object]
    addresses: list[str]
    rank: str


def read_count(env: Mapping[str, str], *names: str) -> int:
    """The first of these variables that holds a number, or else 1."""
    return next((int(env[name]) for name in names if env.get(name, "").isdecimal()), 1)


def read_slurm(env: Mapping[str, str]) -> Slurm | None:
    """None in an interactive shell too, whose variables outlast many launches."""
    job, step = env.get("SLURM_JOB_ID"), env.get("SLURM_STEP_ID")
    if not job:
        return None
    tasks = read_count(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if step else 1
    # The tasks of an srun that is typed in such a shell inherit its variables, but no terminal.
    if "SLURM_PTY_PORT" in env and (tasks == 1 or _has_terminal()):
        return None
    if read_count(env, "SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP:
        return None
    if tasks == 1 and env.get("SLURM_JOB_NAME") in _SHELL_JOBS:
        return None
    rank = env.get("SLURM_PROCID")
    return Slurm(job, step, tasks, None if tasks == 1 and rank == "0" else rank)


def read_slurm_name(env: Mapping[str, str]) -> str | None:
    name = env.get("SLURM_JOB_NAME")
    return None if name in _SHELL_JOBS else name


def read_pod(env: Mapping[str, str]) -> Pod | None:
    """An Indexed Job names its pods' hosts JOB-INDEX. A JobSet names its Jobs SET-PART-INDEX."""
    index = env.get("JOB_COMPLETION_INDEX")
    if not index:
        return None
    host = (env.get("HOSTNAME") or socket.gethostname()).partition(".")[0]
    if not host.endswith(f"-{index}"):
        return Pod(None, index)
    group = env.get("JOBSET_NAME") or _read_subdomain(host)
    if group and (found := re.fullmatch(rf"{re.escape(group)}-(.+-\d+-\d+)", host)):
        return Pod(group, found[1])
    return Pod(host.removesuffix(f"-{index}"), index)


def read_sagemaker_rank(env: Mapping[str, str]) -> str | None:
    """The instance's number, if there are several."""
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        if len(hosts := json.loads(env["SM_HOSTS"])) > 1:
            return str(hosts.index(env["SM_CURRENT_HOST"]))
    return None


def read_tf_config(env: Mapping[str, str]) -> TensorFlowTask | None:
    try:
        config = json.loads(env["TF_CONFIG"])
        task = config["task"]
        # An evaluator is sometimes left out of the others' cluster.
        cluster = {role: hosts for role, hosts in config["cluster"].items() if role != "evaluator"}
        addresses = [str(address) for hosts in cluster.values() for address in hosts]
        return TensorFlowTask(cluster, addresses, f"{task['type']}-{task.get('index', 0)}")
    except (LookupError, ValueError, TypeError, AttributeError):
        return None


def _read_subdomain(host: str) -> str | None:
    """A JobSet's is its name by default. The kubelet writes HOST.SUBDOMAIN.NAMESPACE.svc."""
    with suppress(OSError, ValueError):
        pattern = rf"\s{re.escape(host)}\.([^.\s]+)\.[^.\s]+\.svc\b"
        if found := re.search(pattern, HOSTS_FILE.read_text()):
            return found[1]
    return None


def _has_terminal() -> bool:
    try:
        os.close(os.open(TERMINAL_FILE, os.O_RDONLY))
    except OSError:
        return False
    return True
