"""The `gateway` command."""

from typer import Typer

from stepwatch.cli.options import Data, Grpc, Http, Kafka
from stepwatch.http.exposure import check_grpc, check_http
from stepwatch.server.process import start_logging, stop_on_signals
from stepwatch.settings import load

commands = Typer()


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
