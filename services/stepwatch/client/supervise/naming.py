"""The names of a supervised job and its run, where the user gave none."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from stepwatch import config
from stepwatch.client.context.ancestors import find_spawned
from stepwatch.client.launcher import find_run
from stepwatch.client.supervise.startup import folder
from stepwatch.client.supervise.startup.programs import LAUNCHER, find_role, find_script
from stepwatch.errors import UsageError

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_NAMES = ("job", "run")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# Each runs the command that follows its own options.
_WRAPPERS = (
    *("env", "nice", "nohup", "time", "timeout", "stdbuf", "numactl", "taskset"),
    *("srun", "mpirun", "mpiexec", "uv", "pixi", "micromamba"),
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OF_SEVERAL_MACHINES = ("MASTER_ADDR", "SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK")
_MADE_UP_ID = re.compile(r"none|[0-9a-f-]{36}")


def read_given_names() -> dict[str, object]:
    """Those that a variable or stepwatch.toml sets."""
    try:
        sources = config.layers({}, _NAMES)
    except UsageError:
        sources = config.layers({}, _NAMES, with_file=False)
    return {name: value for name, value in config.merge(sources).items() if name in _NAMES}


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(PurePath(program).name))


def name_job(command: Sequence[str]) -> str:
    """The user's script or module, past any interpreter and launcher."""
    return _find_program(list(command)) or PurePath(command[0]).name or "job"


def _find_program(command: list[str]) -> str | None:
    first, *rest = command
    name = PurePath(first).name
    if is_python(first):
        script, arguments = find_script(rest)
        if find_role(script) == LAUNCHER:
            return _find_in_arguments(arguments)
        return _name_script(script) if script else None
    if name in SHELLS:
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in rest):
            return _find_in_arguments(" ".join(rest).replace(";", " ").split())
        scripts = (word for word in rest if word[:1] not in "-+" and word != "pipefail")
        return next((PurePath(script).stem for script in scripts), None)
    if name in _WRAPPERS or find_role(name) == LAUNCHER:
        return _find_in_arguments(rest)
    return PurePath(first).stem if name.endswith((".py", ".sh")) else name


def _find_in_arguments(words: list[str]) -> str | None:
    """Without knowing which of a launcher's options take a value."""
    is_module = False
    for place, word in enumerate(words):
        if word in ("-m", "--module"):
            is_module = True
        elif word.startswith("-") or re.match(r"\w+=", word):
            continue
        elif is_python(word) or word in SHELLS or word.endswith((".py", ".sh")):
            if found := _find_program(words[place:]):
                return found
        elif is_module and re.fullmatch(r"[A-Za-z_][\w.]*", word):
            return word
    return None


def _name_script(script: str) -> str:
    """A module keeps its dots."""
    path = PurePath(script)
    return path.stem if path.suffix == ".py" else path.name


def name_run(env: Mapping[str, str], earlier_runs: int) -> str | None:
    """The supervisor's name, unless the launcher's is needed to join this machine to others.

    A program that calls `init` again, as a sweep does, starts another run.
    """
    name = env.get(folder.RUN)
    if not name or (find_run(env) is not None and not _is_one_machine(env)):
        return None
    if (restarts := env.get("TORCHELASTIC_RESTART_COUNT", "0")) != "0":
        name += f"-restart{restarts}"
    return f"{name}-{earlier_runs + 1}" if earlier_runs else name


def _is_one_machine(env: Mapping[str, str]) -> bool:
    if "GROUP_WORLD_SIZE" in env:
        # A rendezvous id that the user chose is their name for the run.
        is_unnamed = _MADE_UP_ID.fullmatch(env.get("TORCHELASTIC_RUN_ID", "none"))
        return env["GROUP_WORLD_SIZE"] == "1" and bool(is_unnamed)
    if env.get("MASTER_ADDR") in _LOOPBACK or env.get("CROSS_SIZE") == "1":
        return True
    return find_spawned() is not None and env.keys().isdisjoint(_OF_SEVERAL_MACHINES)
