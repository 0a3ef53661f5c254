"""The `resend` command."""

import logging

from typer import Typer

from stepwatch.cli.options import Data, Kafka, Url
from stepwatch.cli.output import say
from stepwatch.client.delivery.drops import spool_drops
from stepwatch.client.delivery.shipper import Shipper
from stepwatch.client.delivery.spool import Spool
from stepwatch.client.options import read_options
from stepwatch.errors import UnavailableError
from stepwatch.wire.envelope import Sealer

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
    sealer = Sealer()
    shipper.wait(None)
    if lost := spool.take_lost():
        spool_drops(spool, sealer, lost, own=None)
        shipper.wait(None)
        spool_drops(spool, sealer, spool.take_lost(), own=None)
    shipper.stop()
    spool.close()
    if len(spool):
        raise UnavailableError(
            f"{len(spool)} envelope(s) are still in the spool: {shipper.problem}"
        )
    say(f"Sent {found} envelope(s) to {options.destination.address}.")
    if lost:
        say(f"{lost.total()} record(s) were refused or unreadable, and are counted in `drops`.")
