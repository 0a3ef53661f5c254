"""Telemetry for machine-learning jobs.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from stepwatch.client.run import Run, init
from stepwatch.errors import StepwatchError

if TYPE_CHECKING:
    import pyarrow

__all__ = ["Run", "StepwatchError", "init", "query"]


def query(
    sql: str,
    params: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    data: str | None = None,
) -> "pyarrow.Table":
    """Run one read-only SELECT, with `params` bound to `$name`.

    Raises `StepwatchError` if it is refused, or if the row limit would cut its result.
    """
    if find_spec("stepwatch.server") is None:
        raise StepwatchError("query needs the full stepwatch package, not stepwatch-client")
    from stepwatch.server.access import connect
    from stepwatch.settings import load

    with connect(load(url=url, data=data)) as access:
        result = access.query(sql, params or {})
    if result.truncated:
        raise StepwatchError(f"the result is over the limit of {result.table.num_rows:,} rows")
    return result.table
