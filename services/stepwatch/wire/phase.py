"""The execution phase, and the ways that people spell it."""

from stepwatch.errors import BadInputError
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN, Phase

NAMES = {PHASE_TRAIN: "train", PHASE_INFER: "infer"}

_SPELLINGS = {
    **dict.fromkeys(["train", "training", "fit"], PHASE_TRAIN),
    **dict.fromkeys(["infer", "inference", "eval", "evaluate", "evaluation"], PHASE_INFER),
    **dict.fromkeys(["val", "valid", "validate", "validation", "test", "testing"], PHASE_INFER),
    **dict.fromkeys(["predict", "prediction", "serve", "serving"], PHASE_INFER),
}


def parse_phase(text: str) -> Phase:
    """Ignores letter case and padding."""
    phase = _SPELLINGS.get(text.strip().lower())
    if phase is None:
        raise BadInputError(f"{text!r} is not a phase: use train or infer")
    return phase
