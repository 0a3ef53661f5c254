"""The rules' side. Its one argument is the descriptor of its socket to the consumer."""

import gc
import logging
import os
import signal
import sys
import threading
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from multiprocessing.connection import Connection
from typing import Any

import pyarrow as pa

from stepwatch.alerts.passes import BuiltInRules
from stepwatch.alerts.process.messages import Call, Failed, Logged, Lookup, Returned
from stepwatch.store.database import first_line

log = logging.getLogger("stepwatch")


class _Consumer:
    """If the consumer has gone, nothing here is worth keeping, so the process ends at once."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            os._exit(0)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            os._exit(0)


class _LogSender(logging.Handler):
    """The consumer writes our log, as part of its own."""

    def __init__(self, consumer: _Consumer) -> None:
        super().__init__()
        self._consumer = consumer

    def emit(self, record: logging.LogRecord) -> None:
        self._consumer.send(Logged(record.name, record.levelno, self.format(record)))


@dataclass(frozen=True)
class _Result:
    value: Any

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self.value)

    def to_arrow_table(self) -> pa.Table:
        return self.value


class _RemoteDatabase:
    """A `Database` whose queries the consumer runs. If one fails, the consumer ends us."""

    def __init__(self, consumer: _Consumer) -> None:
        self._consumer = consumer
        self._tables: dict[str, pa.Table] = {}

    def execute(self, query: str, parameters: Any = None, /) -> _Result:
        return self._ask(query, parameters, as_arrow=False)

    def sql(self, query: str, /, *, params: Any = None) -> _Result:
        return self._ask(query, params, as_arrow=True)

    def register(self, name: str, table: pa.Table, /) -> None:
        self._tables[name] = table

    def _ask(self, query: str, params: Any, as_arrow: bool) -> _Result:
        self._consumer.send(Lookup(query, params, self._tables, as_arrow))
        self._tables = {}
        return _Result(self._consumer.receive())


class _WithoutPandas(MetaPathFinder):
    """Where pandas is installed, pyarrow would load it only to ask whether a list is a Series."""

    def find_spec(self, fullname: str, *rest: object, **options: object) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError("the rules do not use pandas", name=fullname)


def _die_with_consumer() -> None:
    """Standard input is a pipe that only the consumer holds open. This works in mid-pass too."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    # A service manager signals every process, and the consumer still needs this one to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_die_with_consumer, daemon=True).start()
    consumer = _Consumer(int(sys.argv[1]))
    log.addHandler(_LogSender(consumer))
    log.setLevel(logging.INFO)
    # The rules keep millions of small objects, which the default would scan again and again.
    gc.set_threshold(100_000, 10, 100)
    sys.meta_path.insert(0, _WithoutPandas())
    rules = BuiltInRules(consumer.receive())
    while True:
        call: Call = consumer.receive()
        first = [_RemoteDatabase(consumer)] if call.method == "run_pass" else []
        try:
            consumer.send(Returned(getattr(rules, call.method)(*first, *call.arguments)))
        except Exception as error:
            log.exception("a fault in Stepwatch, in the rules process")
            consumer.send(Failed(first_line(error) or repr(error)))


if __name__ == "__main__":
    main()
