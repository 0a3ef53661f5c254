"""A TensorFlow 1 session hook: every `run` is a step, and every Nth is traced."""

from contextlib import suppress
from typing import Any

import tensorflow

from stepwatch.client.records import read_step_stats
from stepwatch.client.timers import Lookup, StepTimer
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Phase

tf = tensorflow.compat.v1


class StepwatchHook(tf.train.SessionRunHook):  # type: ignore[misc,name-defined]
    def __init__(self, lookup: Lookup, phase: Phase, trace_every: int) -> None:
        self._lookup = lookup
        self._phase = phase
        self._trace_every = trace_every
        self._timer: StepTimer | None = None
        self._count = 0
        self._first_number: int | None = None

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Also called after a recovery, when the global step may have gone back."""
        with suppress(Exception):
            if self._phase == PHASE_TRAIN:
                self._first_number = int(session.run(tf.train.get_global_step(session.graph)))

    def before_run(self, run_context: Any) -> Any:
        # A run that raised, as the one that exhausts its input does, gets no `after_run`.
        self.end(None)
        self._timer = StepTimer(self._lookup, self._phase, self._first_number, "no profiler")
        self._first_number = None
        self._timer.__enter__()
        self._count += 1
        if self._trace_every and self._count % self._trace_every == 0:
            options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
            return tf.train.SessionRunArgs(None, options=options)
        return None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        reporter, stats = self._lookup(), run_values.run_metadata.step_stats
        step = reporter.step.get() if reporter else None
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.end(keep=True)
        if reporter and step and stats.dev_stats:
            reporter.add_trace(step, stats.SerializeToString(), read_step_stats)

    def end(self, session: Any) -> None:
        if self._timer is not None:
            self._timer.end(keep=False)
