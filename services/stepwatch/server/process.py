"""What every long-running process needs: a log, and a way to be asked to stop."""

import logging
import signal
import threading


def start_logging(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, threshold in (("stepwatch", level), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.setLevel(threshold)
        logger.handlers = [handler]


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # A handler can interrupt the main thread while that holds the event's own lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
