"""Waits, at almost no cost, for a reason to bring the client into this process.

The reasons are that it imports a framework, that it has run for a while, and that it ends early.
"""

import _imp
import atexit
import os
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import folder, stack
from .lending import Lender
from .programs import LAUNCHER, PROGRAM, TOOL, find_role, find_script

_FRAMEWORKS = {
    *("torch", "transformers", "lightning", "pytorch_lightning"),
    *("keras", "tf_keras", "tensorflow"),
}
_TICK_SECONDS = 0.25
# A program with no steps joins after so many ticks of its own work. One that mentions Stepwatch is
# given time to call `init`, with names that we cannot know before.
_TICKS, _TICKS_BEFORE_INIT = 8, 240
# Imports are not its own work, unless they take this long.
_TICKS_OF_IMPORTS = 480
# A process that multiprocessing has spawned, and that is no rank by now, is a helper.
_TICKS_TO_BECOME_RANK = 40


def start() -> None:
    script, arguments = find_script(sys.orig_argv[1:])
    role = find_role(script)
    sys.meta_path.append(Lender())
    if role != TOOL:
        Hooks(script, role, "--multiprocessing-fork" in arguments).start()


class Hooks:
    def __init__(self, script: str, role: str, is_spawned: bool) -> None:
        self._pid, self._role, self._is_spawned = os.getpid(), role, is_spawned
        self._script = script.rpartition("/")[2]
        parent, parents_role, parents_script = os.environ.get(folder.PARENT, "0  ").split(" ", 2)
        # The same pid is a program that has replaced itself with another.
        self._is_helper = parents_role == PROGRAM and int(parent) != self._pid
        self._is_helper |= any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
        is_launched = parents_role == LAUNCHER and int(parent) == os.getppid()
        self._is_rank = is_launched and "LOCAL_RANK" in os.environ and not self._is_helper
        # Lightning starts its other ranks by running the script again.
        self._is_copy = self._is_helper and script != "" and parents_script == self._script
        self._joining: ModuleType | None = None
        self._has_tried = self._is_loading = False
        self._is_exiting = threading.Event()
        self._thread = threading.Thread(target=self._wait, name="stepwatch-join", daemon=True)

    def start(self) -> None:
        os.environ[folder.PARENT] = f"{self._pid} {self._role} {self._script}"
        folder.announce()
        _note_exits_of_children()
        sys.meta_path.insert(0, self)
        atexit.register(self._at_exit)
        if self._role == PROGRAM and (self._is_spawned or self._is_copy or not self._is_helper):
            self._thread.start()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _FRAMEWORKS or self._has_tried:
            return None
        # A finder is called with the import lock held. A thread that is halfway through a module
        # that we need could then never finish it.
        try:
            _imp.release_lock()
        except RuntimeError:
            return None
        try:
            self._load()
        finally:
            _imp.acquire_lock()
        # The search that is under way would miss the finders that loading has put in front.
        from importlib.util import find_spec

        return find_spec(name)

    def _load(self) -> ModuleType | None:
        """None if the client cannot run here, as beside an old protobuf."""
        if not self._has_tried:
            self._has_tried = self._is_loading = True
            try:
                from stepwatch.client.supervise import joining

                joining.find_steps()
                self._joining = joining
            except Exception:
                folder.withdraw()
            finally:
                self._is_loading = False
        return self._joining

    def _wait(self) -> None:
        ticks = importing_ticks = spawned_ticks = 0
        while not self._is_exiting.wait(_TICK_SECONDS):
            frames = stack.list_main_frames()
            if stack.is_waiting_for_ranks(frames):
                continue
            if importing_ticks < _TICKS_OF_IMPORTS and stack.is_importing_package(frames):
                importing_ticks += 1
                continue
            if self._is_spawned and not stack.is_spawned_rank(frames):
                spawned_ticks += stack.is_running_target(frames)
                if spawned_ticks > _TICKS_TO_BECOME_RANK:
                    return
                continue
            ticks += 1
            if ticks < _TICKS or (ticks < _TICKS_BEFORE_INIT and stack.mentions_stepwatch(frames)):
                continue
            if self._load_beside_the_job():
                if self._joining is not None:
                    self._joining.join_by_time(self._is_copy, self._is_exiting)
                return

    def _load_beside_the_job(self) -> bool:
        """False if it is not the moment: two threads that import the same modules can both fail.

        The interpreter's import lock keeps the job from starting an import meanwhile, or forking.
        """
        _imp.acquire_lock()
        try:
            if self._is_loading or (not self._has_tried and stack.is_importing_what_we_need()):
                return False
            self._load()
        finally:
            _imp.release_lock()
        return True

    def _at_exit(self) -> None:
        """It runs after the exit handlers of the job and of its run."""
        if os.getpid() != self._pid:
            return
        self._is_exiting.set()
        if self._thread.is_alive():
            self._thread.join()
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if isinstance(error, Exception):
            folder.write_note(f"{self._pid}.crash", "")
        has_news = self._is_rank or (error is not None and not self._is_helper)
        if self._role == PROGRAM and has_news and (joining := self._load()):
            try:  # noqa: SIM105
                joining.leave_ending(error, self._is_rank)
            except Exception:
                # The supervisor still has the exit code.
                pass


def _note_exits_of_children() -> None:
    """Only its parent learns how a process ended, and a rank's parent is its launcher."""
    original, note_exit = os.waitpid, folder.note_exit

    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        result = original(pid, options)
        try:  # noqa: SIM105
            note_exit(*result)
        except Exception:
            # Finalizers wait for children while the interpreter is taken apart.
            pass
        return result

    waitpid.__module__, waitpid.__qualname__ = "os", "waitpid"
    os.waitpid = waitpid
