"""`serve`: keeps the consumer process running, on a port that stays open while it restarts."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from stepwatch.errors import StepwatchError, UnavailableError
from stepwatch.server.process import start_logging, stop_on_signals
from stepwatch.settings import Settings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_STOP_SECONDS = 20

Work = Callable[[threading.Event, Callable[[], object]], str | None]
"""Runs until the event is set, and calls back once it is ready. It may say why it ended early."""


def supervise(
    attempt: Work, stop: threading.Event, on_ready: Callable[[], object] = lambda: None
) -> None:
    """Raises if the first start fails. After that, any failure is followed by another start."""
    ever_ready = False
    pause_seconds = _FIRST_PAUSE_SECONDS

    def note_ready() -> None:
        nonlocal ever_ready, pause_seconds
        pause_seconds = _FIRST_PAUSE_SECONDS
        if not ever_ready:
            ever_ready = True
            on_ready()

    while not stop.is_set():
        problem = attempt(stop, note_ready)
        if stop.is_set():
            return
        if not ever_ready:
            raise UnavailableError(problem)
        log.error("%s; starting it again", problem)
        stop.wait(pause_seconds)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)


def run_child(work: Work, stop: threading.Event, on_ready: Callable[[], object]) -> str:
    """Runs `work` in a new process until it ends or `stop` is set. Returns why it ended."""
    context = multiprocessing.get_context("spawn")
    news, report = context.Pipe(duplex=False)
    arguments = (work, report, log.getEffectiveLevel())
    child = context.Process(target=_be_child, args=arguments, name="stepwatch-consumer")
    child.start()
    report.close()
    was_ready, problem = False, ""
    try:
        with news, suppress(EOFError):
            while not problem and not stop.is_set():
                is_alive = child.is_alive()
                if not news.poll(_CHECK_SECONDS):
                    if not is_alive:
                        break
                elif not (problem := news.recv()):
                    was_ready = True
                    on_ready()
    finally:
        child.terminate()
        child.join(_STOP_SECONDS)
        child.kill()
        child.join()
    if not was_ready:
        return problem or "the consumer ended while it was starting"
    return f"the consumer ended: {problem}" if problem else f"the consumer ended ({child.exitcode})"


def be_consumer(
    settings: Settings,
    listener: socket.socket,
    front_url: str,
    stop: threading.Event,
    on_ready: Callable[[], object],
) -> None:
    # Imported here, to keep DuckDB out of the supervising process.
    from stepwatch.server.consumer import run_consumer

    run_consumer(settings, listener, stop, on_ready, front_url)


def _be_child(work: Work, report: Connection, log_level: int) -> None:
    """Reports "" when it is ready, and the reason if it fails."""
    stop = stop_on_signals()
    # Ctrl-C reaches the whole process group, and the parent decides the order of stopping.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    start_logging(log_level)
    try:
        work(stop, lambda: report.send(""))
    except StepwatchError as error:
        report.send(str(error) or repr(error))
    except Exception as error:
        log.exception("a fault in Stepwatch, in the consumer")
        report.send(repr(error))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
