"""Gated watches: which are on, and which hold their job. Only the event loop's thread uses this.

A change reaches the job at the start of its next `Session.run`. Sent any later, it could cross a
value on the wire, and leave the job waiting for a reply that we do not know it wants.
"""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from stepwatch.errors import BadInputError
from stepwatch.gateway.tfdbg.tensors import make_override
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.debug_pb2 import WatchedTensor
from stepwatch.wire.v1.tfdbg_pb2 import EventReply
from stepwatch.wire.v1.watch_pb2 import WatchList, WatchRequest

_Change = EventReply.DebugOpStateChange
DISABLED, READ_ONLY, READ_WRITE = _Change.DISABLED, _Change.READ_ONLY, _Change.READ_WRITE
_MOST_WORKERS = 1024
_KEY = re.compile(r".+:[0-9]{1,9}:[^:]+")
# TensorFlow files a gate's state under the URL without its path, and looks it up with the path.
PATH_PROBLEM = "TensorFlow never opens a gate on a URL with a path: use run.debug_url() instead"


def matches(key: str, pattern: str) -> bool:
    tensor = key.rpartition(":")[0]
    return any(fnmatchcase(name, pattern) for name in (key, tensor, tensor.rpartition(":")[0]))


def add_change(reply: EventReply, key: str, state: _Change.State) -> None:
    node, slot, debug_op = key.rsplit(":", 2)
    reply.debug_op_state_changes.add(
        state=state, node_name=node, output_slot=int(slot), debug_op=debug_op
    )


@dataclass
class Gate:
    state: _Change.State
    hold_seconds: float = 0
    held: WatchedTensor | None = None
    released: "asyncio.Future[EventReply] | None" = None

    async def hold(self, tensor: WatchedTensor) -> EventReply:
        """A hold that times out was forgotten, so the breakpoint is turned off."""
        self.held, self.released = tensor, asyncio.get_running_loop().create_future()
        try:
            return await asyncio.wait_for(self.released, self.hold_seconds)
        except TimeoutError:
            self.state = READ_ONLY
            return EventReply()
        finally:
            self.held = self.released = None

    def release(self, reply: EventReply) -> None:
        if self.released is not None and not self.released.done():
            self.released.set_result(reply)
            self.held = None


@dataclass
class WorkerGates:
    gates: dict[str, Gate] = field(default_factory=dict)
    ungated: set[str] = field(default_factory=set)
    on: set[str] = field(default_factory=set)
    """The gates that the job was last told are on."""
    unsent: set[str] = field(default_factory=set)
    has_path: bool = False


class Gates:
    def __init__(self, start_on: Sequence[str], hold_seconds: float) -> None:
        self._start_on = start_on
        self._hold_seconds = hold_seconds
        self._workers: OrderedDict[Origin, WorkerGates] = OrderedDict()
        # Gates belong to a process and a URL, which nameless runs may share. So once anyone has
        # set a watch, every run that has it on is told its own state at every step.
        self._ever_set: set[str] = set()

    def of(self, origin: Origin) -> WorkerGates:
        worker = self._workers.setdefault(origin, WorkerGates())
        self._workers.move_to_end(origin)
        if len(self._workers) > _MOST_WORKERS:
            self._workers.popitem(last=False)
        return worker

    def learn(self, worker: WorkerGates, watches: dict[str, bool]) -> None:
        for key, gated in watches.items():
            if not gated:
                worker.ungated.add(key)
            elif _KEY.fullmatch(key):
                on = any(matches(key, pattern) for pattern in self._start_on)
                worker.gates.setdefault(key, Gate(READ_ONLY if on else DISABLED))
                worker.unsent.add(key)

    def begin_run(self, worker: WorkerGates) -> tuple[EventReply, set[str]]:
        """The reply to core metadata, and the watches at which the job will now wait."""
        reply, waiting = EventReply(), set()
        for key in worker.unsent | (worker.gates.keys() & self._ever_set):
            state = worker.gates[key].state
            if state != DISABLED:
                add_change(reply, key, state)
                worker.on.add(key)
            elif key in worker.on:
                # Disabling a gate that is off makes TensorFlow log an error.
                add_change(reply, key, state)
                worker.on.remove(key)
            if state == READ_WRITE:
                waiting.add(key)
        worker.unsent.clear()
        return reply, waiting

    def control(self, request: WatchRequest) -> WatchList:
        picked = list(self._pick(request))
        if request.set_state:
            if not picked:
                raise BadInputError(
                    "no gated watch matches; is this the gateway that the run uses?"
                )
            if any(self._workers[origin].has_path for origin, _, _ in picked):
                raise BadInputError(PATH_PROBLEM)
            for _, key, gate in picked:
                self._ever_set.add(key)
                gate.state = request.set_state
                gate.hold_seconds = request.hold_seconds or self._hold_seconds
                if gate.state != READ_WRITE and not request.release:
                    gate.release(EventReply())
        if request.release:
            picked = [item for item in picked if item[2].held is not None]
            self._release([gate for *_, gate in picked], request.override)
        answer = WatchList()
        for origin, key, gate in picked:
            names = {"job": origin.job, "run": origin.run, "worker": origin.worker}
            answer.watches.add(**names, key=key, state=gate.state, held=gate.held)
        return answer

    def release_all(self) -> None:
        for _, _, gate in self._pick(WatchRequest()):
            if gate.state == READ_WRITE:
                gate.state = READ_ONLY
                gate.release(EventReply())

    def _release(self, gates: list[Gate], override: Sequence[float]) -> None:
        if not gates:
            raise BadInputError("nothing that matches is being held")
        tensors = [make_override(g.held, override) if override and g.held else None for g in gates]
        for gate, tensor in zip(gates, tensors, strict=True):
            gate.release(EventReply(tensor=tensor))

    def _pick(self, request: WatchRequest) -> Iterator[tuple[Origin, str, Gate]]:
        wanted = (request.job, request.run, request.worker)
        for origin, worker in self._workers.items():
            names = (origin.job, origin.run, origin.worker)
            if all(want in ("", name) for want, name in zip(wanted, names, strict=True)):
                for key, gate in sorted(worker.gates.items()):
                    if matches(key, request.pattern or "*"):
                        yield origin, key, gate
