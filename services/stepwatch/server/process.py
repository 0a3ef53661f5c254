"""What every long-running process needs: a log, open files, and a way to be asked to stop."""

import logging
import signal
import threading
from contextlib import suppress

_MOST_FILES = 1 << 20


def start_logging(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, threshold in (("stepwatch", level), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.setLevel(threshold)
        logger.handlers = [handler]


def allow_many_files() -> None:
    """Each worker keeps a connection, and the usual soft limit is 1,024 open files."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # A handler can interrupt the main thread while that holds the event's own lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
