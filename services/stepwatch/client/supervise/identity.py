"""What a heartbeat says of a process that has no run of its own to say it."""

import socket
import time

from stepwatch.client.options import Options, as_name
from stepwatch.wire.v1.payload_pb2 import Heartbeat


def identify(pid: int, options: Options) -> Heartbeat:
    return Heartbeat(
        tags=options.tags,
        host=as_name(socket.gethostname()),
        pid=pid,
        started_at_micros=time.time_ns() // 1000,
    )
