"""A batch of messages as a table of envelopes, without a Python call for each."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zstandard

from stepwatch.consumer.flatten.nested import Ints, decoder_of
from stepwatch.errors import BadInputError
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.envelope_pb2 import COMPRESSION_ZSTD, Envelope

_SMALL_BYTES = 16 << 10
_HEADER_BYTES = 10


def parse_all(values: Sequence[bytes]) -> tuple[pa.Table, dict[int, str]]:
    """A row for each value, and the reasons for those that `wire.parse` refuses, which are blank.

    Any doubt sends the batch through `wire.parse`, so that it alone says what is wrong.
    """
    with suppress(ValueError):
        if _are_sound(table := _decode(values)):
            return table, {}
    rewritten, reasons = [], {}
    for row, value in enumerate(values):
        try:
            envelope = wire.parse(value)
        except BadInputError as error:
            envelope, reasons[row] = Envelope(), str(error)
        envelope.DiscardUnknownFields()
        rewritten.append(envelope.SerializeToString())
    return _decode(rewritten), reasons


def _decode(values: Sequence[bytes]) -> pa.Table:
    return pa.table(decoder_of(Envelope)(list(values)))


def _are_sound(table: pa.Table) -> bool:
    def within(column: pa.ChunkedArray, least: int, most: int) -> bool:
        numbers = column.to_numpy()
        return bool(least <= int(numbers.min()) and int(numbers.max()) <= most)

    return (
        within(table["version"], wire.VERSION, wire.VERSION)
        and within(table["topic"], min(wire.TOPIC_SUFFIXES), max(wire.TOPIC_SUFFIXES))
        and within(table["sequence"], 1, (1 << 63) - 1)
        and within(table["part_count"], 0, 0)
        and within(table["part_index"], 0, 0)
        and all(
            within(pc.utf8_length(table[name]), 1, wire.MAX_NAME_CHARACTERS)
            for name in ("producer_id", "job", "run", "worker")
        )
    )


def measure_small(envelopes: pa.Table) -> Ints:
    """The declared size of each payload that `open_small` can take, and 0 for the others.

    Those are one whole Zstandard frame (RFC 8878) of one segment and one block. The frame must end
    with the payload, since opening many at once passes over whatever follows it.
    Opening a fleet's payloads one by one would cost ingest over a quarter more CPU.
    """
    frames = envelopes["payload"].combine_chunks()
    lengths = pc.binary_length(frames).to_numpy()
    padded = pc.binary_join_element_wise(
        pc.binary_slice(frames, 0, _HEADER_BYTES), bytes(_HEADER_BYTES), b""
    )
    heads = pc.binary_slice(padded, 0, _HEADER_BYTES).buffers()[2]
    head = np.frombuffer(heads, np.uint8, len(frames) * _HEADER_BYTES).reshape(len(frames), -1)
    flags, a, b, c, d, e = head[:, 4:].T.astype(np.int64)
    has_long_size, checksum_bytes = flags >> 6, flags & 4
    size = np.where(has_long_size, 256 + (a | b << 8), a)
    block = np.where(has_long_size, c | d << 8 | e << 16, b | c << 8 | d << 16)
    is_small = (
        (envelopes["compression"].to_numpy() == COMPRESSION_ZSTD)
        & (envelopes["part_count"].to_numpy() <= 1)
        & (head[:, :4] == np.frombuffer(zstandard.FRAME_HEADER, np.uint8)).all(axis=1)
        & (flags & ~0x44 == 0x20)
        & (size <= _SMALL_BYTES)
        # The last block, and not a run of one byte, whose size field means something else.
        & (block & 3 == 1)
        & (lengths == 9 + has_long_size + (block >> 3) + checksum_bytes)
    )
    return np.where(is_small, size, 0)


def open_small(frames: pa.ChunkedArray) -> list[bytes] | None:
    """All in one call, or None if any is damaged."""
    if len(frames) and "multi_decompress_to_buffer" in zstandard.backend_features:
        with suppress(zstandard.ZstdError):
            opened = zstandard.ZstdDecompressor().multi_decompress_to_buffer(
                frames.to_numpy().tolist()
            )
            return [opened[index].tobytes() for index in range(len(frames))]
    return None
