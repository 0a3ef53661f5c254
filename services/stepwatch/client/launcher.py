"""The run and the worker, from the launcher's variables, so that all ranks share one run."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    job: str
    run: str
    worker: str


def read_launch(env: Mapping[str, str]) -> Launch:
    cluster, task = _tf_config(env)
    run = _slurm_run(env) or _torch_run(env) or (f"tf-{_digest(cluster)}" if cluster else None)
    ranks = (env.get("RANK"), task, env.get("SLURM_PROCID"))
    script = Path(sys.argv[0] if sys.argv else "").stem
    return Launch(
        env.get("SLURM_JOB_NAME") or (script if script[:1].isalnum() else "python"),
        run or f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}",
        next((rank for rank in ranks if rank), "0"),
    )


def _slurm_run(env: Mapping[str, str]) -> str | None:
    """One allocation can launch many programs in turn, and each of those is a run."""
    job = env.get("SLURM_JOB_ID")
    if job is None or _is_one_torch_node(env):
        return None
    step = env.get("SLURM_STEP_ID")
    several = any(env.get(name, "1") != "1" for name in ("SLURM_NTASKS", "WORLD_SIZE"))
    if step is None and not (several or "TF_CONFIG" in env):
        return None
    restarts = _restarts(env, "SLURM_RESTART_COUNT") + _restarts(env, "TORCHELASTIC_RESTART_COUNT")
    # Ranks that torchrun or TF_CONFIG join may come from different Slurm steps.
    joined = "WORLD_SIZE" in env or "TF_CONFIG" in env
    return f"slurm-{job}" + ("" if joined or step is None else f".{step}") + restarts


def _torch_run(env: Mapping[str, str]) -> str | None:
    name = env.get("TORCHELASTIC_RUN_ID", "none")
    restarts = _restarts(env, "TORCHELASTIC_RESTART_COUNT")
    if name != "none":
        return name + restarts
    if _is_one_torch_node(env):
        # `<a folder of the agent's own>/attempt_0/<rank>/error.json`
        errors = env.get("TORCHELASTIC_ERROR_FILE", "")
        agent = Path(errors).parent.parent if errors.endswith(".json") else os.getppid()
        return f"torch-{_digest(agent)}{restarts}"
    if "RANK" in env and "MASTER_ADDR" in env:
        return f"torch-{_digest([env['MASTER_ADDR'], env.get('MASTER_PORT')])}{restarts}"
    return None


def _is_one_torch_node(env: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in env and env.get("GROUP_WORLD_SIZE") == "1"


def _restarts(env: Mapping[str, str], name: str) -> str:
    return "" if env.get(name, "0") == "0" else f"-restart{env[name]}"


def _tf_config(env: Mapping[str, str]) -> tuple[object, str | None]:
    try:
        config = json.loads(env["TF_CONFIG"])
        task = config["task"]
        # An evaluator is sometimes left out of the others' cluster.
        cluster = {role: hosts for role, hosts in config["cluster"].items() if role != "evaluator"}
        return cluster, f"{task['type']}-{task.get('index', 0)}"
    except (LookupError, ValueError, TypeError, AttributeError):
        return None, None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
