"""The gateway's side. It never shares a process with DuckDB, so the store can stall or restart."""

import gc
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from prometheus_client import CollectorRegistry, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwatch.gateway.counters import BufferCollector
from stepwatch.gateway.intake import intake_routes
from stepwatch.gateway.readiness import WatchedPublisher
from stepwatch.http.app import listen, local_url, make_app, make_front, serving
from stepwatch.http.metrics import make_registry, metrics_routes
from stepwatch.http.proxy import Proxy, appending
from stepwatch.server.process import allow_many_files
from stepwatch.server.supervisor import be_consumer, run_child, supervise
from stepwatch.settings import Settings
from stepwatch.topics.contract import BatchPublisher
from stepwatch.topics.transport import Transport
from stepwatch.wire.rpc import quiet_grpc

quiet_grpc()

from stepwatch.gateway.tfdbg.listener import listening  # noqa: E402

log = logging.getLogger(__name__)

# Waiting requests hold thousands of objects, and free them without the collector. At its default
# of 700 new objects, it spent a fifth of intake's time scanning them.
_COLLECT_AFTER_OBJECTS = 20_000


def run_gateway(settings: Settings, stop: threading.Event) -> None:
    def probe() -> None:
        with closing(Transport.of(settings).reader()) as reader:
            reader.extents()

    _prepare_for_fleet()
    with (
        listen(settings.http) as listener,
        closing(WatchedPublisher(_open_publisher(settings), probe)) as publisher,
        listening(settings, publisher) as tfdbg,
    ):
        registry = make_registry()
        registry.register(BufferCollector(tfdbg.buffer, settings.debug_buffer_mb << 20))
        routers = [intake_routes(publisher, registry, settings), metrics_routes(registry)]
        app = make_app(
            settings, routers, lambda: publisher.problem or tfdbg.buffer.problem, lone_gateway=True
        )
        with serving(app, listener):
            log.info("gateway listening on %s, and for tfdbg on %s", local_url(listener), tfdbg.url)
            stop.wait()


def run_everything(
    settings: Settings,
    listener: socket.socket,
    stop: threading.Event,
    on_ready: Callable[[], object] = lambda: None,
) -> None:
    """Intake and the tfdbg listener in this process, and the rest in a supervised child.

    Other requests are passed to the child on a loopback port, and wait there while it restarts.
    """
    _prepare_for_fleet()
    with ExitStack() as stack:
        publisher = stack.enter_context(closing(_open_publisher(settings)))
        tfdbg = stack.enter_context(listening(settings, publisher))
        registry = CollectorRegistry()
        registry.register(BufferCollector(tfdbg.buffer, settings.debug_buffer_mb << 20))
        front = stack.enter_context(ExitStack())
        # It closes before the front does, so that no request waits for a child that has stopped.
        inner = stack.enter_context(listen("127.0.0.1:0"))
        consumer = _with_metrics(Proxy(inner.getsockname(), "the consumer"), registry)
        app = make_front(settings, intake_routes(publisher, registry, settings), consumer)

        def open_front() -> None:
            front.enter_context(serving(app, listener))
            log.info("listening for tfdbg on %s", tfdbg.url)
            on_ready()

        work = partial(be_consumer, settings, inner, local_url(listener))
        supervise(partial(run_child, work), stop, open_front)


def _with_metrics(consumer: Proxy, registry: CollectorRegistry) -> ASGIApp:
    """`/metrics` has the consumer's figures, and then this process's."""

    async def pass_on(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/metrics":
            send = appending(send, partial(generate_latest, registry))
        await consumer(scope, receive, send)

    return pass_on


def _prepare_for_fleet() -> None:
    allow_many_files()
    gc.set_threshold(_COLLECT_AFTER_OBJECTS)


def _open_publisher(settings: Settings) -> BatchPublisher:
    # gRPC does not say why it cannot bind, so ask the system first.
    listen(settings.grpc).close()
    return Transport.of(settings).publisher()
