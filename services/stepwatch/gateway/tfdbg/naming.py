"""Whose events they are, for clients that bring no stamp."""

import json
import logging
import os
import re
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from stepwatch.errors import BadInputError
from stepwatch.wire.envelope import Origin
from stepwatch.wire.phase import NAMES, parse_phase

log = logging.getLogger(__name__)

UNNAMED = "unnamed"
RAW_OP_PREFIX = "stepwatch:/"
_MOST_CHAINS = 4096


@dataclass(frozen=True)
class Core:
    """What tfdbg says of one `Session.run`."""

    path: str = ""
    global_step: int = -1
    executor_step: int = -1
    fetches: str = ""

    @property
    def step(self) -> int | None:
        """The job's own number if it gave one; else how often these fetches have been run."""
        return next((n for n in (self.global_step, self.executor_step) if 0 <= n < 1 << 63), None)


def read_core(text: str) -> Core:
    """TensorFlow does not escape what it puts into this JSON, so no JSON parser will do."""

    def number(name: str) -> int:
        match = re.search(rf'"{name}"\s*:\s*(-?\d{{1,19}})', text)
        return int(match[1]) if match else -1

    try:
        path = str(json.loads(text)["grpc_path"])
    except (ValueError, LookupError, TypeError, RecursionError):
        found = re.search(r'"grpc_path":"(.*)"\}$', text, re.DOTALL)
        path = found[1] if found else ""
    fetches = text.partition('"input_names"')[2].partition('"grpc_path"')[0]
    return Core(path, number("global_step"), number("executor_step_index"), fetches)


@dataclass(frozen=True)
class Names:
    job: str = ""
    run: str = ""
    worker: str = ""
    phase: str = ""


def read_path(path: str) -> Names:
    """`/job/run/worker/phase`, percent-encoded, with any number of parts from the left."""
    job, run, worker, phase = [*map(unquote, path.removeprefix("/").split("/")), "", "", ""][:4]
    with suppress(BadInputError):
        return Names(job, run, worker, NAMES[parse_phase(phase)])
    return Names(job, run, worker)


def peer_host(peer: str) -> str:
    """From gRPC's `ipv4:10.0.0.1:5123`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


@dataclass
class _Chain:
    origin: Origin
    key: tuple[str, Names, str]
    executor_step: int
    began_at: float
    seen_at: float


class Namer:
    """Makes up a run where the client names none. In doubt it splits a job, and never joins two.

    Each `Session.run` is a new connection. All that ties it to the one before is its host, its
    fetches, and TensorFlow's count of how often those have been run.
    """

    def __init__(self) -> None:
        self._chains: OrderedDict[Origin, _Chain] = OrderedDict()
        self._count = 0

    def name(self, host: str, names: Names, core: Core | None = None) -> Origin:
        """Raises `BadInputError` if a name is too long."""
        if names.job and names.run:
            return Origin(names.job, names.run, names.worker or "0")
        if core is None:
            return self._invent(host, names)
        key, now = (host, names, core.fetches), time.monotonic()
        chain = self._continued(key, core.executor_step)
        if chain is None:
            chain = _Chain(self._invent(host, names), key, 0, now, now)
        chain.executor_step, chain.seen_at = core.executor_step, now
        self._chains[chain.origin] = chain
        self._chains.move_to_end(chain.origin)
        if len(self._chains) > _MOST_CHAINS:
            self._chains.popitem(last=False)
        return chain.origin

    def _continued(self, key: tuple[str, Names, str], executor_step: int) -> _Chain | None:
        fitting = [
            chain
            for chain in self._chains.values()
            if chain.executor_step == executor_step - 1 and chain.key == key
        ]
        if len(fitting) > 1 and fitting[-2].seen_at > fitting[-1].began_at:
            return None
        return fitting[-1] if fitting else None

    def _invent(self, host: str, names: Names) -> Origin:
        self._count += 1
        moment = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        run = f"{host}-{moment}-{os.urandom(3).hex()}"
        origin = Origin(names.job or UNNAMED, run, names.worker or "0")
        # Quieter as it goes on: jobs that cannot be told apart get a new run at every step.
        if self._count.bit_count() == 1 or self._count < 16:
            log.warning(
                "a debugger client named no run, so it is stored as job %r, run %r; use "
                "grpc://HOST:PORT/job/run/worker or run.debug_url()",
                origin.job,
                run,
            )
        return origin
