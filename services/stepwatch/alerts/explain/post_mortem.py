"""Whether a worker died for lack of memory, from its error and its last readings."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

from stepwatch.units import format_bytes
from stepwatch.wire.out_of_memory import is_out_of_memory

Verdict = Literal["certain", "likely", "unlikely"]

# A child that the kernel killed, and a native library that does not say why it failed.
_SIDE_EFFECT = re.compile(
    r"killed|bus error|unexpectedly|abruptly|can't start new thread|cuda|cudnn|cublas|nccl",
    re.IGNORECASE,
)
_NEAR_SHARE = 0.9
# A killed worker's last second or so is never sent, nor is the step that it was in.
_UNSEEN_SECONDS = 2.0
_RECENT_READINGS = 9
_LEAST_RISE_SHARE, _LEAST_RISE_BYTES = 0.002, 1 << 20
_SUDDEN_RISE_SHARE = 0.1
_ON_HOST = ("host", "pool", "children")


class Reading(NamedTuple):
    seconds: float
    step: int | None
    peak_bytes: int
    held_bytes: int
    limit_bytes: int | None


@dataclass(frozen=True)
class Memory:
    """One allocator at the end. The rates are None if it was not growing."""

    allocator: str
    last: Reading
    bytes_per_second: float | None
    bytes_per_step: float | None
    expected_share: float
    """Of its limit, by the time that the worker died."""


@dataclass(frozen=True)
class Death:
    status: str
    host: str | None
    pid: int | None
    signal: int | None
    error: str | None
    last_step: int | None


def summarize_memory(allocator: str, readings: Sequence[Reading]) -> Memory:
    """The readings are in time order."""
    last, recent = readings[-1], readings[-_RECENT_READINGS:]
    sudden = _find_rise(readings[-3:], _SUDDEN_RISE_SHARE)
    rises = filter(None, (_find_rise(readings), _find_rise(recent), sudden))
    by_second, by_step = max(rises, key=lambda rise: rise[0], default=(None, None))
    unseen_seconds = _UNSEEN_SECONDS + (last.seconds - recent[0].seconds) / len(recent)
    expected = max(r.peak_bytes for r in readings[-3:]) + (by_second or 0) * unseen_seconds
    share = expected / last.limit_bytes if last.limit_bytes else 0
    return Memory(allocator, last, by_second, by_step, share)


def _find_rise(
    readings: Sequence[Reading], least_share: float = _LEAST_RISE_SHARE
) -> tuple[float, float | None] | None:
    """Bytes a second and a step, if each third of the readings is higher than the one before."""
    if not (count := len(readings) // 3):
        return None
    first, middle, last = readings[:count], readings[count:-count], readings[-count:]
    low, between, high = (median(r.held_bytes for r in part) for part in (first, middle, last))
    seconds = median(r.seconds for r in last) - median(r.seconds for r in first)
    least = max(high * least_share, _LEAST_RISE_BYTES)
    if min(between - low, high - between) < least / 2 or seconds <= 0:
        return None
    early, late = ([r.step for r in part if r.step is not None] for part in (first, last))
    steps = median(late) - median(early) if min(len(early), len(late)) > count / 2 else 0
    return (high - low) / seconds, (high - low) / steps if steps > 0 else None


def classify_death(death: Death, memories: Sequence[Memory]) -> Verdict:
    if is_out_of_memory(death.error or ""):
        return "certain"
    near = [memory.allocator for memory in memories if memory.expected_share >= _NEAR_SHARE]
    if death.error:
        return "likely" if near and _SIDE_EFFECT.search(death.error) else "unlikely"
    # A full accelerator raises an error. Only the kernel kills without a word.
    return "likely" if any(allocator in _ON_HOST for allocator in near) else "unlikely"


def describe_death(death: Death, memories: Sequence[Memory], verdict: Verdict) -> str:
    place = f"Process {death.pid} on {death.host}" if death.host and death.pid else "The worker"
    when = "before any step" if death.last_step is None else f"after step {death.last_step}"
    if death.status == "lost":
        ending = f"went silent {when}, without saying why."
    else:
        reason = (death.error or "").partition("\n")[0][:300].rstrip(".") or _name(death.signal)
        ending = f"failed {when}" + (f": {reason}." if reason else ".")
    sentences = [f"{place} {ending}", f"Running out of memory is {verdict}."]
    own = [memory for memory in memories if memory.allocator != "pool"]
    if fullest := max(own, key=lambda memory: memory.expected_share, default=None):
        sentences.append(_describe_memory(f"Its last {fullest.allocator} memory", fullest))
    else:
        sentences.append("It reported no memory near the end.")
    for pool in (memory for memory in memories if memory.allocator == "pool"):
        if pool.expected_share >= _NEAR_SHARE:
            sentences.append(_describe_memory("The pool that it shares", pool))
    return " ".join(sentences)


def _name(number: int | None) -> str:
    return next((f"it got {known.name}" for known in signal.Signals if known == number), "")


def _describe_memory(subject: str, memory: Memory) -> str:
    peak, limit = memory.last.peak_bytes, memory.last.limit_bytes
    share = f", {peak / limit:.0%} of its limit of {format_bytes(limit)}," if limit else ""
    trend = "was not growing"
    if memory.bytes_per_step:
        trend = f"was growing by {format_bytes(memory.bytes_per_step)} a step"
    elif memory.bytes_per_second:
        trend = f"was growing by {format_bytes(memory.bytes_per_second * 60)} a minute"
    return f"{subject} was {format_bytes(peak)}{share} and {trend}."
