"""`serve`: keeps the consumer process running, on a port that stays open while it restarts."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from stepwatch.errors import StepwatchError, UnavailableError
from stepwatch.server.process import start_logging, stop_on_signals
from stepwatch.settings import Settings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_STOP_SECONDS = 20


def supervise(
    settings: Settings,
    listener: socket.socket,
    stop: threading.Event,
    on_ready: Callable[[], object] = lambda: None,
) -> None:
    """Raises if the first start fails. After that, any failure is followed by another start."""
    ever_ready = False
    pause_seconds = _FIRST_PAUSE_SECONDS
    while not stop.is_set():
        child, news = _start(settings, listener)
        try:
            problem = _await_start(news, stop)
            if problem is None and not stop.is_set():
                pause_seconds = _FIRST_PAUSE_SECONDS
                if not ever_ready:
                    ever_ready = True
                    on_ready()
            while problem is None and child.is_alive() and not stop.wait(_CHECK_SECONDS):
                pass
        finally:
            _end(child)
        if stop.is_set():
            return
        if not ever_ready:
            raise UnavailableError(problem)
        log.error("%s; starting it again", problem or f"the consumer ended ({child.exitcode})")
        stop.wait(pause_seconds)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)


def _start(settings: Settings, listener: socket.socket) -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    news, report = context.Pipe(duplex=False)
    arguments = (settings, listener, report, log.getEffectiveLevel())
    child = context.Process(target=_be_consumer, args=arguments, name="stepwatch-consumer")
    child.start()
    report.close()
    return child, news


def _await_start(news: Connection, stop: threading.Event) -> str | None:
    """Why the child could not start, if it could not."""
    while not stop.is_set():
        if news.poll(_CHECK_SECONDS):
            try:
                return str(news.recv()) or None
            except EOFError:
                return "the consumer ended while it was starting"
    return None


def _end(child: BaseProcess) -> None:
    child.terminate()
    child.join(_STOP_SECONDS)
    child.kill()
    child.join()


def _be_consumer(
    settings: Settings, listener: socket.socket, report: Connection, log_level: int
) -> None:
    stop = stop_on_signals()
    # Ctrl-C reaches the whole process group, and the parent decides the order of stopping.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    start_logging(log_level)
    # Imported here, to keep DuckDB out of the supervising process.
    from stepwatch.server.consumer import run_consumer

    try:
        run_consumer(settings, listener, stop, lambda: report.send(""))
    except StepwatchError as error:
        report.send(str(error))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
