"""The `demo` command."""

from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Grpc, Http, Kafka
from stepwatch.http.exposure import check_grpc, check_http
from stepwatch.server.process import stop_on_signals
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
