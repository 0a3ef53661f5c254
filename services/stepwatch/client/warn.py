"""The client's only way to complain."""

import logging

_log = logging.getLogger("stepwatch")
_said: set[str] = set()


def warn_once(kind: str, message: str) -> None:
    """Through logging, as `warnings.warn` raises in a job that runs with `-W error`."""
    if kind not in _said:
        _said.add(kind)
        _log.warning("stepwatch: %s", message)
