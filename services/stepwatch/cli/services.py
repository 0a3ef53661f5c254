"""The commands that keep running."""

from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Grpc, Http, Kafka
from stepwatch.server.exposure import check_grpc, check_http
from stepwatch.server.process import start_logging, stop_on_signals
from stepwatch.settings import load

commands = Typer()


@commands.command()
def demo(
    seconds: Annotated[int, Option(min=0, help="How long to run; 0 is until Ctrl-C.")] = 40,
    data: Data = None,
    kafka: Kafka = None,
    http: Http = None,
    grpc: Grpc = None,
) -> None:
    """Run everything, fed by a small real fleet in which one worker leaks."""
    stop = stop_on_signals()
    from stepwatch.demo.show import run_demo

    settings = load(data=data, kafka=kafka, http=http, grpc=grpc)
    check_http(settings)
    check_grpc(settings)
    run_demo(settings, seconds, stop)


@commands.command()
def serve(data: Data = None, kafka: Kafka = None, http: Http = None, grpc: Grpc = None) -> None:
    """Run and supervise the gateway, the consumer, the scheduled jobs and the query API."""
    stop = stop_on_signals()
    from stepwatch.server.gateway import run_everything
    from stepwatch.server.http import listen

    settings = load(data=data, kafka=kafka, http=http, grpc=grpc)
    check_http(settings)
    check_grpc(settings)
    start_logging()
    with listen(settings.http) as listener:
        run_everything(settings, listener, stop)


@commands.command()
def gateway(data: Data = None, kafka: Kafka = None, http: Http = None, grpc: Grpc = None) -> None:
    """Run intake and the tfdbg listener alone. With Kafka, run as many as you need."""
    stop = stop_on_signals()
    from stepwatch.server.gateway import run_gateway

    settings = load(data=data, kafka=kafka, http=http, grpc=grpc)
    check_http(settings, lone_gateway=True)
    check_grpc(settings)
    start_logging()
    run_gateway(settings, stop)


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
        from stepwatch.server.access import connect

        with connect(settings.model_copy(update={"url": None, "data": settings.data})) as access:
            access.drain()
        return
    check_http(settings)
    stop = stop_on_signals()
    from stepwatch.server.consumer import run_consumer
    from stepwatch.server.http import listen

    with listen(settings.http) as listener:
        run_consumer(settings, listener, stop)
