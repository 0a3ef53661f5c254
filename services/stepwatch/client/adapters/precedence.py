"""Who reports a process's steps: the program, else a framework, else PyTorch's optimizers."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol


class Source(Protocol):
    def abandon(self) -> None:
        """Forget the step that is under way."""


class Precedence:
    def __init__(self) -> None:
        self.has_program_stepped = False
        self.running_frameworks = 0
        self.automatic: weakref.WeakSet[Source] = weakref.WeakSet()
        self.loops: weakref.WeakSet[Source] = weakref.WeakSet()

    def yield_to_program(self) -> None:
        self.has_program_stepped = True
        _abandon(self.loops)
        _abandon(self.automatic)

    @contextmanager
    def framework_running(self) -> Iterator[None]:
        """The hooks for plain PyTorch loops are silent inside."""
        _abandon(self.loops)
        self.running_frameworks += 1
        try:
            yield
        finally:
            self.running_frameworks -= 1
            _abandon(self.loops)


def _abandon(sources: weakref.WeakSet[Source]) -> None:
    with suppress(Exception):
        for source in list(sources):
            source.abandon()


precedence = Precedence()
