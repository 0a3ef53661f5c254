"""The gateway's side. It never shares a process with DuckDB, so the store can stall or restart."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import closing

from stepwatch.gateway.counters import BufferCollector
from stepwatch.gateway.intake import intake_routes
from stepwatch.gateway.readiness import WatchedPublisher
from stepwatch.http.app import listen, local_url, make_app, serving
from stepwatch.http.metrics import make_registry, metrics_routes
from stepwatch.server.supervisor import supervise
from stepwatch.settings import Settings
from stepwatch.topics.contract import Publisher
from stepwatch.topics.transport import Transport
from stepwatch.wire.rpc import quiet_grpc

quiet_grpc()

from stepwatch.gateway.tfdbg.listener import listening  # noqa: E402

log = logging.getLogger(__name__)


def run_gateway(settings: Settings, stop: threading.Event) -> None:
    def probe() -> None:
        with closing(Transport.of(settings).reader()) as reader:
            reader.extents()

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
    """The tfdbg listener in this process, and the rest in a supervised child."""
    with closing(_open_publisher(settings)) as publisher, listening(settings, publisher) as tfdbg:

        def announce() -> None:
            log.info("listening for tfdbg on %s", tfdbg.url)
            on_ready()

        supervise(settings, listener, stop, announce)


def _open_publisher(settings: Settings) -> Publisher:
    # gRPC does not say why it cannot bind, so ask the system first.
    listen(settings.grpc).close()
    return Transport.of(settings).publisher()
