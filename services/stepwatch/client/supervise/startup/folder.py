"""The private folder through which a command's processes talk to `stepwatch run`.

| file | written by | says |
| --- | --- | --- |
| `PID.python` | a Python process | that it can report from inside; it holds its executable's path |
| `PID.exit` | the Python process that reaped it | its wait status |
| `PID.crash` | a Python process | that an exception ends it, for which Python exits with 1 |
| `PID-RANDOM.worker` | a worker | its latest heartbeat: see `registry` |

A process on another machine, or whose supervisor is gone, has no folder and reports by itself.
"""

# pathlib would double the time that a Python process takes to start.
# ruff: noqa: PTH105, PTH108, PTH110, PTH115, PTH116, PTH118, PTH123

import os

FOLDER = "STEPWATCH_LAUNCH_FOLDER"
RUN = "STEPWATCH_LAUNCH_RUN"
"""The run's name, for processes whose launcher gives them none that spans machines."""
PACKAGES = "STEPWATCH_LAUNCH_PACKAGES"
"""`NAME=FOLDER` a line: where the supervisor has the packages that the client needs."""
PARENT = "STEPWATCH_LAUNCH_PARENT"
"""`PID ROLE SCRIPT` of the nearest Python process above this one."""


def name_folder(root: str) -> str:
    """Pids mean something only on one machine and in one namespace, and `root` may be shared."""
    try:
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        namespace = 0
    return os.path.join(root, f"{os.uname().nodename}-{namespace}")


_root = os.environ.get(FOLDER)
OWN = name_folder(_root) if _root else None
"""That of the supervisor above this process."""


def write_note(name: str, text: str, folder: str | None = OWN) -> bool:
    """Whether it was written. A reader sees all of it or none."""
    if folder is None:
        return False
    draft = os.path.join(folder, f".{os.urandom(4).hex()}")
    try:
        with open(draft, "wb") as file:
            file.write(os.fsencode(text))
        os.replace(draft, os.path.join(folder, name))
    except OSError:
        return False
    return True


def read_executable(pid: int) -> str:
    """Empty where it cannot be told."""
    try:
        return os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
    except OSError:
        return ""


def announce() -> None:
    write_note(f"{os.getpid()}.python", read_executable(os.getpid()))


def withdraw() -> None:
    try:  # noqa: SIM105
        os.unlink(f"{OWN}/{os.getpid()}.python")
    except OSError:
        pass


def note_exit(pid: int, status: int) -> None:
    has_ended = pid > 0 and (os.WIFEXITED(status) or os.WIFSIGNALED(status))
    if has_ended and os.path.exists(f"{OWN}/{pid}.python"):
        write_note(f"{pid}.exit", str(status))
