"""A listener inside the job, which stamps tfdbg's messages with the run and passes them on.

Some of TensorFlow's senders can carry no name at all, and none knows the run's steps. When the
gateway is away TensorFlow would block for 15 minutes, so the relay then answers for it.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from stepwatch.client.steps import StepNumbering
from stepwatch.wire import rpc
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.tfdbg_pb2 import Event, Stamp

_CALL_SECONDS = 60
_QUEUED_EVENTS = 16
_RECONNECT_SECONDS = 1
_QUIET_SECONDS = 0.1
_OPTIONS = [
    *rpc.ANY_SIZE,
    ("grpc.keepalive_time_ms", rpc.PING_MS),
    ("grpc.keepalive_timeout_ms", rpc.PING_MS),
    ("grpc.http2.ping_timeout_ms", rpc.PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, this is how long an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", rpc.PING_MS),
    ("grpc.max_reconnect_backoff_ms", 10_000),
]

Replies = queue.SimpleQueue[bytes | None]


def stamp_at(origin: Origin, numbering: StepNumbering, micros: float) -> Stamp:
    step = numbering.find_running_at(micros)
    names = {"job": origin.job, "run": origin.run, "worker": origin.worker}
    return Stamp(**names, step=step.message() if step else None)


class _DaemonThreads(Executor):
    """A pool's threads are joined at exit, and a raw op's stream never ends."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        _start(lambda: future.set_result(work(*args, **kwargs)))
        return future


def _start(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="stepwatch-relay", daemon=True)
    thread.start()
    return thread


class _Upstream:
    """One call to the gateway."""

    def __init__(
        self, send_events: Any, replies: Replies, on_failure: Callable[[], object]
    ) -> None:
        self._opened_at = time.monotonic()
        self.open = True
        self._events: queue.Queue[bytes | None] = queue.Queue(_QUEUED_EVENTS)
        call = send_events(iter(self._events.get, None))
        self._reader = _start(lambda: self._pass_replies(call, replies, on_failure))

    def _pass_replies(self, call: Any, replies: Replies, on_failure: Callable[[], object]) -> None:
        try:
            for reply in call:
                replies.put(reply)
        except grpc.RpcError:
            self.open = False
            on_failure()
            # The job may be waiting for one.
            replies.put(b"")
            with suppress(queue.Full):
                self._events.put_nowait(None)

    def send(self, data: bytes | None) -> bool:
        while self.open:
            with suppress(queue.Full):
                self._events.put(data, timeout=_QUIET_SECONDS)
                return True
        return False

    def finish(self) -> None:
        self.send(None)
        self.open = False
        self._reader.join()

    def is_spent(self) -> bool:
        return not self.open and time.monotonic() > self._opened_at + _RECONNECT_SECONDS


class Relay:
    def __init__(
        self,
        gateway: str,
        stamp_at: Callable[[float], Stamp],
        on_drop: Callable[[], object],
        token: str | None = None,
    ) -> None:
        self._credentials = rpc.credentials(token)
        self._stamp_at = stamp_at
        self._on_drop = on_drop
        self._channel = grpc.insecure_channel(gateway, _OPTIONS)
        self._upstreams: set[_Upstream] = set()
        self._active_at = 0.0
        handlers = {"SendEvents": grpc.stream_stream_rpc_method_handler(self._send_events)}
        for name in ("SendTracebacks", "SendSourceFiles"):
            handlers[name] = grpc.unary_unary_rpc_method_handler(partial(self._pass_on, name))
        service = grpc.method_handlers_generic_handler(rpc.LISTENER, handlers)
        self._server = grpc.server(_DaemonThreads(), [service], options=rpc.ANY_SIZE)
        self.url = f"grpc://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def flush(self, seconds: float) -> None:
        """End the raw ops' calls, so that the gateway has all they sent. The relay stays up."""
        deadline = time.monotonic() + seconds
        self._active_at = time.monotonic()
        while time.monotonic() < min(self._active_at + _QUIET_SECONDS, deadline):
            time.sleep(_QUIET_SECONDS / 4)
        for finishing in [_start(upstream.finish) for upstream in self._upstreams.copy()]:
            finishing.join(max(deadline - time.monotonic(), 0))

    def _stamped(self, data: bytes, wall_time: float) -> bytes:
        # Joining protobuf messages merges them, and all three have the stamp in one field.
        return data + Event(stamp=self._stamp_at(wall_time)).SerializeToString()

    def _pass_on(self, name: str, data: bytes, _: object) -> bytes:
        try:
            call = self._channel.unary_unary(f"/{rpc.LISTENER}/{name}")
            call(self._stamped(data, 0), timeout=_CALL_SECONDS, metadata=self._credentials)
        except grpc.RpcError:
            self._on_drop()
        return b""

    def _send_events(self, events: Iterator[bytes], _: object) -> Iterator[bytes]:
        replies: Replies = queue.SimpleQueue()
        _start(lambda: self._pump(events, replies))
        return iter(replies.get, None)

    def _connect(self, replies: Replies) -> _Upstream:
        send_events = self._channel.stream_stream(f"/{rpc.LISTENER}/SendEvents")
        upstream = _Upstream(
            partial(send_events, metadata=self._credentials), replies, self._on_drop
        )
        self._upstreams.add(upstream)
        return upstream

    def _pump(self, events: Iterator[bytes], replies: Replies) -> None:
        upstream = None
        in_session = False
        try:
            for data in events:
                self._active_at = time.monotonic()
                event = Event.FromString(data)
                in_session = in_session or not event.HasField("summary")
                if upstream and not in_session and upstream.is_spent():
                    self._upstreams.discard(upstream)
                    upstream = None
                # Raw ops never read a reply, so theirs go nowhere.
                upstream = upstream or self._connect(replies if in_session else queue.SimpleQueue())
                if not upstream.send(self._stamped(data, event.wall_time)):
                    self._on_drop()
                    if in_session:
                        replies.put(b"")
        except grpc.RpcError:
            pass  # TensorFlow went away.
        finally:
            if upstream:
                upstream.finish()
                self._upstreams.discard(upstream)
            replies.put(None)
