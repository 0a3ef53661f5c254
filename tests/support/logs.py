"""Memory logs with no steps, published as `import` publishes them."""

from stepwatch.importers.files import Piece
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.steps import make_payloads
from stepwatch.wire.times import YEAR_2000_MICROS
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN

MIB = 2**20
ORIGINS = {"dated": 1_768_471_200_000_000, "elapsed": YEAR_2000_MICROS, "none": None}


def make_log(mibs, clock="elapsed", apart=1.0, limit_mib=None, run="run", worker="0"):
    origin, limit = ORIGINS[clock], limit_mib and limit_mib * MIB
    readings = (
        Reading(
            *(n, "job", run, worker, PHASE_TRAIN, None, origin and origin + round(n * apart * 1e6)),
            *("cuda:0", round(mib * MIB), None, limit, None, None, None),
        )
        for n, mib in enumerate(mibs)
    )
    return [Piece(origin, TOPIC_STEPS, payload) for origin, payload in make_payloads(readings)]


def send_log(pipeline, pieces):
    pipeline.send(*(pipeline.sealer.seal(p.origin, p.topic, p.payload) for p in pieces))
