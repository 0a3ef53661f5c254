"""The process that holds the store: consumer, scheduled jobs and web, with intake beside them."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime

from stepwatch.alerts.notify.outbox import check_receivers
from stepwatch.consumer.loop import Consumer
from stepwatch.consumer.shard_reader import ShardReader, open_reader
from stepwatch.gateway.intake import intake_routes
from stepwatch.http.app import local_url, make_app, serving
from stepwatch.http.metrics import make_registry, metrics_routes
from stepwatch.http.tokens import Tokens
from stepwatch.queries.guard import Limits
from stepwatch.server.fleet import join_fleet
from stepwatch.server.process import allow_many_files
from stepwatch.server.schedule import Schedule
from stepwatch.settings import Settings
from stepwatch.store.database import Store
from stepwatch.store.folder import FolderLock
from stepwatch.topics.contract import Reader
from stepwatch.topics.transport import Transport
from stepwatch.web.api.alerts import alert_routes
from stepwatch.web.api.maintenance import maintenance_routes
from stepwatch.web.api.metrics import StatusCollector
from stepwatch.web.api.progress import progress_routes
from stepwatch.web.api.query import query_routes
from stepwatch.web.api.replay import replay_routes
from stepwatch.web.api.status import Ingest, Running, Sharding, Status, collect_status
from stepwatch.web.api.status_routes import status_routes
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes

log = logging.getLogger(__name__)


def _report_sharding(reader: Reader) -> Sharding | None:
    if not isinstance(reader, ShardReader):
        return None
    return Sharding(reader.shards, reader.passed_on.total(), reader.describe_wait())


def run_consumer(
    settings: Settings,
    listener: socket.socket,
    stop: threading.Event,
    on_ready: Callable[[], object] = lambda: None,
    front_url: str | None = None,
) -> None:
    """`front_url` is that of the process that takes users' requests and passes them here."""
    allow_many_files()
    url = front_url or local_url(listener)
    transport = Transport.of(settings)
    check_receivers(settings.alerts.notify)
    public_url = settings.public_url
    settings = settings.model_copy(update={"public_url": public_url or url})
    with ExitStack() as stack:
        lock = stack.enter_context(FolderLock(settings.data))
        lock.acquire()
        store = stack.enter_context(closing(Store(settings.data, settings.store_memory_mb)))
        publisher = stack.enter_context(closing(transport.publisher()))
        reader = stack.enter_context(open_reader(transport, store))
        consumer = Consumer(
            reader, store, settings.lost_seconds, settings.debug_source_text, settings.shards
        )
        schedule = Schedule(store, settings)
        schedule.lake.follow_setting()
        limits = Limits.of(settings)

        def report_ingest() -> Ingest:
            return Ingest(*consumer.measure_lag(), consumer.problem)

        started_at = datetime.now(UTC)

        def report_status() -> Status:
            running = Running(
                *(started_at, report_ingest(), schedule.report()),
                *(schedule.lake.report(), _report_sharding(reader)),
            )
            return collect_status(store, running, settings.metrics_jobs, datetime.now(UTC))

        registry = make_registry()
        registry.register(StatusCollector(report_status))
        tokens = Tokens(settings)
        fleet, fleet_routers = join_fleet(settings, store, report_ingest)
        signing_in = tokens if tokens.required else None
        routers = [
            *fleet_routers,
            # Behind a front, which counts for itself, these only complete /openapi.json.
            intake_routes(publisher, make_registry() if front_url else registry, settings),
            metrics_routes(registry),
            status_routes(report_status),
            query_routes(store, limits),
            alert_routes(store, settings.alerts),
            progress_routes(consumer, store, schedule, reader, settings),
            maintenance_routes(store, schedule),
            replay_routes(store, publisher),
            dashboard_routes(
                Pages(store, limits, report_ingest, signing_in, public_url, fleet=fleet)
            ),
        ]
        app = make_app(settings, routers, lambda: consumer.problem or schedule.problem)
        # The socket already queues requests, so nobody who is answered can find these two undone.
        lock.announce(url)
        on_ready()
        proxy = listener.getsockname()[0] if front_url else None
        stack.enter_context(serving(app, listener, proxy))
        if fleet:
            stack.enter_context(fleet.running())
        stack.enter_context(schedule.running())
        stack.callback(lock.withdraw)
        log.info("listening on %s, with the store in %s", url, settings.data)
        consumer.run(stop)
