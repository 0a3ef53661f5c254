"""The gateway process. It never loads DuckDB."""

import logging
import threading
from contextlib import closing

from stepwatch.gateway.intake import intake_routes
from stepwatch.server.http import listen, local_url, make_app, serving
from stepwatch.settings import Settings
from stepwatch.topics.transport import Transport

log = logging.getLogger(__name__)


def run_gateway(settings: Settings, stop: threading.Event) -> None:
    transport = Transport(settings.kafka, settings.data, settings.topic_prefix)
    with (
        listen(settings.http) as listener,
        closing(transport.publisher()) as publisher,
        serving(make_app([intake_routes(publisher)], lambda: None), listener),
    ):
        log.info("gateway listening on %s", local_url(listener))
        stop.wait()
