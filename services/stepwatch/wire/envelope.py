"""Sealing a payload into an envelope, cutting it into parts, and opening it again."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.wire.v1 import envelope_pb2
from stepwatch.wire.v1.envelope_pb2 import COMPRESSION_NONE, COMPRESSION_ZSTD, Envelope, Topic
from stepwatch.wire.v1.payload_pb2 import Payload

try:
    import zstandard
except ImportError:
    # `stepwatch run` lends the client to other versions of Python, which cannot load our build.
    _CAN_COMPRESS = False
else:
    _CAN_COMPRESS = True

VERSION = 1
MAX_NAME_CHARACTERS = 256
MAX_PAYLOAD_BYTES = 128 << 20
# Compression can add a little, and the names add more.
MAX_ENVELOPE_BYTES = MAX_PAYLOAD_BYTES + (1 << 20)
# Leaves room for names and Kafka's framing under a broker's default limit of 1 MiB.
PART_BYTES = 900_000
MAX_PARTS = MAX_ENVELOPE_BYTES // PART_BYTES + 1
_MOST_RUNS = 100_000

TOPIC_SUFFIXES = {
    envelope_pb2.TOPIC_STEPS: "steps",
    envelope_pb2.TOPIC_STEP_STATS: "step-stats",
    envelope_pb2.TOPIC_DEBUG_EVENTS: "debug-events",
    envelope_pb2.TOPIC_OPERATIONS: "operations",
}


@dataclass(frozen=True, slots=True)
class Origin:
    job: str
    run: str
    worker: str = "0"

    def __post_init__(self) -> None:
        check_name("job", self.job)
        check_name("run", self.run)
        check_name("worker", self.worker)


def check_name(what: str, name: str) -> None:
    if not name:
        raise BadInputError(f"the {what} name is empty")
    if len(name) > MAX_NAME_CHARACTERS:
        raise BadInputError(f"the {what} name is longer than {MAX_NAME_CHARACTERS} characters")
    if not name.isascii() and name.encode(errors="replace").decode() != name:
        raise BadInputError(f"the {what} name is not valid Unicode")


class _Codecs(threading.local):
    """Zstandard contexts are slow to make, and not safe to share between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


if _CAN_COMPRESS:
    _codecs = _Codecs()


class Sealer:
    """Numbers envelopes, with a producer id for each run. A forked child must make its own.

    A shard gets whole runs, so it sees no holes in the numbers, and keeps one range for each id.
    """

    def __init__(self) -> None:
        self._producers: dict[tuple[str, str], tuple[str, Iterator[int]]] = {}

    def _find_producer(self, origin: Origin) -> tuple[str, Iterator[int]]:
        """Takes no lock, since a signal handler may seal too. A new id is always safe."""
        key = origin.job, origin.run
        if producer := self._producers.get(key):
            return producer
        if len(self._producers) >= _MOST_RUNS:
            self._producers.clear()
        return self._producers.setdefault(key, (os.urandom(12).hex(), itertools.count(1)))

    def seal(self, origin: Origin, topic: Topic, payload: Payload) -> Envelope:
        content = payload.SerializeToString()
        if len(content) > MAX_PAYLOAD_BYTES:
            raise BadInputError(
                f"{len(content):,} bytes is over the limit of {MAX_PAYLOAD_BYTES >> 20} MiB a step"
            )
        producer_id, sequences = self._find_producer(origin)
        return Envelope(
            version=VERSION,
            topic=topic,
            producer_id=producer_id,
            sequence=next(sequences),
            job=origin.job,
            run=origin.run,
            worker=origin.worker,
            compression=COMPRESSION_ZSTD if _CAN_COMPRESS else COMPRESSION_NONE,
            payload=_codecs.compressor.compress(content) if _CAN_COMPRESS else content,
        )


def parse(data: bytes) -> Envelope:
    """Checks everything but the payload."""
    try:
        envelope = Envelope.FromString(data)
    except DecodeError as error:
        raise BadInputError("not a protobuf Envelope") from error
    return check(envelope)


def check(envelope: Envelope) -> Envelope:
    if envelope.version != VERSION:
        raise BadInputError(f"envelope version {envelope.version}; this release reads {VERSION}")
    if envelope.topic not in TOPIC_SUFFIXES:
        raise BadInputError(f"the envelope names no known topic ({envelope.topic})")
    if not 0 < envelope.sequence < 1 << 63:
        raise BadInputError("the envelope's sequence must be from 1 to 2^63 - 1")
    if envelope.part_count > MAX_PARTS or envelope.part_index >= max(envelope.part_count, 1):
        raise BadInputError(f"part {envelope.part_index} of {envelope.part_count} is impossible")
    names = (envelope.producer_id, envelope.job, envelope.run, envelope.worker)
    # Protobuf has checked that they are Unicode, and this runs for every message.
    if not all(names) or len("".join(names)) > MAX_NAME_CHARACTERS:
        for what, name in zip(("producer", "job", "run", "worker"), names, strict=True):
            check_name(what, name)
    return envelope


def split(envelope: Envelope) -> list[bytes]:
    """The topic messages that carry an envelope. The same envelope always gives the same parts."""
    payload = envelope.payload
    if len(payload) <= PART_BYTES or envelope.part_count > 1:
        return [envelope.SerializeToString()]
    part = Envelope()
    part.CopyFrom(envelope)
    starts = range(0, len(payload), PART_BYTES)
    part.part_count = len(starts)
    messages = []
    for index, start in enumerate(starts):
        part.part_index = index
        part.payload = payload[start : start + PART_BYTES]
        messages.append(part.SerializeToString())
    return messages


def join(parts: list[Envelope]) -> Envelope:
    """The whole envelope, from all its parts in order."""
    whole = Envelope()
    whole.CopyFrom(parts[0])
    whole.part_count = 0
    whole.payload = b"".join(part.payload for part in parts)
    return whole


def open_payload(envelope: Envelope) -> bytes:
    """The serialized Payload. Never allocates more than the limit, whatever the frame claims."""
    data = envelope.payload
    if envelope.compression == COMPRESSION_NONE:
        _check_size(len(data))
        return data
    if envelope.compression != COMPRESSION_ZSTD or not _CAN_COMPRESS:
        raise BadInputError(f"unknown compression ({envelope.compression})")
    try:
        _check_size(zstandard.frame_content_size(data))
        return _codecs.decompressor.decompress(
            data, max_output_size=MAX_PAYLOAD_BYTES, allow_extra_data=False
        )
    except zstandard.ZstdError as error:
        raise BadInputError(f"the payload does not decompress: {error}") from error


def check_declared_size(envelope: Envelope) -> None:
    """Reads the frame's header alone. `open_payload` catches one that is broken, mute or lying."""
    if envelope.compression == COMPRESSION_NONE:
        _check_size(len(envelope.payload))
    elif envelope.compression == COMPRESSION_ZSTD:
        with suppress(zstandard.ZstdError):
            size = zstandard.get_frame_parameters(envelope.payload).content_size
            if size != zstandard.CONTENTSIZE_UNKNOWN:
                _check_size(size)


def _check_size(size: int) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise BadInputError(f"the payload is over the limit of {MAX_PAYLOAD_BYTES >> 20} MiB")
