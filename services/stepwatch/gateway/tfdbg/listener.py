"""The gRPC server. It is asynchronous, since raw ops keep their streams open for ever."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.gateway.tfdbg import chunks
from stepwatch.gateway.tfdbg.allowlist import Allowlist
from stepwatch.gateway.tfdbg.buffer import Buffer
from stepwatch.gateway.tfdbg.gates import Gates
from stepwatch.gateway.tfdbg.naming import Namer, Names, peer_host
from stepwatch.gateway.tfdbg.orphans import Orphans
from stepwatch.gateway.tfdbg.sources import read_source_files, read_traceback
from stepwatch.gateway.tfdbg.stream import Shared, Stream, stamped_place
from stepwatch.settings import Settings
from stepwatch.topics.contract import Publisher
from stepwatch.wire import rpc
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.tfdbg_pb2 import CallTraceback, DebuggedSourceFiles
from stepwatch.wire.v1.watch_pb2 import WatchRequest

_SILENCE_SECONDS = 2.0
_TIDY_SECONDS = 5.0
_GRACE_SECONDS = 3.0
_DRAIN_SECONDS = 10.0
_OPTIONS = [
    ("grpc.max_receive_message_length", rpc.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    # By default a second server could share the port, and take half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", rpc.PING_MS // 2),
    # Ends the streams of machines that have vanished.
    ("grpc.keepalive_time_ms", 600_000),
]


class Listener:
    def __init__(self, settings: Settings, publisher: Publisher) -> None:
        self._keep_text = settings.debug_source_text
        self._allowlist = Allowlist(settings)
        budget, namer = chunks.Budget(settings.debug_buffer_mb << 20), Namer()
        self.buffer = Buffer(publisher, budget)
        gates = Gates(settings.debug_watches, settings.debug_hold_seconds)
        self._shared = Shared(self.buffer, namer, Orphans(namer, budget), gates)
        self._streams: set[Stream] = set()
        self.url = ""

    async def serve(self, address: str, started: "Future[Callable[[], object]]") -> None:
        """`started` gets the function that stops it."""
        server = grpc.aio.server(options=_OPTIONS, handlers=self._handlers())
        try:
            port = server.add_insecure_port(address)
        except RuntimeError:
            started.set_exception(UnavailableError(f"cannot listen on {address} for tfdbg"))
            return
        self.url = f"grpc://{address.rpartition(':')[0]}:{port}"
        await server.start()
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
        tidying = asyncio.create_task(self._tidy())
        await stop.wait()
        tidying.cancel()
        self._shared.gates.release_all()
        await server.stop(_GRACE_SECONDS)

    def _handlers(self) -> list[Any]:
        # By hand and on bytes: our messages are not in TensorFlow's package, and a message that
        # does not parse must not fail the call. A unary call is served as a stream of one, so that
        # its caller is checked before its message is read.
        unary = grpc.stream_unary_rpc_method_handler
        listener = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(self._send_events),
            "SendTracebacks": unary(self._send_tracebacks),
            "SendSourceFiles": unary(self._send_source_files),
        }
        return [
            grpc.method_handlers_generic_handler(rpc.LISTENER, listener),
            grpc.method_handlers_generic_handler(rpc.WATCHES, {"Control": unary(self._control)}),
        ]

    async def _send_events(self, _: object, call: Any) -> None:
        await self._allowlist.admit(call)
        stream = Stream(self._shared, peer_host(call.peer()))
        self._streams.add(stream)
        try:
            while (data := await self._read(call, stream)) is not grpc.aio.EOF:
                if (reply := await stream.handle(data)) is not None:
                    await call.write(reply.SerializeToString())
        finally:
            self._streams.remove(stream)
            stream.close()

    async def _read(self, call: Any, stream: Stream) -> Any:
        if not stream.may_be_waiting:
            return await call.read()
        reading = asyncio.ensure_future(call.read())
        await asyncio.wait([reading], timeout=_SILENCE_SECONDS)
        if not reading.done():
            await call.write(stream.nudge().SerializeToString())
        return await reading

    async def _send_tracebacks(self, _: object, call: Any) -> bytes:
        return await self._take(call, CallTraceback, read_traceback)

    async def _send_source_files(self, _: object, call: Any) -> bytes:
        return await self._take(call, DebuggedSourceFiles, read_source_files)

    async def _take(self, call: Any, kind: Any, read: Callable[[Any, bool], Debug]) -> bytes:
        await self._allowlist.admit(call)
        peer, data = call.peer(), await _read_only_message(call)
        try:
            message = kind.FromString(data)
            rows = await asyncio.to_thread(read, message, self._keep_text)
            if message.HasField("stamp"):
                origin = stamped_place(message.stamp).origin
            else:
                origin = self._shared.orphans.keep(peer, rows)
            self._shared.store(origin, rows)
        except (DecodeError, BadInputError):
            origin = self._shared.namer.name(peer_host(peer), Names())
            self.buffer.drop(origin, f"a {kind.__name__} that does not parse")
        return b""

    async def _control(self, _: object, call: Any) -> Any:
        await self._allowlist.admit_control(call)
        data = await _read_only_message(call)
        try:
            return self._shared.gates.control(WatchRequest.FromString(data)).SerializeToString()
        except (DecodeError, BadInputError) as error:
            await call.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            self._shared.orphans.expire()
            for stream in self._streams:
                stream.give_up_on_chunks(chunks.RETRY_SECONDS)


async def _read_only_message(call: Any) -> Any:
    if (data := await call.read()) is grpc.aio.EOF:
        await call.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call brought no message")
    return data


@contextmanager
def listening(settings: Settings, publisher: Publisher) -> Iterator[Listener]:
    """Leaving releases held jobs, lets calls end, and publishes what is buffered."""
    listener = Listener(settings, publisher)
    started: Future[Callable[[], object]] = Future()
    serve = listener.serve(settings.grpc, started)
    thread = threading.Thread(target=asyncio.run, args=(serve,), name="tfdbg", daemon=True)
    thread.start()
    try:
        stop = started.result()
        try:
            yield listener
        finally:
            stop()
            thread.join()
    finally:
        listener.buffer.close(_DRAIN_SECONDS)
