"""Failures that a user can act on. Any other exception is a fault in Stepwatch."""

from collections.abc import Iterator
from contextlib import contextmanager


class StepwatchError(Exception):
    """Its message is one line that names the cause."""


class BadInputError(StepwatchError, ValueError):
    """A file, message or query was refused. Trying it again will not help."""


class UnavailableError(StepwatchError):
    """A broker, server or disk did not answer. Trying again may help."""


class BusyError(UnavailableError):
    """A server asked to be left alone for a while."""

    def __init__(self, message: str, retry_seconds: float = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class DeniedError(UnavailableError):
    """A server wants another token, or another caller. The data itself may be fine."""


class UsageError(StepwatchError):
    """A flag or a setting is wrong."""


@contextmanager
def explain_os_errors(action: str) -> Iterator[None]:
    """A failure of the disk becomes `UnavailableError`, saying "cannot ACTION" and why."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot {action}: {error}") from error
