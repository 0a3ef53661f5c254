"""Keeps an adapter's faults from the job."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stepwatch.client.warn import warn_once

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def warn_of_fault(error: Exception) -> None:
    warn_once("adapter", f"some steps may be missing, as an adapter failed: {error!r}")


def shielded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            warn_of_fault(error)
            return None

    return call
