"""What the job's main thread is doing, read from its stack."""

import importlib
import sys
import threading
from types import CodeType, FrameType

_SPAWN = "torch.multiprocessing.spawn"
_NEEDED = {*sys.stdlib_module_names, "stepwatch", "google", "psutil", "zstandard"}


def list_main_frames() -> list[FrameType]:
    """Innermost first."""
    frames = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_importing_package(frames: list[FrameType]) -> bool:
    """An installed one."""
    return any(
        frame.f_code.co_name == "<module>"
        and "-packages" in frame.f_code.co_filename
        and frame.f_globals.get("__name__") != "__main__"
        for frame in frames
    )


def is_waiting_for_ranks(frames: list[FrameType]) -> bool:
    return not {(_SPAWN, "start_processes"), (_SPAWN, "join")}.isdisjoint(map(_locate, frames))


def is_running_target(frames: list[FrameType]) -> bool:
    """In a process that multiprocessing has spawned."""
    return ("multiprocessing.process", "_bootstrap") in map(_locate, frames)


def is_spawned_rank(frames: list[FrameType]) -> bool:
    return (_SPAWN, "_wrap") in map(_locate, frames)


def mentions_stepwatch(frames: list[FrameType]) -> bool:
    """Whether the code that is running, or a function beside it, imports or uses the package."""
    codes = [frame.f_code for frame in frames]
    for code in codes:
        if "stepwatch" in code.co_names:
            return True
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return any("stepwatch" in frame.f_globals for frame in frames)


def is_importing_what_we_need() -> bool:
    """In any thread. A module has a lock for as long as it is being imported."""
    names = list(vars(importlib)["_bootstrap"]._module_locks)
    return any(name.partition(".")[0] in _NEEDED for name in names)


def _locate(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name
