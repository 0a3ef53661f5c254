"""What a worker runs: its command, with secrets masked, and the git commit of its code."""

import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from stepwatch.client.delivery.background import Background, guarded
from stepwatch.client.delivery.destination import importing

# It is in every heartbeat.
MAX_COMMAND_CHARACTERS = 1000
_RETRY_SECONDS = 0.5
_COMMIT_VARIABLES = (
    *("GIT_COMMIT", "GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1"),
    *("BUILD_SOURCEVERSION", "CODEBUILD_RESOLVED_SOURCE_VERSION"),
)
_MOST_SYMBOLIC_REFS = 5


class Context:
    """Finds both in the background, since the code may be on a network disk that hangs.

    Without `command`, it is this process's. Without `own_thread`, the caller runs `find` on one.
    """

    def __init__(
        self,
        command: Sequence[str] | None = None,
        with_source: bool = True,
        own_thread: bool = True,
    ) -> None:
        self._arguments = _own_command() if command is None else list(command)
        self._script = next(iter(sys.argv if command is None else command), "")
        self._with_source = with_source
        self._folder = None
        with suppress(OSError):
            self._folder = Path.cwd()
        self._command = self._git_commit = ""
        self._deadline = time.monotonic() + _RETRY_SECONDS
        self._found = threading.Event()
        if own_thread:
            Background("stepwatch-context", lambda: guarded(self.find)).start()

    def read(self) -> tuple[str, str]:
        """The command and the commit, or "" for each. It waits only in the first half second."""
        self._found.wait(max(self._deadline - time.monotonic(), 0))
        return self._command, self._git_commit

    def find(self) -> None:
        self._command = describe_command(self._arguments, self._with_source)
        self._git_commit = find_git_commit(self._script, self._folder, os.environ)
        self._found.set()


def describe_command(arguments: Sequence[str], with_source: bool = True) -> str:
    """As a shell would take it. Without `with_source`, the code after `-c` is left out."""
    # Compiling its patterns would slow `init`.
    with importing:
        from stepwatch.client.context.masking import mask_arguments

    arguments = [os.fsencode(argument).decode(errors="replace") for argument in arguments]
    if not with_source and "-c" in arguments[:-1]:
        arguments[arguments.index("-c") + 1] = "..."
    command = ""
    for argument in mask_arguments(arguments):
        command += (command and " ") + shlex.quote(argument)
        if len(command) > MAX_COMMAND_CHARACTERS:
            return command[: MAX_COMMAND_CHARACTERS - 3] + "..."
    return command


def find_git_commit(script: str, folder: Path | None, env: Mapping[str, str]) -> str:
    """Of the script's checkout, else the working folder's, else by CI's variables, else "".

    It reads git's files, since an image may have no git. It may block, and does not raise.
    """
    starts = [] if folder is None else [folder]
    with suppress(OSError, ValueError, RuntimeError):
        path = (folder / script if folder else Path(script)).resolve()
        if path.is_file() and not _is_installed(path):
            starts.insert(0, path.parent)
    for start in starts:
        with suppress(OSError, ValueError):
            if (git := _find_git_folder(start.absolute())) and _is_commit(
                commit := _read_head(git)
            ):
                return commit
    return next((env[name] for name in _COMMIT_VARIABLES if _is_commit(env.get(name, ""))), "")


def _own_command() -> list[str]:
    # multiprocessing starts a child with a line of its own, and then gives it the parent's argv.
    if not sys.orig_argv or any("from multiprocessing." in part for part in sys.orig_argv[:8]):
        return [sys.executable, *map(str, sys.argv)]
    return list(sys.orig_argv)


def _is_installed(path: Path) -> bool:
    """pyenv and Homebrew keep what they install inside checkouts of their own."""
    packages = {"site-packages", "dist-packages"}
    return path.parent.name == "bin" or not packages.isdisjoint(path.parts)


def _is_commit(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{7,64}", text) is not None


def _find_git_folder(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        git = folder / ".git"
        if git.is_dir():
            return git
        # A worktree or a submodule.
        if git.is_file():
            return folder / _read_line(git).removeprefix("gitdir: ")
    return None


def _read_head(git: Path) -> str:
    common = git / _read_line(git / "commondir")
    target = _read_line(git / "HEAD")
    for _ in range(_MOST_SYMBOLIC_REFS):
        if target.startswith("ref: "):
            name = target.removeprefix("ref: ")
            target = _read_line(common / name) or _find_packed(common, name)
    return target


def _find_packed(git: Path, name: str) -> str:
    with (git / "packed-refs").open(errors="surrogateescape") as lines:
        return next((line.split()[0] for line in lines if line.split()[1:] == [name]), "")


def _read_line(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(errors="surrogateescape") as file:
        return file.readline(4096).strip()
