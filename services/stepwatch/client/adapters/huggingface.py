"""A callback for Hugging Face's Trainer: each optimizer step is train, each other batch infer.

The Trainer tells its callbacks neither a step's loss nor when a batch of an evaluation begins. So
while one that has this callback runs, its `training_step` and `prediction_step` are wrapped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepwatch.client.adapters.patching import surround
from stepwatch.client.adapters.recorder import Recorder
from stepwatch.client.adapters.shield import shielded
from stepwatch.client.adapters.totals import Totals

if TYPE_CHECKING:
    from stepwatch.client.timers import Lookup

ENTRY_POINTS = ("train", "evaluate", "predict", "evaluation_loop")
_Base: Any = import_module("transformers.trainer_callback").TrainerCallback


class StepwatchCallback(_Base):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        watch_trainers(import_module("transformers.trainer").Trainer)
        self.recorder = recorder
        self._totals = Totals()
        self._is_attached = False

    def __reduce__(self) -> tuple[Any, ...]:
        return StepwatchCallback, (self.recorder,)

    @shielded
    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # A step that raised is tried again when the Trainer looks for a batch size that fits.
        self.recorder.abandon()
        self._totals = Totals()
        self.recorder.begin("train", state.global_step)

    @shielded
    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.recorder.end(self._totals.values())

    @contextmanager
    def attach(self, trainer: Any) -> Iterator[None]:
        if self._is_attached:
            yield
            return
        with ExitStack() as undo:
            undo.callback(setattr, self, "_is_attached", False)
            undo.callback(self.recorder.abandon)
            self._is_attached = True
            undo.enter_context(_wrapping(trainer, "training_step", self._train))
            undo.enter_context(_wrapping(trainer, "prediction_step", self._predict))
            yield

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._count(self._totals, args, kwargs)
        loss = original(*args, **kwargs)
        # The Trainer has scaled each batch's loss, so that their sum is the step's.
        self._add_loss(loss)
        return loss

    def _predict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        totals = Totals()
        self._count(totals, args, kwargs)
        self._begin_prediction()
        result = original(*args, **kwargs)
        self._end_prediction(totals, result)
        return result

    @shielded
    def _count(self, totals: Totals, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        totals.add_batch(args[1] if len(args) > 1 else kwargs.get("inputs"))

    @shielded
    def _add_loss(self, loss: Any) -> None:
        self._totals.add_loss(loss)

    @shielded
    def _begin_prediction(self) -> None:
        self.recorder.abandon()
        self.recorder.begin("infer")

    @shielded
    def _end_prediction(self, totals: Totals, result: Any) -> None:
        totals.add_loss(result[0])
        self.recorder.end(totals.values())


def make_callback(lookup: Lookup, is_automatic: bool = False) -> Any:
    return StepwatchCallback(Recorder(lookup, "torch", is_automatic))


def find_callback(callbacks: list[Any]) -> StepwatchCallback | None:
    ours = (callback for callback in callbacks if isinstance(callback, StepwatchCallback))
    return next((callback for callback in ours if callback.recorder.is_connected()), None)


@functools.cache
@shielded
def watch_trainers(kind: type) -> None:
    for method in ENTRY_POINTS:
        surround(kind, method, _attaching)


@contextmanager
def _attaching(trainer: Any) -> Iterator[None]:
    with ExitStack() as attached:
        if callback := find_callback(trainer.callback_handler.callbacks):
            attached.enter_context(callback.attach(trainer))
        yield


@contextmanager
def _wrapping(trainer: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """On the instance, since a subclass may replace the method without calling it."""
    own, original = vars(trainer).get(method), getattr(trainer, method)
    wrapped = functools.update_wrapper(functools.partial(wrapper, original), original)
    setattr(trainer, method, wrapped)
    try:
        yield
    finally:
        if vars(trainer).get(method) is wrapped:
            delattr(trainer, method)
            if own is not None:
                setattr(trainer, method, own)
