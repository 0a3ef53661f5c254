import random

import pytest
import zstandard

from stepwatch.errors import BadInputError
from stepwatch.wire import envelope as wire
from stepwatch.wire.ids import derived_id
from stepwatch.wire.phase import NAMES, parse_phase
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.pipeline import make_step, seal_steps


@pytest.fixture
def envelope():
    return seal_steps(wire.Sealer(), [make_step(7)])


def test_round_trip(envelope):
    [message] = wire.split(envelope)
    assert Payload.FromString(wire.open_payload(wire.parse(message))).steps[0].number == 7


def test_parts_fit_a_default_broker_and_join_again(envelope):
    envelope.payload = random.Random(1).randbytes(2 * wire.PART_BYTES + 1)
    envelope.job = envelope.run = envelope.worker = "\U0001f600" * wire.MAX_NAME_CHARACTERS
    messages = wire.split(envelope)
    assert len(messages) == 3
    assert max(map(len, messages)) < 1_000_000
    assert wire.join([wire.parse(message) for message in messages]) == envelope


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("version", 2, "version 2"),
        ("topic", 99, "no known topic"),
        ("sequence", 0, "sequence"),
        ("sequence", 1 << 63, "sequence"),
        ("producer_id", "", "producer name is empty"),
        ("job", "", "job name is empty"),
        ("run", "x" * 257, "longer than 256"),
        ("part_index", 1, "impossible"),
        ("part_count", 10_000, "impossible"),
    ],
)
def test_bad_header_is_refused(envelope, field, value, reason):
    setattr(envelope, field, value)
    with pytest.raises(BadInputError, match=reason):
        wire.parse(envelope.SerializeToString())


@pytest.mark.parametrize("declares_size", [True, False])
def test_payload_that_inflates_past_the_limit_is_refused(envelope, declares_size):
    compressor = zstandard.ZstdCompressor(write_content_size=declares_size)
    envelope.payload = compressor.compress(bytes(wire.MAX_PAYLOAD_BYTES + 1))
    with pytest.raises(BadInputError):
        wire.open_payload(envelope)


@pytest.mark.parametrize(
    "damage",
    [
        lambda frame: frame + frame,
        lambda frame: frame + b"x",
        lambda frame: frame[:-1] + bytes([frame[-1] ^ 1]),
        lambda frame: frame[:-2],
        lambda frame: frame[:4],
        lambda frame: b"",
    ],
    ids=["two frames", "extra byte", "checksum", "cut short", "only the magic", "empty"],
)
def test_small_payload_that_is_damaged_is_refused_alone(pipeline, envelope, damage):
    envelope.payload = damage(envelope.payload)
    good = seal_steps(pipeline.sealer, [make_step(8)])
    pipeline.put_raw(envelope.SerializeToString(), good.SerializeToString())
    pipeline.drain()
    assert pipeline.tuples("SELECT step FROM steps") == [(8,)]
    assert "does not decompress" in pipeline.value("SELECT reason FROM dead_letters")


def test_derived_ids_never_change():
    assert derived_id("job", 1, None, b"x") == 2064160255454217594
    assert derived_id("ab", "c") != derived_id("a", "bc")


@pytest.mark.parametrize("text", ["train", "TRAIN", " Training\n"])
def test_spellings_of_train(text):
    assert NAMES[parse_phase(text)] == "train"


@pytest.mark.parametrize(
    "text", ["infer", "Inference", "eval", "EVALUATE", "validation", "val", "test", "predict"]
)
def test_spellings_of_infer(text):
    assert NAMES[parse_phase(f" {text} ")] == "infer"


def test_unknown_phase_is_refused():
    with pytest.raises(BadInputError, match="'warmup' is not a phase"):
        parse_phase("warmup")
