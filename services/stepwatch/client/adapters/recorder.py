"""What an adapter reports its steps through. It imports the rest of the client at the first one."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from stepwatch.client.adapters.precedence import precedence

if TYPE_CHECKING:
    from stepwatch.client.options import Options
    from stepwatch.client.timers import Lookup, StepTimer

PhaseName = Literal["train", "infer"]
NO_PROFILER = "no profiler"

# A lookup cannot be pickled, so a copy in this process, or in a fork of it, finds it by a key.
_pickled: dict[bytes, Lookup] = {}


class Recorder:
    """Has at most one step open. It can be pickled, and the copy has none."""

    def __init__(self, lookup: Lookup, framework: str, is_automatic: bool = False) -> None:
        self._lookup, self._framework, self._is_automatic = lookup, framework, is_automatic
        self._timer: StepTimer | None = None
        self._phase: PhaseName | None = None
        self._key = os.urandom(16)
        if is_automatic:
            precedence.automatic.add(self)

    def is_connected(self) -> bool:
        """False for a copy that was unpickled far from its run."""
        return self._lookup is not _nowhere

    def begin(self, phase: PhaseName, number: int | None = None, is_late: bool = False) -> None:
        """Keeps an open step of this phase. One that `is_late` has begun, so it is not traced."""
        if phase == self._phase:
            return
        self.abandon()
        if self._is_automatic and precedence.has_program_stepped:
            return
        make_timer, phases = _import_timer()
        framework = NO_PROFILER if is_late else self._framework
        timer = make_timer(self._lookup, phases[phase], number, framework, self._is_automatic)
        timer.__enter__()
        self._timer, self._phase = timer, phase

    def end(
        self,
        values: Mapping[str, object] | None = None,
        busy_nanos: int | None = None,
        end_nanos: int | None = None,
    ) -> None:
        """Of a step that worked for only `busy_nanos`, the rest of the time goes to its gap."""
        timer, self._timer, self._phase = self._timer, None, None
        if timer is None:
            return
        end = end_nanos or time.perf_counter_ns()
        step = timer.end(True, None if busy_nanos is None else (end - busy_nanos, end))
        if step and values and (reporter := self._lookup()):
            reporter.log(values, step)

    def abandon(self) -> None:
        timer, self._timer, self._phase = self._timer, None, None
        if timer is not None:
            timer.end(keep=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a child that is being spawned gets the settings: a checkpoint must hold no token."""
        options = None
        if self.is_connected():
            _pickled[self._key] = self._lookup
        context = sys.modules.get("multiprocessing.context")
        is_spawning = context and context.get_spawning_popen()
        if is_spawning and not self._is_automatic and (reporter := self._lookup()):
            options = reporter.options
        return _restore, (self._key, options, self._framework, self._is_automatic)


@functools.cache
def _import_timer() -> tuple[type[StepTimer], dict[str, Any]]:
    from stepwatch.client.timers import StepTimer
    from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN

    return StepTimer, {"train": PHASE_TRAIN, "infer": PHASE_INFER}


def _nowhere() -> None:
    return None


def _restore(key: bytes, options: Options | None, framework: str, is_automatic: bool) -> Recorder:
    lookup = _pickled.get(key) or (_nowhere if options is None else _look_up_in_child(options))
    return Recorder(lookup, framework, is_automatic)


def _look_up_in_child(options: Options) -> Lookup:
    """The worker starts at its first step, by when the launcher has said which rank it is."""
    from dataclasses import replace

    from stepwatch.client.run import Run

    @functools.cache
    def start() -> Run:
        rank = os.environ.get("LOCAL_RANK") or os.getpid()
        origin = replace(options.origin, worker=f"{options.origin.worker[:240]}.{rank}")
        return Run(replace(options, origin=origin), {})

    return lambda: start()._lookup()
