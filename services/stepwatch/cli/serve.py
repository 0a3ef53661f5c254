"""The `serve` command."""

from typer import Typer

from stepwatch.cli.options import Data, Grpc, Http, Kafka
from stepwatch.http.exposure import check_grpc, check_http
from stepwatch.server.process import start_logging, stop_on_signals
from stepwatch.settings import load

commands = Typer()


@commands.command()
def serve(data: Data = None, kafka: Kafka = None, http: Http = None, grpc: Grpc = None) -> None:
    """Run and supervise the gateway, the consumer, the scheduled jobs and the query API."""
    stop = stop_on_signals()
    from stepwatch.http.app import listen
    from stepwatch.server.gateway import run_everything

    settings = load(data=data, kafka=kafka, http=http, grpc=grpc)
    check_http(settings)
    check_grpc(settings)
    start_logging()
    with listen(settings.http) as listener:
        run_everything(settings, listener, stop)
