"""The client's only way to complain."""

import logging

_log = logging.getLogger("stepwatch")
# The kinds that this process has warned of.
warned: set[str] = set()


def warn_once(kind: str, message: str) -> None:
    """Through logging, as `warnings.warn` raises in a job that runs with `-W error`."""
    if kind not in warned:
        warned.add(kind)
        _log.warning("stepwatch: %s", message)
