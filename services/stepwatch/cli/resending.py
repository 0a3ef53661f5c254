"""The `resend` command."""

import logging

from typer import Typer

from stepwatch.cli.options import Data, Kafka, Url
from stepwatch.cli.output import say
from stepwatch.client.options import read_options
from stepwatch.client.shipper import Shipper
from stepwatch.client.spool import Spool
from stepwatch.errors import UnavailableError

commands = Typer()


@commands.command()
def resend(data: Data = None, url: Url = None, kafka: Kafka = None) -> None:
    """Send what jobs that have ended left in this machine's spool for that destination."""
    logging.getLogger("stepwatch").setLevel(logging.ERROR)
    options = read_options(data=data, url=url, kafka=kafka)
    spool = Spool(options.spool, options.destination, most_bytes=1 << 62)
    spool.open()
    spool.adopt()
    found = len(spool)
    shipper = Shipper(spool, options.destination)
    shipper.close(None)
    spool.close()
    if len(spool):
        raise UnavailableError(
            f"{len(spool)} envelope(s) are still in the spool: {shipper.problem}"
        )
    say(f"Sent {found} envelope(s) to {options.destination.address}.")
