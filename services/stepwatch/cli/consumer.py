"""The `consumer` command."""

from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Http, Kafka
from stepwatch.http.exposure import check_http
from stepwatch.server.process import start_logging, stop_on_signals
from stepwatch.settings import load

commands = Typer()


@commands.command()
def consumer(
    drain: Annotated[bool, Option("--drain", help="Catch up, run what is due, and exit.")] = False,
    data: Data = None,
    kafka: Kafka = None,
    http: Http = None,
) -> None:
    """Run the one process that holds the store: consumer, scheduled jobs and query API."""
    settings = load(data=data, kafka=kafka, http=http)
    start_logging()
    if drain:
        from stepwatch.access.connect import connect

        with connect(settings.model_copy(update={"url": None, "data": settings.data})) as access:
            access.drain()
        return
    check_http(settings)
    stop = stop_on_signals()
    from stepwatch.http.app import listen
    from stepwatch.server.consumer import run_consumer

    with listen(settings.http) as listener:
        run_consumer(settings, listener, stop)
