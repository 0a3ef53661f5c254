"""Finds the steps of a plain PyTorch loop, from what happens in one thread.

A training step is the work from a batch's arrival to the optimizer's step, without the waits for
further batches. A batch that the job runs a model on, with no backward pass, is an infer step.
What a batch was for is known only afterwards, so a step is opened on a guess, and may be abandoned.
"""

import sys
import weakref
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from stepwatch.client.adapters.recorder import PhaseName, Recorder
from stepwatch.client.adapters.totals import add_loss

# An optimizer that sat out this many steps in a row is no longer waited for.
_MOST_IDLE_STEPS = 50
_MOST_ITERATORS = 256

# Weak, since an iterator's worker processes end with it.
Source = weakref.ref[Any]


def count_open_steps() -> int:
    """The calls of an optimizer's `step` that this thread is in. An exception upsets no count."""
    count, frame = 0, sys._getframe().f_back
    while frame is not None:
        count += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return count


class TorchLoop:
    """`optimizers` are those in use, by id. `count_nodes` grows whenever autograd adds a node."""

    _busy_nanos: int
    _loss: Any
    _source: Source | None
    _resumed_at: int
    _nodes: int
    _has_backward: bool

    def __init__(
        self,
        recorder: Recorder,
        optimizers: dict[int, weakref.ref[Any]],
        count_nodes: Callable[[], int],
    ) -> None:
        self._recorder, self._optimizers, self._count_nodes = recorder, optimizers, count_nodes
        self.optimizer_calls = 0
        self._has_reported = False
        self._idle_steps = 0
        # The iterators that fed the last training step, and those met since.
        self._training: set[Source] = set()
        self._met: set[Source] = set()
        self._guess: PhaseName | None = None
        self._clear_step()
        self._resume(None)

    def abandon(self) -> None:
        """Reports a step that only waits for an idle optimizer, and forgets any other."""
        if self._stepped:
            self._end_step()
        self._recorder.abandon()
        self._clear_step()
        self._resume(None)

    def is_training(self) -> bool:
        return self._has_backward or bool(self._busy_nanos)

    def request_batch(self, iterator: Source) -> None:
        now = perf_counter_ns()
        if self._stepped:
            self._end_step_late()
        elif self._has_backward or (self._source in self._training and self._came_with_autograd):
            self._busy_nanos += now - self._resumed_at
        elif self._source is not None:
            has_run = self._was_autograd_off or self._count_nodes() != self._nodes
            # A loop that was left never asks again, and its last batch may not have been used.
            if has_run and iterator in self._met:
                self._recorder.begin("infer", is_late=True)
                self._recorder.end(None, now - self._resumed_at, now)
                self._has_reported, self._guess = True, "infer"
                self._met.clear()
            elif iterator in self._met:
                self._guess = None
        self._source, self._has_backward = None, False

    def receive_batch(self, iterator: Source, has_autograd: bool) -> None:
        if self._has_reported and self._guess:
            is_training = has_autograd and iterator in self._training
            self._recorder.begin(
                "train" if is_training else self._guess if has_autograd else "infer"
            )
        elif not self._busy_nanos:
            self._recorder.abandon()
        if len(self._met) >= _MOST_ITERATORS:
            self._met.clear()
        self._met.add(iterator)
        self._resume(iterator)
        self._came_with_autograd, self._was_autograd_off = has_autograd, not has_autograd

    def run_out(self, iterator: Source) -> None:
        self._training.discard(iterator)
        self._met.clear()
        if not self._busy_nanos:
            self._recorder.abandon()
        self._resume(None)

    def make_optimizer(self, optimizer: Any) -> None:
        self._expect(optimizer)
        if not (self._has_reported or self.is_training()):
            self._resume(self._source)

    def switch_autograd(self, is_on: bool) -> None:
        if self._source is not None:
            self._was_autograd_off |= not is_on
        elif not is_on:
            is_early = not self._has_backward and self._count_nodes() == self._nodes
            self._is_aside |= is_early and not count_open_steps()
        elif self._is_aside:
            # With no batch to go by, work without autograd before the forward pass is no training.
            self._resume(None)

    def begin_backward(self, loss: Any) -> None:
        self._has_backward, self._is_aside = True, False
        if self._has_reported and not self._stepped:
            self._recorder.begin("train", is_late=True)
        # LBFGS tries many points in one step, of which the first has the step's loss.
        if loss is not None and (self._loss is None or not count_open_steps()):
            self._loss = add_loss(self._loss, loss)

    def step_optimizer(self, optimizer: Any, was_skipped: bool = False) -> None:
        now, key = perf_counter_ns(), id(optimizer)
        self.optimizer_calls += 1
        if key not in self._optimizers:
            self._expect(optimizer)
        if count_open_steps() > (0 if was_skipped else 1):
            self._nested.add(key)
            return
        if key in self._stepped:
            self._end_step_late()
        self._busy_nanos += now - self._resumed_at
        self._resumed_at = self._stepped_at = now
        self._has_backward = self._is_aside = False
        self._nodes = self._count_nodes()
        self._stepped.add(key)
        if self._nested:
            self._stepped |= self._nested
            self._nested.clear()
        if (loss := self._loss) is not None:
            name = f"loss_{len(self._values) + 1}" if self._values else "loss"
            self._values[name], self._loss = loss, None
        if len(self._stepped) >= len(self._optimizers):
            self._idle_steps = 0
            self._end_step()
            self._resume(None)
        else:
            self._recorder.begin("train", is_late=True)

    def _expect(self, optimizer: Any) -> None:
        optimizers, key = self._optimizers, id(optimizer)
        optimizers[key] = weakref.ref(optimizer, lambda _: optimizers.pop(key, None))

    def _end_step_late(self) -> None:
        """The loop has moved on, though some optimizer has not stepped."""
        self._idle_steps += 1
        if self._idle_steps >= _MOST_IDLE_STEPS:
            for key in set(self._optimizers) - self._stepped:
                self._optimizers.pop(key, None)
        loss = self._loss
        self._end_step()
        self._loss = loss

    def _end_step(self) -> None:
        values, busy_nanos = self._values, self._busy_nanos
        self._clear_step()
        if self._met:
            self._training, self._met = self._met, set()
        self._has_reported, self._guess = True, "train"
        self._recorder.begin("train", is_late=True)
        self._recorder.end(values, busy_nanos, self._stepped_at)

    def _clear_step(self) -> None:
        self._busy_nanos = 0
        self._stepped: set[int] = set()
        self._nested: set[int] = set()
        self._values: dict[str, object] = {}
        self._loss = None

    def _resume(self, source: Source | None) -> None:
        """Work begins now, on a batch from the iterator `source` if there is one."""
        self._source = source
        self._has_backward = self._was_autograd_off = self._is_aside = False
        self._came_with_autograd = True
        self._nodes = self._count_nodes()
        self._resumed_at = perf_counter_ns()
