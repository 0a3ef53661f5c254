"""The header's status, with the real consumer on a real Kafka."""

import signal
import threading
from contextlib import closing, contextmanager

from fastapi import FastAPI
from fastapi.testclient import TestClient

from stepwatch.consumer.loop import Consumer
from stepwatch.queries.guard import Limits
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard import pages
from stepwatch.web.dashboard.routes import dashboard_routes
from tests.support.empty_store import ensure_store
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.programs import wait_until


@contextmanager
def consuming(consumer):
    stop = threading.Event()
    thread = threading.Thread(target=consumer.run, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_header_follows_a_backlog_and_a_paused_broker(kafka_site, broker, monkeypatch):
    # Above the five seconds between a healthy consumer's looks at the topics.
    monkeypatch.setattr(pages, "BEHIND_SECONDS", 6)
    with (
        closing(Pipeline(ensure_store(kafka_site.data), kafka_site.transport)) as pipeline,
        closing(pipeline.transport.reader()) as reader,
    ):
        pipeline.publisher.publish([seal_steps(pipeline.sealer, [make_step(n)]) for n in range(30)])
        consumer, app = Consumer(reader, pipeline.store), FastAPI()

        def report():
            return Ingest(*consumer.measure_lag(), consumer.problem)

        app.include_router(dashboard_routes(pages.Pages(pipeline.store, Limits(60, 10), report)))
        client = TestClient(app)

        def wait_for_header(words):
            wait_until(lambda: words in client.get("/ingest").text, 90)

        # No commit can begin while this is held.
        pipeline.store.kinds_lock.acquire()
        with consuming(consumer):
            try:
                wait_for_header("behind, with 30 messages waiting")
                assert "up to date" not in client.get("/alerts").text
            finally:
                pipeline.store.kinds_lock.release()
            wait_for_header("Ingest is up to date")
            assert pipeline.value("SELECT count(*) FROM steps") == 30

            broker.process.send_signal(signal.SIGSTOP)
            try:
                wait_for_header("behind</span>")
            finally:
                broker.process.send_signal(signal.SIGCONT)
            wait_for_header("Ingest is up to date")
