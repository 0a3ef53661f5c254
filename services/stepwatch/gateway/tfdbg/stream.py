"""One `SendEvents` call: a `Session.run`, or all that a process's raw ops ever send.

The client waits for exactly one reply after core metadata, after a graph's last chunk, and after a
READ_WRITE value. A missing reply hangs the job, and a surplus one releases a breakpoint early.
"""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.gateway.tfdbg.buffer import Buffer
from stepwatch.gateway.tfdbg.chunks import Assembly
from stepwatch.gateway.tfdbg.gates import (
    PATH_PROBLEM,
    READ_ONLY,
    READ_WRITE,
    Gate,
    Gates,
    WorkerGates,
    add_change,
)
from stepwatch.gateway.tfdbg.graphs import Graph, read_graph
from stepwatch.gateway.tfdbg.naming import RAW_OP_PREFIX, Core, Namer, Names, read_core, read_path
from stepwatch.gateway.tfdbg.orphans import Orphans
from stepwatch.gateway.tfdbg.values import Place, Sighting, Value, add_row, read_metadata, split_key
from stepwatch.wire.envelope import Origin
from stepwatch.wire.phase import NAMES
from stepwatch.wire.times import LATEST_MICROS, WALL_CLOCK_MICROS
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.tensor_pb2 import TensorProto
from stepwatch.wire.v1.tfdbg_pb2 import Event, EventReply, Stamp, Summary

log = logging.getLogger(__name__)

_MOST_RAW_NAMES = 1024


@dataclass(frozen=True)
class Shared:
    buffer: Buffer
    namer: Namer
    orphans: Orphans
    gates: Gates

    def store(self, origin: Origin, rows: Debug) -> None:
        self.buffer.offer(origin, lambda debug: debug.MergeFrom(rows), rows.ByteSize())


def stamped_place(stamp: Stamp) -> Place:
    origin, step = Origin(stamp.job, stamp.run, stamp.worker), stamp.step
    if not step.id:
        return Place(origin)
    started_at = _micros(step.started_at_micros)
    return Place(origin, NAMES.get(step.phase, ""), step.number, step.id, started_at)


def _micros(wall_time: float) -> int:
    plausible = WALL_CLOCK_MICROS <= wall_time < LATEST_MICROS
    return int(wall_time) if plausible else time.time_ns() // 1000


class Stream:
    def __init__(self, shared: Shared, host: str) -> None:
        self._shared = shared
        self._host = host
        self._values: Assembly[Sighting, TensorProto] = Assembly(shared.buffer.budget)
        self._graph_chunks: Assembly[str, bytes] = Assembly(shared.buffer.budget)
        # Graphs come before the metadata that says whose they are.
        self._graphs: list[tuple[Graph, int]] = []
        self._early_drops: Counter[str] = Counter()
        self._place: Place | None = None
        self._raw_places: dict[str, Place] = {}
        self._worker: WorkerGates | None = None
        self._waits_at: set[str] = set()
        self._resumed = False
        self._strangers: set[str] = set()

    async def handle(self, data: bytes) -> EventReply | None:
        """Bad content is counted, and still gets the reply that the client waits for."""
        reply = None
        try:
            event = Event.FromString(data)
            kind = event.WhichOneof("what")
            if kind == "summary":
                for value in event.summary.value:
                    reply = EventReply() if value.node_name in self._waits_at else None
                    reply = await self._on_value(event, value, len(data))
            elif kind == "log_message":
                reply = EventReply()
                reply = self._on_core(event)
            elif kind == "graph_def":
                reply = EventReply()
                reply = await self._on_graph(event.graph_def)
            else:
                self._drop("an event of a kind that tfdbg does not send")
        except DecodeError:
            self._drop("an event that does not parse")
        except BadInputError as error:
            self._drop(str(error))
        except Exception:
            # Letting it through would abort the call, and so raise in the user's training loop.
            log.exception("a fault in Stepwatch, while reading a debugger event")
            self._drop("an event that the listener failed to read")
        return reply

    @property
    def may_be_waiting(self) -> bool:
        """Whether the client may be at a breakpoint of another run, or of an earlier listener."""
        return bool(self._strangers)

    def nudge(self) -> EventReply:
        """For a stream that `may_be_waiting` and has gone silent: let it go, and clear those."""
        assert self._worker is not None
        reply = EventReply()
        for key in self._strangers:
            self._worker.gates.setdefault(key, Gate(READ_ONLY))
            self._worker.on.add(key)
            add_change(reply, key, READ_ONLY)
        self._strangers.clear()
        self._waits_at.clear()
        return reply

    def give_up_on_chunks(self, idle_seconds: float) -> None:
        for value in self._values.take_unfinished(idle_seconds):
            self._record(value)
        for graph in self._graph_chunks.take_unfinished(idle_seconds):
            self._drop(f"a graph that {graph.problem}")

    def close(self) -> None:
        self.give_up_on_chunks(0)
        if self._graphs or self._early_drops:
            self._settle(self._raw_place("").origin)

    def _on_core(self, event: Event) -> EventReply:
        core = read_core(event.log_message.message)
        try:
            place = self._name(event, core)
        except BadInputError as error:
            self._drop(f"the stream's own names, because {error}")
            place = Place(self._shared.namer.name(self._host, Names(), core))
        if not place.started_at_micros:
            place = place._replace(step=core.step, started_at_micros=_micros(event.wall_time))
        self._place, self._resumed = place, core.executor_step > 0
        self._worker = self._shared.gates.of(place.origin)
        for graph, _ in self._graphs:
            self._shared.gates.learn(self._worker, graph.watches)
        if core.path and self._worker.gates and not self._worker.has_path:
            self._worker.has_path = True
            self._drop(f"every gated watch, as {PATH_PROBLEM}")
        self._settle(place.origin)
        reply, self._waits_at = self._shared.gates.begin_run(self._worker)
        return reply

    def _name(self, event: Event, core: Core) -> Place:
        if event.HasField("stamp"):
            return stamped_place(event.stamp)
        names = read_path(core.path)
        return Place(self._shared.namer.name(self._host, names, core), names.phase)

    def _settle(self, origin: Origin) -> None:
        """Store what came before the origin was known."""
        buffer = self._shared.buffer
        nodes = {node.node for graph, _ in self._graphs for node in graph.nodes.graph_nodes}
        for graph, size in self._graphs:
            buffer.budget.give(size)
            self._shared.store(origin, graph.nodes)
        if nodes and (tracebacks := self._shared.orphans.adopt(self._host, nodes)):
            self._shared.store(origin, tracebacks)
        for reason, count in self._early_drops.items():
            buffer.drop(origin, reason, count)
        self._graphs, self._early_drops = [], Counter()

    async def _on_graph(self, data: bytes) -> EventReply | None:
        try:
            name, index, count, chunk = data.split(b"|", 3)
            device = name.decode().partition(",")[2].rpartition(",")[0]
            numbers = int(index), int(count)
        except ValueError as error:
            raise BadInputError("a graph whose header does not parse") from error
        try:
            whole = self._graph_chunks.add(name, device, *numbers, chunk, len(chunk))
            if whole is not None and whole.problem is not None:
                self._drop(f"a graph that {whole.problem}")
            elif whole is not None:
                await self._read_graph(whole.about, b"".join(whole.in_order()), whole.size)
        except BadInputError as error:
            self._drop(str(error))
        return EventReply() if numbers[0] == numbers[1] - 1 else None

    async def _read_graph(self, device: str, content: bytes, size: int) -> None:
        try:
            self._graphs.append((await asyncio.to_thread(read_graph, device, content), size))
        except BaseException:
            self._shared.buffer.budget.give(size)
            raise

    async def _on_value(self, event: Event, sent: Summary.Value, size: int) -> EventReply | None:
        key, tensor = sent.node_name, sent.tensor
        split_key(key)
        device, index, count = read_metadata(sent.metadata.plugin_data.content)
        place = self._place
        if place is None:
            stamped = event.HasField("stamp")
            place = stamped_place(event.stamp) if stamped else self._raw_place(device)
            device = "" if device.startswith(RAW_OP_PREFIX) else device
        header = None
        if count > 1:
            header = TensorProto(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape)
        about = Sighting(place, key, device, _micros(event.wall_time), header)
        identity = (key, device, event.wall_time)
        value = self._values.add(identity, about, index, count, tensor, size)
        if value is not None:
            self._record(value)
        if self._worker is None or index != count - 1:
            return None
        if key in self._waits_at:
            return await self._hold(self._worker.gates[key], value)
        unexpected = key not in self._worker.on and key not in self._worker.ungated
        if unexpected and (self._resumed or key in self._worker.gates):
            self._strangers.add(key)
        return None

    async def _hold(self, gate: Gate, value: Value | None) -> EventReply:
        if gate.state != READ_WRITE or value is None:
            return EventReply()
        shown = Debug()
        await asyncio.to_thread(add_row, value, shown)
        return await gate.hold(shown.tensors[0]) if gate.state == READ_WRITE else EventReply()

    def _raw_place(self, device: str) -> Place:
        path = device.removeprefix(RAW_OP_PREFIX) if device.startswith(RAW_OP_PREFIX) else ""
        if path not in self._raw_places:
            if len(self._raw_places) >= _MOST_RAW_NAMES:
                self._raw_places.clear()
            names = read_path(path)
            self._raw_places[path] = Place(self._shared.namer.name(self._host, names), names.phase)
        return self._raw_places[path]

    def _record(self, value: Value) -> None:
        buffer, origin = self._shared.buffer, value.about.place.origin
        if value.problem is None:
            buffer.add(origin, partial(add_row, value), value.size)
            return
        buffer.drop(origin, f"a tensor that {value.problem}")
        if value.about.header is not None:
            buffer.offer(origin, partial(add_row, value), 0)

    def _drop(self, reason: str) -> None:
        place = self._place or next(iter(self._raw_places.values()), None)
        if place is None:
            self._early_drops[reason] += 1
        else:
            self._shared.buffer.drop(place.origin, reason)
