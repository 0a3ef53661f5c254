"""How a busy server asks for fewer requests, and how a client puts several envelopes in one."""

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.wire.envelope import check
from stepwatch.wire.v1.envelope_pb2 import Envelope, Envelopes

PAUSE_HEADER = "Stepwatch-Pause-Seconds"
LONGEST_PAUSE_SECONDS = 10
BATCH_TYPE = "application/vnd.stepwatch.envelopes"
MOST_BATCH_BYTES = 256 << 10


def parse_batch(data: bytes) -> list[Envelope]:
    """Checks everything but the payloads."""
    if len(data) > MOST_BATCH_BYTES:
        raise BadInputError(
            f"a request with several envelopes is at most {MOST_BATCH_BYTES:,} bytes"
        )
    try:
        envelopes = Envelopes.FromString(data).envelopes
    except DecodeError as error:
        raise BadInputError("not a protobuf Envelopes") from error
    if not envelopes:
        raise BadInputError("the request holds no envelope")
    return [check(envelope) for envelope in envelopes]
